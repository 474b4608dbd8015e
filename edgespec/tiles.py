"""How an image stands in a list of tokens.

An image is cut into *tiles*. The encoder turns each into rows, which enter a pass in place of tokens, and take a cell
each. In a list of tokens, such a cell is a negative number that spells a hash of the image and the cell's place in it.
So whatever compares two texts also tells their images apart, and needs to know nothing of them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from edgespec.image import Image

KEY_BYTES = 16
FIELD = 1 << 24  # more than any count below


class Tile(NamedTuple):
    key: int  # a hash of the image's pixels, and of the projector that encodes it
    number: int  # among the image's tiles
    cells: int
    positions: int  # fewer than its cells with M-RoPE, which tells those apart by row and column
    is_whole: bool  # whether its cells attend to each other both ways, and so need one pass

    @property
    def can_be_cut(self) -> bool:
        return self.positions == self.cells and not self.is_whole

    @property
    def tokens(self) -> range:
        packed = self.key
        for field in (*self[1:], 0):
            packed = packed * FIELD + field
        return range(-packed, -packed - self.cells, -1)


def tile_of(token: int) -> tuple[Tile, int]:
    """For an image's cell: its tile, and its index there."""
    key, fields = -token, []
    for _ in Tile._fields:
        key, field = divmod(key, FIELD)
        fields.append(field)
    index, is_whole, positions, cells, number = fields
    return Tile(key, number, cells, positions, bool(is_whole)), index


@dataclass(frozen=True)
class PlacedImage:
    """An image in a prompt."""

    image: Image
    size: tuple[int, int]  # the width and height of its pixels
    start: int  # of its tokens, which include the model's marks around and between its tiles
    end: int


def text_only(tokens: Iterable[int]) -> list[int]:
    return [token for token in tokens if token >= 0]


def last_cut(tokens: Sequence[int], length: int) -> int:
    """The greatest length, up to this one, at which a KV cache with these tokens can be cut."""
    if not 0 < length <= len(tokens) or tokens[length - 1] >= 0:
        return length
    tile, index = tile_of(tokens[length - 1])
    return length if tile.can_be_cut or index + 1 == tile.cells else length - index - 1


def piece_length(tokens: Sequence[int], start: int, most: int) -> int:
    """How many tokens from `start` on can share a pass: text, or cells of one tile. A whole tile may exceed `most`."""
    if tokens[start] >= 0:
        return next((count for count in range(most) if tokens[start + count] < 0), most)
    tile, index = tile_of(tokens[start])
    return tile.cells - index if tile.is_whole else min(most, tile.cells - index)
