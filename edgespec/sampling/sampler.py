"""From logits to probabilities and tokens, the same way for target and draft.

Where a function takes `ids`, the logits may be those of a shortlist alone; see places.py.
"""

import functools
import math
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError
from edgespec.model import Logits
from edgespec.sampling.dry import Breakers, penalize_repetitions
from edgespec.sampling.places import Ids, locate
from edgespec.settings import Sampling
from edgespec.tiles import text_only

BANNED = -1e9  # as a bias. It is finite, so that a grammar can still force such a token
Probs = NDArray[np.float64]
Mask = NDArray[np.bool_]  # for each token, whether it may come
Ranking = tuple[list[int], list[float]]  # a few tokens, the likeliest first, and their probabilities
USUAL_LOGIT = 16  # of a model's favourite. The penalty for repeats depends on it
LOWEST = np.finfo(np.float32).min
RANKED = 12  # tokens of a draft's ranking


class NoChoiceError(EdgespecError):
    """No token can follow a text: none has a finite logit, or the grammar fails there."""


class Constraint(Protocol):
    def allowed(self, reply: list[int]) -> Mask | None:
        """After these tokens of the reply; None if it has ended."""


@dataclass(frozen=True)
class Distribution:
    """Tokens with their probabilities, which add up to 1. Any other token has probability 0."""

    ids: Ids
    probs: Probs

    @staticmethod
    def certain(token: int) -> "Distribution":
        return Distribution(np.array([token], np.intp), np.ones(1))

    def prob(self, token: int) -> float:
        return float(self.probs[self.ids == token].sum())

    def without(self, tokens: Sequence[int]) -> "Distribution | None":
        """The distribution given that the token is none of these; None if that cannot be."""
        if not tokens:
            return self
        kept = ~np.isin(self.ids, tokens) & (self.probs > 0)
        return Distribution(self.ids[kept], self.probs[kept] / self.probs[kept].sum()) if kept.any() else None

    def draw(self, rng: np.random.Generator) -> int:
        cumulative = self.probs.cumsum()
        return int(self.ids[cumulative.searchsorted(rng.random() * cumulative[-1], side="right")])


