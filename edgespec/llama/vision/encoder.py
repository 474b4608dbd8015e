"""Encodes the tiles that slots are about to read, and remembers their rows.

An image takes seconds or minutes. So it is encoded on a thread of its own, which runs only while the scheduler's thread
waits for it, and stops between two layers. Other requests then get their turn, and a cancelled one costs little.
"""

import math
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError
from edgespec.llama.cache.positions import Positions
from edgespec.llama.vision.layout import shapes_of
from edgespec.llama.vision.projector import Projector, Rows, tiles_in
from edgespec.model import Slot
from edgespec.tiles import PlacedImage, Tile, tile_of

REMEMBERED_BYTES = 128 << 20  # of rows, for an image that comes again after another text


class Cells(NamedTuple):
    """What a pass reads of a tile."""

    rows: Rows
    positions: NDArray[np.int32]  # a row for each dimension
    is_whole: bool


class Encoding:
    """Of one image's tiles, from some tile on. It does nothing outside `advance`."""

    def __init__(self, projector: Projector, media: Sequence[PlacedImage], first: int) -> None:
        """The image is the last of `media`."""
        self.rows: dict[int, Rows] = {}  # by the tile's number
        self.error: Exception | None = None
        self.is_over = False
        self._deadline, self._is_stopped = 0.0, False  # it may run while the deadline is not 0
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, args=(projector, media, first), name="encoder", daemon=True)
        self._thread.start()

    def advance(self, seconds: float) -> None:
        """To the end of a tile, or to the first place after that long."""
        with self._changed:
            self._deadline = time.monotonic() + seconds
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.is_over or not self._deadline)

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
            # Ctrl-C in a join marks the thread as ended. The projector could then be freed while it is in use.
            self._changed.wait_for(lambda: self.is_over)
        self._thread.join()

    def _run(self, projector: Projector, media: Sequence[PlacedImage], first: int) -> None:
        try:
            with projector.chunks(shapes_of(media), media[-1].image.pixels()) as by_image:
                for number, chunk in list(enumerate(tiles_in(by_image[-1])))[first:]:
                    if self._should_stop(is_due=number > first):
                        break
                    if (rows := projector.encode(chunk, self._should_stop)) is not None:
                        self.rows[number] = rows
        except Exception as error:
            self.error = error
        finally:
            with self._changed:
                self.is_over = True
                self._changed.notify_all()

    def _should_stop(self, is_due: bool = False) -> bool:
        """If its time is up, it first waits for more."""
        with self._changed:
            if is_due or time.monotonic() >= self._deadline:
                self._deadline = 0.0
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._deadline or self._is_stopped)
            return self._is_stopped


@dataclass
class Job:
    encoding: Encoding
    slot: Slot  # that is reading its image
    placed: PlacedImage
    tiles: list[Tile]
    salt: str
    is_requested: bool = False  # or else the image is only expected, and gives way to any other


class ImageEncoder:
    """For the thread that runs the scheduler. One image is encoded at a time, and the others wait for it."""

    def __init__(self, projector: Projector) -> None:
        self.projector = projector
        self.tiles_encoded = 0
        self._remembered: OrderedDict[tuple[str, Tile], Rows] = OrderedDict()  # by salt, the longest unused first
        self._held: defaultdict[Slot, dict[Tile, Rows]] = defaultdict(dict)  # that each slot is reading, or is yet to
        self._job: Job | None = None

    def rows(self, slot: Slot, tile: Tile, seconds: float = math.inf) -> Rows | None:
        """Of the tile at the slot's end. None if it is not ready after working for about that long."""
        held = self._held[slot]
        for earlier in [other for other in held if other.key != tile.key or other.number < tile.number]:
            del held[earlier]
        while tile not in held:
            if slot.scope.reuses and (name := (slot.scope.salt, tile)) in self._remembered:
                self._remembered.move_to_end(name)
                held[tile] = self._remembered[name]
                break
            if self._job and not self._job.is_requested and tile not in self._job.tiles:
                self._stop()
            self._job = self._job or self._begin(slot, tile)
            self._advance(self._job, slot, seconds)
            if seconds < math.inf:
                break
        return held.get(tile)

    def cells(self, slot: Slot, tokens: Sequence[int], positions: Positions) -> Cells | None:
        """For the slot's next tokens, if they are of a tile. It is encoded now if need be."""
        if tokens[0] >= 0:
            return None
        tile, index = tile_of(tokens[0])
        rows, first = self.rows(slot, tile), positions.after(len(slot.tokens) - index)
        assert rows is not None
        places = np.arange(first, first + tile.cells, dtype=np.int32)[None]
        if self.projector.has_mrope:
            with self.projector.chunks(shapes_of(media_so_far(slot))) as by_image:
                places = self.projector.positions(tiles_in(by_image[-1])[tile.number], first)
        piece = slice(index, index + len(tokens))
        return Cells(rows[piece], np.ascontiguousarray(places[:, piece]), tile.is_whole)

    def follow(self, slot: Slot) -> None:
        """It has been shown other images, or none."""
        self._held.pop(slot, None)
        if (job := self._job) and job.slot is slot and (job.placed not in slot.media or job.salt != slot.scope.salt):
            self._stop()

    def forget(self) -> None:
        self._stop()
        self._remembered.clear()
        self._held.clear()

    def _begin(self, slot: Slot, first: Tile) -> Job:
        media = media_so_far(slot)
        with self.projector.chunks(shapes_of(media)) as by_image:
            chunks = enumerate(tiles_in(by_image[-1]))
        tiles = [first._replace(number=number, cells=one.cells, positions=one.positions) for number, one in chunks]
        return Job(Encoding(self.projector, media, first.number), slot, media[-1], tiles, slot.scope.salt)

    def _advance(self, job: Job, asking: Slot, seconds: float) -> None:
        """An error waits for the slot whose image it is, which then tries again."""
        encoding = job.encoding
        job.is_requested |= asking is job.slot and asking.unsent_from is None
        encoding.advance(seconds)
        is_over = encoding.is_over
        while encoding.rows:
            number, rows = encoding.rows.popitem()
            self._held[job.slot][job.tiles[number]] = rows
            self._remember(job.salt, job.tiles[number], rows)
        if is_over:
            self._stop()
            if encoding.error and asking is job.slot:
                raise encoding.error

    def _remember(self, salt: str, tile: Tile, rows: Rows) -> None:
        self.tiles_encoded += 1
        self._remembered[salt, tile] = rows
        while sum(kept.nbytes for kept in self._remembered.values()) > REMEMBERED_BYTES:
            self._remembered.popitem(last=False)

    def _stop(self) -> None:
        if self._job:
            self._job.encoding.stop()
            self._job = None


def media_so_far(slot: Slot) -> list[PlacedImage]:
    """Its prompt's images, up to the one that it is reading."""
    media = [placed for placed in slot.media if placed.start <= len(slot.tokens)]
    if not media or media[-1].end <= len(slot.tokens):
        raise EdgespecError("The prompt has an image's tokens without the image. Give the messages again.")
    return media
