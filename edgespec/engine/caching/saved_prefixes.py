"""Keeps copies of texts that had to leave the KV cache, so that going back to one does not mean reading it again."""

from contextlib import suppress
from typing import Protocol

from edgespec.machine import memory
from edgespec.model import SavedSlot, Slot, shared_length

MAX_ENTRIES = 8
WORTH_A_COPY = 32  # tokens that would otherwise be read again


class Prefix(Protocol):
    tokens: list[int]
    can_be_cut: bool


def usable(entry: Prefix, text: list[int]) -> int:
    """How many tokens it would spare."""
    shared = shared_length(entry.tokens, text)
    return shared if entry.can_be_cut or shared == len(entry.tokens) < len(text) else 0


def copy_of(slot: Slot) -> SavedSlot | None:
    """None if it would take more than half of the memory that is left."""
    with suppress(OSError):  # measuring that opens files, and there may be too many
        if slot.saved_size() > memory.available() // 2:
            return None
    return slot.save()


class SavedPrefixes:
    def __init__(self, capacity: int) -> None:
        """`capacity` is in bytes."""
        self._capacity = capacity
        self.entries: list[SavedSlot] = []  # the longest unused first

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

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

    def save(self, slot: Slot, sparing: SavedSlot | None) -> None:
        """Older entries make way, except for `sparing`."""
        if not self._capacity or (needed := slot.saved_size()) + (sparing.size if sparing else 0) > self._capacity:
            return
        # An entry that the new one continues has nothing to add to it.
        self.entries = [
            e
            for e in self.entries
            if e is sparing or e.salt != slot.scope.salt or shared_length(e.tokens, slot.tokens) < len(e.tokens)
        ]
        while self.size + needed > self._capacity or len(self.entries) > MAX_ENTRIES - (not sparing):
            self.entries.remove(next(entry for entry in self.entries if entry is not sparing))
        if saved := slot.save():
            self.entries.append(saved)
