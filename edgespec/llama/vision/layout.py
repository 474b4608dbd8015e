"""Puts images into a prompt: the model's marks, and a token for each cell of each tile. Nothing is encoded yet."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from edgespec.cancellation import check_cancelled
from edgespec.errors import EdgespecError
from edgespec.image import Image
from edgespec.llama.vision.projector import Chunks, Projector, Shape, TileChunk
from edgespec.tiles import KEY_BYTES, PlacedImage, Tile

MAX_IMAGES = 256  # in one prompt
MAX_ASPECT = 200  # of the longer side to the shorter. Beyond it, resizing leaves some models no pixel
REMEMBERED = 1024  # images whose later turns need no decoding


class Look(NamedTuple):
    """What decoding an image has shown."""

    key: int
    size: tuple[int, int]
    cells: int


class Laid(NamedTuple):
    tokens: list[int]
    media: tuple[PlacedImage, ...] = ()


class TooManyCellsError(Exception):
    def __init__(self, cells: int) -> None:
        self.cells = cells


def shapes_of(media: Sequence[PlacedImage]) -> list[Shape]:
    ends = [0, *(placed.end for placed in media)]
    return [Shape(placed.start - end, *placed.size) for placed, end in zip(media, ends, strict=False)]


class ImageLayout:
    """Any thread may use it."""

    def __init__(self, projector: Projector, identity: bytes) -> None:
        """`identity` tells this projector from any other that may share a cache on the disk with it."""
        self._projector, self._identity = projector, identity
        self._looks: OrderedDict[bytes, Look] = OrderedDict()  # by the digest of a file, the longest unused first
        self._lock = threading.Lock()

    def lay_out(self, texts: Sequence[Sequence[int]], images: Sequence[Image], most_cells: float = math.inf) -> Laid:
        """`texts` come before, between and after the images. Once those have too many cells, no more are decoded."""
        if len(images) > MAX_IMAGES:
            raise EdgespecError(f"The prompt has {len(images):,} images, and the limit is {MAX_IMAGES}. Send fewer.")
        looks: list[Look] = []
        for image in images:
            looks.append(self._look_at(image))
            if (cells := sum(look.cells for look in looks)) > most_cells and len(looks) < len(images):
                raise TooManyCellsError(cells)
        tokens, media = list(texts[0]), []
        shapes = [Shape(len(text), *look.size) for text, look in zip(texts, looks, strict=False)]
        with self._projector.chunks(shapes) as by_image:
            for image, look, chunks, text in zip(images, looks, by_image, texts[1:], strict=True):
                own = self._tokens_of(chunks, look.key, image)
                media.append(PlacedImage(image, look.size, len(tokens), len(tokens) + len(own)))
                tokens += [*own, *text]
        return Laid(tokens, tuple(media))

    def _look_at(self, image: Image) -> Look:
        check_cancelled()
        with self._lock:
            look = self._looks.pop(image.digest, None)
        look = look or self._decode(image)
        with self._lock:
            self._looks[image.digest] = look
            if len(self._looks) > REMEMBERED:
                self._looks.popitem(last=False)
        return look

    def _decode(self, image: Image) -> Look:
        pixels = image.pixels()
        size = pixels.shape[1], pixels.shape[0]
        if max(size) > MAX_ASPECT * min(size):
            raise EdgespecError(
                f"{image.name} has {size[0]:,} by {size[1]:,} pixels. One side may be at most {MAX_ASPECT} times the "
                "other. Cut it into parts."
            )
        digest = hashlib.sha256(self._identity + repr(size).encode())
        digest.update(pixels.data)
        with self._projector.chunks([Shape(0, *size)]) as (chunks,):
            cells = len(self._tokens_of(chunks, 0, image))
        return Look(int.from_bytes(digest.digest()[:KEY_BYTES], "little"), size, cells)

    def _tokens_of(self, chunks: Chunks, key: int, image: Image) -> list[int]:
        tokens: list[int] = []
        is_whole, number = self._projector.attends_both_ways, 0
        for chunk in chunks:
            if not isinstance(chunk, TileChunk):
                tokens.append(chunk)
                continue
            if not chunk.cells or (is_whole and chunk.cells > self._projector.widest):
                raise EdgespecError(f"{self._projector.path.name} cannot take the shape of {image.name}. Crop it.")
            tokens += Tile(key, number, chunk.cells, chunk.positions, is_whole).tokens
            number += 1
        return tokens
