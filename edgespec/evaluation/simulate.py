"""Runs the real verifier on a made-up target and draft, whose tokens are accepted with a chosen chance."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass

import numpy as np

from edgespec.decoding.tree import Node
from edgespec.decoding.verify import verify
from edgespec.evaluation.goodness_of_fit import Fit, measure_fit
from edgespec.sampling.sampler import Distribution, Probs, Sampler
from edgespec.settings import Sampling

TARGET_PROBS = np.array([0.36, 0.24, 0.16, 0.11, 0.07, 0.04, 0.02, 0.0])


@dataclass(frozen=True)
class Simulation:
    target_probs: list[float]
    draft_probs: list[float]
    frequencies: list[float]  # of the tokens that came out
    fit: Fit
    tokens_per_pass: float
    standard_error: float


def draft_probs_for(acceptance: float) -> Probs:
    """The chance of acceptance is the overlap of the two distributions, which falls evenly along such a blend."""
    for opposite in (TARGET_PROBS[::-1], (TARGET_PROBS == 0).astype(float)):
        if (share := (1 - acceptance) / (1 - np.minimum(TARGET_PROBS, opposite).sum())) <= 1:
            break
    blend: Probs = (1 - share) * TARGET_PROBS + share * opposite
    return blend


def simulate(acceptance: float, length: int, rounds: int, seed: int) -> Simulation:
    draft_probs = Distribution(np.arange(len(TARGET_PROBS)), draft_probs_for(acceptance))
    sampler = Sampler(Sampling(temperature=1, top_k=0, top_p=1, min_p=0, seed=seed), coupled=False)
    with np.errstate(divide="ignore"):
        logits = np.log(TARGET_PROBS, dtype=np.float32)[np.newaxis]  # one row, which serves every node
    counts: Counter[int] = Counter()
    yields = []
    for _ in range(rounds):
        root = node = Node()
        for _ in range(length):
            node = node.add(draft_probs.draw(sampler.draft_rng), "draft", draft_probs)
        tokens = [step.token if isinstance(step, Node) else step for step in verify(root, logits, [], sampler)]
        counts.update(tokens)
        yields.append(len(tokens))
    return Simulation(
        TARGET_PROBS.tolist(),
        draft_probs.probs.tolist(),
        [counts[token] / counts.total() for token in range(len(TARGET_PROBS))],
        measure_fit(counts, dict(enumerate(TARGET_PROBS.tolist()))),
        statistics.fmean(yields),
        statistics.stdev(yields) / math.sqrt(rounds),
    )
