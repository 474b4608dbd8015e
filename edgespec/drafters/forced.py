"""Guesses the token that a schema or a grammar leaves no choice about. It is always right."""

import numpy as np

from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.sampling.sampler import Sampler


class Forced(Drafter):
    name = "forced"

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        allowed = sampler.allowed([*text, *path])
        if allowed is None or np.count_nonzero(allowed) != 1:
            return Guesses()
        return Guesses((int(allowed.argmax()),), (1.0,))
