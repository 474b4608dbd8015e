"""Guesses the token that a schema or a grammar leaves no choice about, or hardly any."""

import numpy as np

from edgespec.chat.prompt import Prompt
from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.sampling.sampler import Sampler

CONTEXT = 3  # tokens by which a place in the sample calls is known
FEW = 256  # allowed tokens. Between a call's fixed texts they differ mostly in white space
USUAL = 0.9  # the chance that a model spells a call as its template does


class Forced(Drafter):
    name = "forced"

    def __init__(self) -> None:
        self._usual: dict[tuple[int, ...], dict[int, None]] = {}  # the tokens that follow each run in the sample calls

    def follow(self, prompt: Prompt) -> None:
        samples, self._usual = prompt.sample_calls, {}
        for end, token in enumerate(samples):
            for start in range(max(0, end - CONTEXT), end + (end == 0)):
                self._usual.setdefault(samples[start:end], {})[token] = None

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        allowed = sampler.allowed(history := [*text, *path])
        if allowed is None or (count := np.count_nonzero(allowed)) > FEW:
            return Guesses()
        if count == 1:
            return Guesses((int(allowed.argmax()),), (1.0,))
        for length in range(CONTEXT, -1, -1):
            usual = [token for token in self._usual.get(tuple(history[len(history) - length :]), ()) if allowed[token]]
            if usual:
                return Guesses((usual[0],), (USUAL / len(usual),))
        return Guesses()
