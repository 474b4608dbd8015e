"""Tries a finished file as `edgespec run` would, on the held-out examples."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

from edgespec.engine import timing
from edgespec.engine.loading.loader import Models
from edgespec.progress import Progress
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Sampling
from edgespec.training.corpus import Corpus, load

LONGEST_DRAFT = 3
DEEPER_EVERY = 4  # positions, after which the second and third guess are tried too


@dataclass(frozen=True)
class Trial:
    positions: int
    acceptances: list[float]  # of each guess of a chain, where those before it were right
    step_cost: float  # of a first guess, in passes of the target
    speed_up: float  # predicted for the best chain, with no other drafter


def try_out(models: Models, corpus: Corpus, progress: Progress) -> Trial:
    drafter, sampler = next(iter(models.speculator.drafters.values())), Sampler(Sampling(temperature=0), True)
    hits: list[list[bool]] = [[] for _ in range(LONGEST_DRAFT)]
    seconds: list[list[float]] = [[] for _ in range(LONGEST_DRAFT)]
    for done, path in enumerate(files := corpus.files("held"), 1):
        example = load(path, with_states=False)
        tokens, favourites = example.tokens.tolist(), example.top_ids[:, 0]
        models.forget()
        if models.target.placement.taps:
            models.target.slots[0].feed(tokens, 0)
        for last in np.flatnonzero(example.scored)[1:].tolist():
            for depth in range(min(1 if last % DEEPER_EVERY else LONGEST_DRAFT, len(tokens) - last)):
                started = time.perf_counter()
                guesses = drafter.guess(tokens[: last + 1], tuple(tokens[last + 1 : last + 1 + depth]), sampler)
                seconds[depth].append(time.perf_counter() - started)
                hits[depth].append(guesses.tokens[:1] == (favourites[last + depth],))
                if not hits[depth][-1]:
                    break
        progress("Trying it out", done, len(files))
    acceptances = [statistics.fmean(results or [0]) for results in hits]
    steps = [statistics.median(times or [0]) for times in seconds]
    passes = timing.time_passes(models.target, None, LONGEST_DRAFT + 1)["target"]
    tokens_a_pass = np.cumprod([1, *acceptances]).cumsum()
    speed_ups = tokens_a_pass * passes[0] / (np.cumsum([0, *steps]) + passes)
    return Trial(len(hits[0]), acceptances, steps[0] / passes[0], float(speed_ups.max()))
