"""What one pass of a block head says about the next positions, and how that depends on the guesses before each.

DSpark's confidence head is not read, because the planner learns each guess's chance by itself.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.llama.files.header import Header
from edgespec.model import Logits, States

# After a guess that DSpark did not expect, a position's likeliest tokens are scored again.
RESCORED, RESCORED_MARGIN = 512, 16.0  # at most that many, and none whose logit is so far below the best


class Block(Protocol):
    def knows(self, path: Sequence[int]) -> bool:
        """Whether it has logits after these guesses. There are fewer of them than it has positions."""

    def logits_after(self, path: Sequence[int]) -> Logits: ...


class IndependentBlock:
    """DFlash's. A position has the same logits after any guesses."""

    def __init__(self, logits: Logits) -> None:
        self._logits = logits

    def knows(self, path: Sequence[int]) -> bool:
        return True

    def logits_after(self, path: Sequence[int]) -> Logits:
        logits: Logits = self._logits[len(path)]
        return logits


class MarkovBias:
    """What DSpark adds to a position's logits for the token before it: a product of two thin matrices."""

    def __init__(self, file: Header) -> None:
        self._file = file
        self._scale = float(file.values("markov_w2.scale")[0]) if "markov_w2.scale" in file.tensors else 1.0
        self._rows = np.arange(file.vocab_size)  # of the second matrix, for each token that it scores
        if "d2t" in file.tensors:
            scored = file.data("d2t").view(np.int64).ravel()
            self._rows[scored] = np.arange(len(scored))

    def change(self, tokens: NDArray[np.intp], expected: int, actual: int) -> Logits:
        """Of these tokens' logits, if `actual` comes before them in place of `expected`."""
        before, after = self._file.values("markov_w1.weight", np.array([expected, actual]))
        change: Logits = self._file.values("markov_w2.weight", self._rows[tokens]) @ (after - before) * self._scale
        return change


class MarkovBlock:
    """DSpark's. llama.cpp has biased each position for the likeliest token of the one before."""

    def __init__(self, logits: Logits, bias: MarkovBias | None) -> None:
        """`bias` is None where it depends on all earlier guesses, and so cannot be put right."""
        self._logits, self._bias = logits, bias
        self._expected: list[int] = logits.argmax(axis=1).tolist()

    def knows(self, path: Sequence[int]) -> bool:
        if not self._bias:
            return list(path) == self._expected[: len(path)]
        return not path or path[-1] < self._logits.shape[1]

    def logits_after(self, path: Sequence[int]) -> Logits:
        logits: Logits = self._logits[len(path)]
        if not self._bias or not path or path[-1] == (expected := self._expected[len(path) - 1]):
            return logits
        scored = np.flatnonzero(logits > logits.max() - RESCORED_MARGIN)
        if len(scored) > RESCORED:
            scored = scored[np.argpartition(logits[scored], -RESCORED)[-RESCORED:]]
        rescored = np.full_like(logits, -np.inf)
        rescored[scored] = logits[scored] + self._bias.change(scored, expected, path[-1])
        return rescored


class LatticeBlock:
    """DFlash2's and LiliCorr's. Each position has k candidates, with a score after each candidate of the one before."""

    def __init__(self, rows: States, k: int, vocab_size: int) -> None:
        """A row has its position's candidates, and then k scores for each of the k before. The first has one set."""
        self._candidates: list[list[int]] = rows[:, :k].astype(int).tolist()
        self._scores, self._vocab_size = rows[:, k : k + k * k].reshape(-1, k, k).copy(), vocab_size

    def knows(self, path: Sequence[int]) -> bool:
        return not path or path[-1] in self._candidates[len(path) - 1]

    def logits_after(self, path: Sequence[int]) -> Logits:
        depth, logits = len(path), np.full(self._vocab_size, -np.inf, np.float32)
        before = self._candidates[depth - 1].index(path[-1]) if path else 0
        logits[self._candidates[depth]] = self._scores[depth, before]
        return logits
