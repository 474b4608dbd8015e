"""Keeps copies of texts that had to leave the KV cache, so that going back to one does not mean reading it again."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from edgespec.engine.caching.checkpoints import to_carry
from edgespec.machine import memory
from edgespec.model import Checkpoint, SavedSlot, Slot, shared_length, size_of

MAX_ENTRIES = 8
WORTH_A_COPY = 32  # tokens that would otherwise be read again


class Prefix(Protocol):
    tokens: list[int]
    can_be_cut: bool

    @property
    def checkpoint_lengths(self) -> list[int]: ...


def usable(entry: Prefix, text: list[int]) -> int:
    """How many tokens it would spare."""
    shared = shared_length(entry.tokens, text)
    if entry.can_be_cut or shared == len(entry.tokens) < len(text):
        return shared
    return max((length for length in entry.checkpoint_lengths if length <= min(shared, len(text) - 1)), default=0)


def copy_of(slot: Slot, room: float = math.inf) -> SavedSlot | None:
    """With the checkpoints that keep it within `room` bytes. None if it would take over half of the memory left."""
    with suppress(OSError):  # measuring that opens files, and there may be too many
        if slot.saved_size() > memory.available() // 2:
            return None
    return slot.save(to_carry(slot, room))


class SavedPrefixes:
    def __init__(self, capacity: int) -> None:
        """`capacity` is in bytes."""
        self._capacity = capacity
        self.entries: list[SavedSlot] = []  # the longest unused first

    @property
    def size(self) -> int:
        return self._size_with(())

    def clear(self) -> None:
        self.entries.clear()

    def best(self, text: list[int], salt: str, cached: int) -> SavedSlot | None:
        """The entry that has most of the text, if that is well beyond the tokens that are `cached` anyway."""
        entries = (entry for entry in self.entries if entry.salt == salt)
        best = max(entries, key=lambda entry: usable(entry, text), default=None)
        return best if best and usable(best, text) >= cached + WORTH_A_COPY else None

    def restore(self, entry: SavedSlot, slot: Slot, text: list[int]) -> None:
        if entry in self.entries:  # or it came from the disk
            self.entries.remove(entry)
            if usable(entry, text) < len(entry.tokens) - WORTH_A_COPY:
                self.entries.append(entry)  # only its start is wanted, and its own conversation may still go on
        slot.restore(entry)

    def has_room_for(self, slot: Slot) -> bool:
        """Whether a copy with all its checkpoints would displace no entry."""
        return (
            len(self.entries) < MAX_ENTRIES and self._size_with(slot.checkpoints) + slot.saved_size() <= self._capacity
        )

    def save(self, slot: Slot, sparing: SavedSlot | None) -> None:
        """Older entries make way, except for `sparing`."""
        room = self._capacity - (sparing.size if sparing else 0)
        if not self._capacity or (own := slot.saved_size()) > room:
            return
        carried = to_carry(slot, room)
        # An entry that the new one continues has nothing to add to it.
        self.entries = [
            e
            for e in self.entries
            if e is sparing or e.salt != slot.scope.salt or shared_length(e.tokens, slot.tokens) < len(e.tokens)
        ]
        while self._size_with(carried) + own > self._capacity or len(self.entries) > MAX_ENTRIES - (not sparing):
            self.entries.remove(next(entry for entry in self.entries if entry is not sparing))
        if saved := slot.save(carried):
            self.entries.append(saved)

    def _size_with(self, checkpoints: Iterable[Checkpoint]) -> int:
        shared = [checkpoint for entry in self.entries for checkpoint in entry.checkpoints]
        return sum(entry.own_size for entry in self.entries) + size_of([*shared, *checkpoints])