def top_ids(logits: Logits, count: int) -> Ids:
    """The `count` tokens with the largest logits, best first; among equals, the lowest id first. None is -inf."""
    columns, count = 1024, min(count, len(logits))
    if count * 8 <= columns <= len(logits) // 4:
        # Some `count` columns each hold a logit this large, so nothing smaller matters. Much faster than partitioning.
        peaks = np.maximum.reduce(logits[: len(logits) // columns * columns].reshape(-1, columns))
    else:
        peaks = logits.copy()
    peaks.partition(-count)
    (ids,) = (logits >= max(peaks[-count], LOWEST)).nonzero()
    best: Ids = ids[(-logits[ids]).argsort(kind="stable")[:count]]
    return best


def softmax(scores: NDArray[np.floating], temperature: float = 1.0) -> Probs:
    gaps = scores.astype(np.float64) - scores.max()
    weights: Probs = np.exp(gaps / max(temperature, 1e-30))
    weights /= weights.sum()
    return weights


def has_penalties(settings: Sampling) -> bool:
    return (settings.repeat_penalty, settings.presence_penalty, settings.frequency_penalty) != (1, 0, 0)


def recent(history: Sequence[int], count: int) -> Sequence[int]:
    """The tokens that a penalty sees. A count of -1 is all. An image's cells are passed over."""
    window = history if count < 0 else history[max(0, len(history) - count) :]
    if min(window, default=0) >= 0:
        return window
    return recent(text_only(history), count)


def penalize(logits: Logits, history: Sequence[int], settings: Sampling, ids: Ids | None = None) -> Logits:
    if not has_penalties(settings):
        return logits
    counts = Counter(recent(history, settings.repeat_last_n))
    (found, places), logits = locate(counts, logits, ids), logits.copy()
    seen = logits[places]
    seen = np.where(seen > 0, seen / settings.repeat_penalty, seen * settings.repeat_penalty)
    repeats = np.array(list(counts.values()))[found]
    logits[places] = seen - repeats * settings.frequency_penalty - settings.presence_penalty
    return logits


def adjust(
    logits: Logits,
    history: Sequence[int],
    settings: Sampling,
    allowed: Mask | None,
    breakers: Breakers | None = None,
    ids: Ids | None = None,
) -> Logits:
    """Penalties and a constraint."""
    logits = penalize(logits, history, settings, ids)
    if settings.dry_multiplier:
        window = recent(history, settings.dry_penalty_last_n)
        logits = penalize_repetitions(logits, window, settings, breakers or {}, ids)
    if allowed is None:
        return logits
    return np.where(allowed[: len(logits)] if ids is None else allowed.take(ids), logits, np.float32(-np.inf))


def is_greedy(settings: Sampling) -> bool:
    """Typical-p and XTC may remove the likeliest token, also at temperature 0."""
    return settings.temperature == 0 and settings.typical_p == 1 and not settings.xtc_probability


def best_token(logits: Logits) -> int:
    if not math.isfinite(logits.item(best := int(logits.argmax()))):
        raise NoChoiceError("The model's logits are not finite numbers, so its file is damaged. Download it again.")
    return best


def favourites(logits: Logits, count: int, ids: Ids | None = None) -> Ranking:
    """The best tokens, each with its share of their probability."""
    best = top_ids(logits, count)
    return ranking((best if ids is None else ids[best]).tolist(), logits[best].tolist())


def ranking(tokens: list[int], scores: list[float]) -> Ranking:
    """`scores` are logits, the largest first. So few numbers are quicker without NumPy."""
    if not scores or not math.isfinite(scores[0]):
        raise NoChoiceError("No token has a finite logit.")
    weights = [math.exp(score - scores[0]) for score in scores]
    total = sum(weights)
    return tokens, [weight / total for weight in weights]


def to_distribution(
    logits: Logits,
    history: Sequence[int],
    settings: Sampling,
    allowed: Mask | None = None,
    breakers: Breakers | None = None,
    ids: Ids | None = None,
) -> Distribution:
    choices = truncated(adjust(logits, history, settings, allowed, breakers, ids), settings)
    return choices if ids is None else Distribution(ids[choices.ids], choices.probs)


def truncated(logits: Logits, settings: Sampling) -> Distribution:
    """Top-n-sigma, top-k, typical-p, top-p, min-p, XTC and temperature, in llama.cpp's order."""
    best = best_token(logits)
    if is_greedy(settings):
        return Distribution.certain(best)
    if settings.top_n_sigma > 0:
        spread = logits[logits > min(BANNED / 2, logits[best] - 1000)].std(dtype=np.float64)
        logits = np.where(logits >= logits[best] - settings.top_n_sigma * spread, logits, np.float32(-np.inf))
    pool = top_ids(logits, settings.top_k) if settings.top_k else np.arange(len(logits))
    if settings.typical_p < 1:
        pool = pool[typical(softmax(logits[pool]), settings.typical_p)]

    # min-p and top-p both keep a prefix of the sorted tokens, so only what min-p keeps needs sorting.
    probs = softmax(logits[pool])
    kept = np.flatnonzero((probs >= settings.min_p * probs.max()) & (logits[pool] > -np.inf))
    kept = kept[np.argsort(-probs[kept], kind="stable")]
    if settings.top_p < 1:
        kept = kept[: probs[kept].cumsum().searchsorted(settings.top_p) + 1]
    ids = pool[kept]
    probs = softmax(logits[ids], settings.temperature)
    return (
        with_xtc(Distribution(ids, probs), logits[ids], settings)
        if settings.xtc_probability
        else Distribution(ids, probs)
    )


def typical(probs: Probs, mass: float) -> Ids:
    """The places of the tokens whose surprise is nearest to the entropy."""
    (possible,) = probs.nonzero()
    surprises = -np.log(probs[possible])
    order: Ids = possible[np.argsort(np.abs(surprises - probs[possible] @ surprises), kind="stable")]
    return order[: probs[order].cumsum().searchsorted(mass, side="right") + 1]


def with_xtc(choices: Distribution, logits: Logits, settings: Sampling) -> Distribution:
    """With some probability, XTC removes all the likely tokens but the last. Both cases make up one distribution."""
    removed = np.count_nonzero(softmax(logits) >= settings.xtc_threshold) - 1
    if removed < 1 or settings.xtc_threshold > 0.5:
        return choices
    probs = (1 - settings.xtc_probability) * choices.probs
    probs[removed:] += settings.xtc_probability * softmax(logits[removed:], settings.temperature)
    order = np.argsort(-probs, kind="stable")[: np.count_nonzero(probs)]
    return Distribution(choices.ids[order], probs[order])


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


class Sampler:
    """One reply's sampling settings and randomness.

    Under the coupled rule, all randomness is Gumbel noise that depends only on the seed, the position and the token.
    Under the rejection rule, drafts and verification each have a random stream of their own.
    """

    def __init__(
        self,
        settings: Sampling,
        coupled: bool,
        constraint: Constraint | None = None,
        banned: Sequence[int] = (),
        last_step: Callable[[Distribution], Distribution] | None = None,
        breakers: Breakers | None = None,
        ends: Sequence[int] = (),
        narrow_mask: Callable[[Mask, Logits], Mask] | None = None,
    ) -> None:
        """The `ends` are banned until the reply has its least number of tokens."""
        self.settings, self.constraint, self._last_step, self._breakers = settings, constraint, last_step, breakers
        self._narrow_mask = narrow_mask
        self.prompt_length = 0  # where the reply begins in a history
        self.coupled = coupled or settings.temperature == 0
        seeds = np.random.SeedSequence(secrets.randbits(64) if settings.seed is None else settings.seed)
        self._key = int(seeds.generate_state(1, np.uint64)[0])
        self.draft_rng, self.verify_rng = (np.random.default_rng(seed) for seed in seeds.spawn(2))
        self._bias = {**settings.logit_bias, **dict.fromkeys(banned, BANNED)}
        self._ends = np.array(ends, np.intp)
        self._biased_ids = np.array(list(self._bias), np.intp)
        self._biases = np.array(list(self._bias.values()), np.float32)

    def distribution(self, logits: Logits, history: Sequence[int], ids: Ids | None = None) -> Distribution:
        logits = self._biased(logits, history, ids)
        choices = to_distribution(logits, history, self.settings, self._mask(logits, history, ids), self._breakers, ids)
        return self._last_step(choices) if self._last_step else choices

    def allowed(self, history: Sequence[int]) -> Mask | None:
        return self.constraint.allowed(list(history[self.prompt_length :])) if self.constraint else None

    def noise(self, position: int, ids: Ids) -> Probs:
        counters = (ids.astype(np.uint64) + np.uint64(position << 32)) * np.uint64(0x9E3779B97F4A7C15)
        uniform = ((scramble(counters + np.uint64(self._key)) >> np.uint64(12)) + 0.5) / 2**52
        gumbel: Probs = -np.log(-np.log(uniform))
        return gumbel

    def choose(self, logits: Logits, history: Sequence[int]) -> int:
        """The coupled rule's token after `history`."""
        if is_greedy(self.settings):
            return best_token(self._adjusted(logits, history))
        choices = self.distribution(logits, history)
        return int(choices.ids[self._noisy_scores(choices, len(history)).argmax() if len(choices.ids) > 1 else 0])

    def preferences(
        self, logits: Logits, history: Sequence[int], count: int = RANKED, ids: Ids | None = None
    ) -> Ranking:
        """A draft's view of what `choose` will give for the target: its own choice first, then the runners-up."""
        if is_greedy(self.settings):
            return favourites(self._adjusted(logits, history, ids), count, ids)
        return self._noisy_ranking(self.distribution(logits, history, ids), len(history), count)

    def preferences_among(self, weights: Mapping[int, float], history: Sequence[int]) -> Ranking:
        """The same for a draft that only has a weight for each of a few tokens. The rejection rule has no noise."""
        settings, allowed, tokens = self._for_a_few, self.allowed(history), list(weights)
        if not tokens:
            raise NoChoiceError("The draft has no token to offer.")
        is_biased = not self._bias.keys().isdisjoint(tokens)
        if allowed is None and not (settings.temperature or is_biased or has_penalties(settings)):
            total = sum(weights.values())
            tokens.sort(key=weights.__getitem__, reverse=True)
            return tokens, [weights[token] / total for token in tokens]
        # These logits and the recent tokens are numbered by their places in `tokens`.
        scores = [USUAL_LOGIT + math.log(weights[token]) + self._bias.get(token, 0) for token in tokens]
        seen = [tokens.index(token) for token in recent(history, settings.repeat_last_n) if token in weights]
        logits, allowed = np.array(scores, np.float32), None if allowed is None else allowed[tokens]
        if settings.temperature and self.coupled:
            choices = to_distribution(logits, seen, settings, allowed)
            return self._noisy_ranking(Distribution(np.array(tokens)[choices.ids], choices.probs), len(history), RANKED)
        places, probs = favourites(adjust(logits, seen, settings, allowed), RANKED)
        return [tokens[place] for place in places], probs

    @functools.cached_property
    def _for_a_few(self) -> Sampling:
        """Without the samplers that need the whole vocabulary, or the whole text."""
        return replace(self.settings, top_n_sigma=-1, dry_multiplier=0)

    def _noisy_ranking(self, choices: Distribution, position: int, count: int) -> Ranking:
        # Undoing the temperature puts the gaps back on the scale of logits, where the two models' errors are.
        scores = self._noisy_scores(choices, position) * (self.settings.temperature or 1)
        order = np.argsort(-scores)[:count]
        return ranking(choices.ids[order].tolist(), scores[order].tolist())

    def _adjusted(self, logits: Logits, history: Sequence[int], ids: Ids | None = None) -> Logits:
        logits = self._biased(logits, history, ids)
        return adjust(logits, history, self.settings, self._mask(logits, history, ids), self._breakers, ids)

    def _mask(self, logits: Logits, history: Sequence[int], ids: Ids | None) -> Mask | None:
        """Narrowing needs all logits. A draft that does without only guesses a little worse."""
        allowed = self.allowed(history)
        if self._narrow_mask and allowed is not None and ids is None:
            return self._narrow_mask(allowed, logits)
        return allowed

    def _biased(self, logits: Logits, history: Sequence[int], ids: Ids | None) -> Logits:
        if 0 <= len(history) - self.prompt_length < self.settings.min_tokens:
            logits = logits.copy()
            logits[locate(self._ends, logits, ids)[1]] += BANNED
        if len(self._biases):
            (found, places), logits = locate(self._biased_ids, logits, ids), logits.copy()
            logits[places] += self._biases[found]
        return logits

    def _noisy_scores(self, choices: Distribution, position: int) -> Probs:
        scores: Probs = np.log(np.maximum(choices.probs, 1e-300)) + self.noise(position, choices.ids)
        return scores
