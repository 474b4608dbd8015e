"""Samples short continuations thousands of times, and compares how often each comes with its exact probability.

The round, the verifier and the drafters are the real ones. The models are too, but each is asked about a given text
only once, which is what makes so many samples affordable. Their caches are put to the test by texts.py.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgespec.decoding.round import generate
from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.model import Branch, Logits, Model, rewind
from edgespec.planner.fixed import ChainPlanner
from edgespec.replies import Stats
from edgespec.sampling.sampler import Sampler, to_distribution
from edgespec.settings import Sampling
from edgespec.tools.goodness_of_fit import Fit, measure_fit

LENGTH = 3
SAMPLING = Sampling(temperature=1, top_k=4, top_p=1, min_p=0, max_tokens=LENGTH)


class RememberedModel:
    max_rollback: int | None = None

    def __init__(self, model: Model) -> None:
        self._model, self.vocab_size, self.context_size = model, model.vocab_size, model.context_size
        self._rows: dict[Path, Logits] = {}
        self.tokens: list[int] = []

    def row(self, text: list[int]) -> Logits:
        if (key := tuple(text)) not in self._rows:
            self._rows[key] = self._model.feed(rewind(self._model, text), 1)[0].copy()
        return self._rows[key]

    def feed(self, tokens: Sequence[int], outputs: int, branches: Sequence[Branch] = ()) -> Logits:
        assert not branches
        self.tokens += tokens
        return np.array([self.row(self.tokens[: len(self.tokens) - back]) for back in reversed(range(outputs))])

    def truncate(self, length: int) -> None:
        del self.tokens[length:]

    def checkpoint(self) -> None:
        pass

    def expect(self, tokens: Sequence[int]) -> None:
        pass


class RememberedDrafter(Drafter):
    """Gives the distribution that it has for the rejection rule. The coupled rule is exact for those draws too."""

    def __init__(self, drafter: Drafter, target: Model) -> None:
        self._drafter, self._target, self.name = drafter, target, drafter.name
        self._guesses: dict[tuple[Path, Path], Guesses] = {}

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if (key := (tuple(text), path)) not in self._guesses:
            self._target.feed(rewind(self._target, text)[:-1], 0)  # as it would be in a real round
            self._guesses[key] = self._drafter.guess(text, path, Sampler(SAMPLING, coupled=False))
        return self._guesses[key]


@dataclass(frozen=True)
class Sampled:
    rule: str
    fit: Fit
    stats: Stats


def sequence_probs(model: RememberedModel, text: list[int]) -> dict[Path, float]:
    probs: dict[Path, float] = {(): 1.0}
    for _ in range(LENGTH):
        following = {path: to_distribution(model.row([*text, *path]), [], SAMPLING) for path in probs}
        probs = {
            (*path, token): probs[path] * prob
            for path, choices in following.items()
            for token, prob in zip(choices.ids.tolist(), choices.probs.tolist(), strict=True)
        }
    return probs


def sample(
    target: Model,
    drafters: Sequence[Drafter],
    text: list[int],
    samples: int,
    seed: int,
    progress: Callable[[int, int], None],
) -> list[Sampled]:
    model = RememberedModel(target)
    results: list[Sampled] = []
    probs = sequence_probs(model, text)
    planner = ChainPlanner([RememberedDrafter(d, target) if d.size else d for d in drafters], LENGTH, lambda _: False)
    seeds = np.random.default_rng(seed)
    for rule in ("rejection", "coupled"):
        counts: Counter[Path] = Counter()
        stats = Stats(rounds=1)  # a reply's very first token is not drafted
        for done in range(samples):
            sampler = Sampler(replace(SAMPLING, seed=int(seeds.integers(2**63))), rule == "coupled")
            counts[tuple(token.id for token in generate(model, planner, text, sampler, stats))] += 1
            progress(len(results) * samples + done + 1, 2 * samples)
        results.append(Sampled(rule, measure_fit(counts, probs), stats))
    return results
