"""The positions of one text's cells. They are its indices, until a tile with M-RoPE takes fewer than it has cells."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from edgespec.tiles import tile_of


class Grid(NamedTuple):
    start: int  # in the text
    end: int
    next_position: int


class Positions:
    def __init__(self) -> None:
        self._grids: list[Grid] = []

    def after(self, length: int) -> int:
        """The first position that the text's first `length` cells leave free. A grid that has begun counts whole."""
        if not (count := bisect.bisect_left(self._grids, (length,))):
            return length
        last = self._grids[count - 1]
        return last.next_position + max(0, length - last.end)

    def record(self, start: int, tokens: Sequence[int]) -> None:
        """These follow its first `start` cells."""
        del self._grids[bisect.bisect_left(self._grids, (start,)) :]
        if min(tokens, default=0) >= 0:
            return
        for at, token in enumerate(tokens, start):
            if token < 0:
                tile, index = tile_of(token)
                if not index and tile.positions < tile.cells:
                    self._grids.append(Grid(at, at + tile.cells, self.after(at) + tile.positions))
