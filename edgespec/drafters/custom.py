"""Guesses with a function of the library's user."""

import numbers
from collections.abc import Callable, Sequence
from itertools import islice

from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.errors import EdgespecError
from edgespec.sampling.sampler import Sampler
from edgespec.settings import MAX_DRAFT_LENGTH
from edgespec.tiles import text_only

OPINION = 0.8  # of each token, until the planner has learned better


class Custom(Drafter):
    """Serves one reply, and calls the function once a round."""

    name = "custom"
    failures = Exception

    def __init__(self, function: Callable[[Sequence[int]], Sequence[int] | None], vocab_size: int) -> None:
        self._function, self._vocab_size = function, vocab_size
        self._chain: Path = ()
        self._length = 0  # of the text that it follows

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if len(text) != self._length:
            self._chain, self._length = self._ask(text), len(text)
        goes_on = len(path) < len(self._chain) and self._chain[: len(path)] == path
        return Guesses((self._chain[len(path)],), (OPINION,)) if goes_on else Guesses()

    def _ask(self, text: list[int]) -> Path:
        guessed = self._function(tuple(text_only(text)))
        chain = tuple(islice(() if guessed is None else guessed, MAX_DRAFT_LENGTH))
        for token in chain:
            if not isinstance(token, numbers.Integral) or not 0 <= token < self._vocab_size:
                raise EdgespecError(
                    f"The drafter gave {token!r}. It must give token ids from 0 to {self._vocab_size - 1}."
                )
        return tuple(map(int, chain))
