"""Samples short continuations thousands of times, and compares how often each comes with its exact probability.

The scheduler, the verifier and the drafters are the real ones. The models are too, but each is asked about a given text
only once, which is what makes so many samples affordable. Their caches are put to the test by texts.py.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgespec.chat.prompt import Prompt
from edgespec.decoding.round import Drafting
from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.engine.caching.prefix_cache import PrefixCache
from edgespec.engine.output import TokenList
from edgespec.engine.request import Request
from edgespec.engine.scheduler import Scheduler
from edgespec.evaluation.function_model import FunctionModel
from edgespec.evaluation.goodness_of_fit import Fit, measure_fit
from edgespec.model import Logits, Slot, rewind
from edgespec.planner.experience import Experience
from edgespec.planner.planner import Planner
from edgespec.replies import Stats
from edgespec.sampling.sampler import Sampler, to_distribution
from edgespec.settings import Sampling

LENGTH = 3
SAMPLING = Sampling(temperature=1, top_k=4, top_p=1, min_p=0, max_tokens=LENGTH)


def remembered(target: Slot) -> FunctionModel:
    """A stand-in that asks the target about each text only once."""
    rows: dict[Path, Logits] = {}

    def logits_after(text: list[int]) -> Logits:
        if (key := tuple(text)) not in rows:
            rows[key] = target.feed(rewind(target, text), 1)[0].copy()
        return rows[key]

    return FunctionModel(logits_after, target.model.vocab_size, target.model.context_size)


class RememberedDrafter(Drafter):
    """Gives the distribution that it has for the rejection rule. The coupled rule is exact for those draws too."""

    def __init__(self, drafter: Drafter, target: Slot, prompt: Prompt) -> None:
        self._drafter, self._target, self.name = drafter.for_slot(target), target, drafter.name
        self._prompt = prompt
        self._guesses: dict[tuple[Path, Path], Guesses] = {}

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if (key := (tuple(text), path)) not in self._guesses:
            self._target.feed(rewind(self._target, text)[:-1], 0)  # as it would be in a real round
            self._drafter.follow(self._prompt)  # anew, since this text need not continue the last one
            self._guesses[key] = self._drafter.guess(text, path, Sampler(SAMPLING, coupled=False))
        return self._guesses[key]


@dataclass(frozen=True)
class Sampled:
    rule: str
    fit: Fit
    stats: Stats


def sequence_probs(model: FunctionModel, text: list[int]) -> dict[Path, float]:
    probs: dict[Path, float] = {(): 1.0}
    for _ in range(LENGTH):
        following = {path: to_distribution(model.logits_after([*text, *path]), [], SAMPLING) for path in probs}
        probs = {
            (*path, token): probs[path] * prob
            for path, choices in following.items()
            for token, prob in zip(choices.ids.tolist(), choices.probs.tolist(), strict=True)
        }
    return probs


def sample(
    target: Slot,
    drafters: Sequence[Drafter],
    prompt: Prompt,
    text: list[int],
    samples: int,
    seed: int,
    progress: Callable[[int, int], None],
) -> list[Sampled]:
    target.show(prompt.media)
    target.feed(rewind(target, text)[:-1], 0)
    target.checkpoint()  # every continuation returns here, and a recurrent state would read the whole text again
    model = remembered(target)
    results: list[Sampled] = []
    probs = sequence_probs(model, text)
    scheduler = Scheduler(PrefixCache(model), Planner(Experience()))
    model.slots[0].feed(text[:-1], 0)
    methods = [RememberedDrafter(drafter, target, prompt) if drafter.size else drafter for drafter in drafters]
    seeds = np.random.default_rng(seed)
    for rule in ("rejection", "coupled"):
        counts: Counter[Path] = Counter()
        stats = Stats(rounds=1)  # a reply's very first token is not drafted
        for done in range(samples):
            sampler = Sampler(replace(SAMPLING, seed=int(seeds.integers(2**63))), rule == "coupled")
            scheduler.run(
                Request(Prompt(tuple(text)), sampler, Drafting(methods, LENGTH), tokens := TokenList(), stats)
            )
            counts[tuple(tokens)] += 1
            progress(len(results) * samples + done + 1, 2 * samples)
        results.append(Sampled(rule, measure_fit(counts, probs), stats))
    return results
