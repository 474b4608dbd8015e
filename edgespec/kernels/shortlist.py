"""The part of its vocabulary that a draft scores: the first token ids, and those met in the text.

Tokenizers number their tokens roughly by frequency, but in the language that they were mostly made for. While a text
keeps bringing tokens from outside the list, the list is the whole vocabulary.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

GROUP = 32  # ids that share a flag; see src/compute/jobs.h
TOLERATED_MISSES, TOLERATED_SHARE = 16, 0.2


class Shortlist:
    def __init__(self, vocab_size: int, common_tokens: int) -> None:
        self._vocab_size = vocab_size
        self.common_groups = -(-common_tokens // GROUP)
        self.flags = np.zeros(-(-vocab_size // GROUP), np.uint8)  # the kernels read these in every pass
        self.clear()

    def clear(self) -> None:
        self.flags[: self.common_groups], self.flags[self.common_groups :] = 1, 0
        self._missed: set[int] = set()  # the further groups that the text has met
        self._tokens = 0
        self._is_whole = False
        self._ids: NDArray[np.intp] | None = None

    def add(self, tokens: Sequence[int]) -> None:
        new = {token // GROUP for token in tokens if self.common_groups * GROUP <= token < self._vocab_size}
        new -= self._missed
        self._missed |= new
        self._tokens += len(tokens)
        is_whole = len(self._missed) > max(TOLERATED_MISSES, TOLERATED_SHARE * self._tokens)
        if is_whole != self._is_whole:
            self.flags[self.common_groups :], new = is_whole, self._missed
        elif is_whole or not new:
            return
        self.flags[list(new)] = 1
        self._is_whole, self._ids = is_whole, None

    @property
    def ids(self) -> NDArray[np.intp]:
        """Of the tokens on it, in rising order."""
        if self._ids is None:
            self._ids = np.flatnonzero(self.flags.view(np.bool_).repeat(GROUP)[: self._vocab_size])
        return self._ids
