"""What it costs that a pass differs in shape from the one before: llama.cpp then builds its graph again."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from edgespec.model import Feed

PAIRS = 64  # the latest ones count
LEAST_PAIRS = 8


class Shape(NamedTuple):
    """All that a graph depends on, but for a step at each 256 cells of context."""

    width: int
    outputs: int  # rows of logits
    leaves: int  # of its trees, each of which is a sequence. A chain or a piece of a prompt has one

    def with_guesses(self, count: int, forks: int = 0) -> "Shape":
        """`forks` of them follow a node that has a follower already."""
        return Shape(self.width + count, self.outputs + count, self.leaves + forks)


def shape_of(feeds: Sequence[Feed]) -> Shape:
    width = outputs = leaves = 0
    for feed in feeds:
        parents = {branch.parent for branch in feed.branches if branch.parent >= feed.outputs}
        width += feed.width
        outputs += feed.outputs + len(feed.branches)
        leaves += 1 + len(feed.branches) - len(parents)
    return Shape(width, outputs, leaves)


class Rebuilds:
    """Of one model. Where a new shape is at once repeated, the two passes differ by one rebuild, and by noise."""

    def __init__(self, seconds: float = 0.0) -> None:
        """`seconds` is what an earlier run found."""
        self.seconds = seconds  # of one
        self.last: Shape | None = None
        self._first: float | None = None  # the seconds of the last pass, if its shape was new
        self._differences = deque([seconds] * LEAST_PAIRS if seconds else [], maxlen=PAIRS)

    def cost(self, shape: Shape) -> float:
        """If the next pass has this shape."""
        return 0.0 if shape == self.last else self.seconds

    def record(self, shape: Shape, seconds: float) -> float:
        """Must hear of every pass. Returns the seconds that it would have taken after one of its own shape."""
        if shape == self.last and self._first is not None:
            self._learn(self._first - seconds)
        unchanged = max(seconds - self.cost(shape), seconds / 2)
        self.last, self._first = shape, None if shape == self.last else seconds
        return unchanged

    def _learn(self, difference: float) -> None:
        self._differences.append(difference)
        if (count := len(self._differences)) >= LEAST_PAIRS:
            # One standard error below the median. On a large model the noise is all there is, and must not be priced.
            self.seconds = max(0.0, sorted(self._differences)[int((count - math.sqrt(count)) / 2)])
