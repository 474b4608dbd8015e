"""The part of its vocabulary that a draft scores: the first token ids, and those met in the text.

Tokenizers number their tokens roughly by frequency, but in the language that they were mostly made for. Where a text
keeps bringing tokens from outside the list, the list grows to the whole vocabulary.
"""

from collections.abc import Sequence

import numpy as np

GROUP = 32  # ids that share a flag; see src/compute/jobs.h
TOLERATED_MISSES, TOLERATED_SHARE = 16, 0.2


class Shortlist:
    def __init__(self, vocab_size: int, common_tokens: int) -> None:
        self.common_groups = -(-common_tokens // GROUP)
        self.flags = np.zeros(-(-vocab_size // GROUP), np.uint8)  # the kernels read these in every pass
        self.clear()

    def clear(self) -> None:
        self.flags[: self.common_groups], self.flags[self.common_groups :] = 1, 0
        self._tokens = self._misses = 0

    def add(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not self.flags[token // GROUP]:
                self.flags[token // GROUP] = 1
                self._misses += 1
        self._tokens += len(tokens)
        if self._misses > max(TOLERATED_MISSES, TOLERATED_SHARE * self._tokens):
            self.flags[:] = 1
