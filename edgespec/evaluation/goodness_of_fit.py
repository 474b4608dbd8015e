"""How well counted outcomes fit the probabilities that they should have."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import TypeVar

Outcome = TypeVar("Outcome", bound=Hashable)
LEVEL = 0.001  # exact sampling fails this often by chance
LEAST_EXPECTED = 5  # rarer outcomes are pooled, as the chi-squared test needs


@dataclass(frozen=True)
class Fit:
    chi_squared: float
    degrees: int
    p_value: float
    kl_divergence: float  # of the frequencies from the probabilities, in nats
    largest_error: float  # of one outcome's frequency

    @property
    def passes(self) -> bool:
        return self.p_value >= LEVEL


def measure_fit(counts: Counter[Outcome], probs: Mapping[Outcome, float]) -> Fit:
    total = counts.total()
    error = max(abs(counts[outcome] / total - probs.get(outcome, 0)) for outcome in {*counts, *probs})
    if any(not probs.get(outcome) for outcome in counts):
        return Fit(math.inf, len(probs) - 1, 0.0, math.inf, error)
    cells = [[0.0, 0.0]]  # seen and expected
    for outcome in sorted(filter(probs.__getitem__, probs), key=probs.__getitem__):
        if cells[-1][1] >= LEAST_EXPECTED:
            cells.append([0.0, 0.0])
        cells[-1][0] += counts[outcome]
        cells[-1][1] += total * probs[outcome]
    chi_squared = sum((seen - expected) ** 2 / expected for seen, expected in cells)
    divergence = sum(count / total * math.log(count / total / probs[outcome]) for outcome, count in counts.items())
    return Fit(chi_squared, len(cells) - 1, upper_tail(chi_squared, len(cells) - 1), divergence, error)


def upper_tail(chi_squared: float, degrees: int) -> float:
    """By Wilson and Hilferty's approximation: the cube root of chi-squared is nearly normal."""
    if not degrees:
        return 1.0
    variance = 2 / (9 * degrees)
    return 1 - NormalDist(1 - variance, math.sqrt(variance)).cdf((chi_squared / degrees) ** (1 / 3))
