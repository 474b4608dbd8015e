"""Hands a model's slots to requests, each with as much of its text as has been read before.

A slot keeps its text when its request leaves. It is then idle, and is emptied only when its cells or the slot itself
are needed. A new request shares the cells of the longest prefix that any slot holds, busy or idle. Texts with
different salts share nothing.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable

from edgespec.engine.caching.disk_cache import DiskCache
from edgespec.engine.caching.saved_prefixes import WORTH_A_COPY, SavedPrefixes, copy_of, usable
from edgespec.model import UNSALTED, CacheScope, Model, SavedSlot, Slot, shared_length

LARGEST_WHILE_BUSY = 256 << 20  # bytes


def cells_in(slots: Iterable[Slot]) -> int:
    """A shared cell counts once."""
    labels = sorted(slot.cells for slot in slots if slot.cells)  # each then shares most with the one before it
    return sum(map(len, labels)) - sum(itertools.starmap(shared_cells, itertools.pairwise(labels)))


def shared_cells(first: list[int], second: list[int]) -> int:
    return bisect.bisect(range(min(len(first), len(second))), False, key=lambda at: first[at] != second[at])


def in_common(slot: Slot, text: list[int], scope: CacheScope) -> int:
    """Tokens of the text that the slot holds, and may share."""
    return shared_length(slot.tokens, text) if scope.may_use(slot.scope) else 0


def reusable(slot: Slot, text: list[int], scope: CacheScope) -> int:
    """Tokens of the text that the slot can give. The last one is always read, for its logits."""
    return slot.reach(min(in_common(slot, text, scope), len(text) - 1))


class PrefixCache:
    def __init__(
        self,
        model: Model,
        saved_bytes: int = 0,
        disk: DiskCache | None = None,
        notify: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.model, self._disk, self._notify = model, disk, notify
        self.saved = SavedPrefixes(saved_bytes)
        self._idle = list(model.slots)  # the longest unused first

    @property
    def busy(self) -> list[Slot]:
        return [slot for slot in self.model.slots if slot not in self._idle]

    def cells_needed(self, text: list[int], scope: CacheScope) -> int:
        """Beyond those of the busy slots."""
        source = self._best_source(text, scope)
        in_use = max((shared_cells(source.cells, slot.cells) for slot in self.busy), default=0)
        return len(text) - min(reusable(source, text, scope), in_use)

    def acquire(
        self, text: list[int], scope: CacheScope = UNSALTED, promised: int = 0, resumed: SavedSlot | None = None
    ) -> Slot | None:
        """None if all are busy. The slot may hold more than the text's prefix, and is then still to be rewound.

        `promised` are the cells that the busy slots are yet to fill. `resumed` is from `copy_to_resume`.
        """
        if not self._idle:
            return None
        source = self._best_source(text, scope)
        shared, cached = in_common(source, text, scope), reusable(source, text, scope)
        entry = resumed or self._best_copy(text, scope, cached, promised)
        if not entry and source in self._idle and (shared == len(text) or len(source.tokens) - cached < WORTH_A_COPY):
            slot = source  # it loses little, or this is a retry
        else:
            slot = min(self._idle, key=lambda slot: (bool(slot.tokens), slot is source))
            self._save(slot, entry)
        if entry or slot is not source or not shared:
            slot.truncate(0)
        slot.scope = scope
        if entry:
            self.make_room(len(entry.tokens), entry)
            self.saved.restore(entry, slot, text)
        elif cached and slot is not source:
            slot.share(source, cached)
        self._idle.remove(slot)
        return slot

    def release(self, slot: Slot) -> None:
        """It must hold no guesses, since it may be saved."""
        if slot not in self._idle:
            self._idle.append(slot)
            if self._disk and self._may_copy(slot):
                self._disk.offer(slot)

    def copy_to_resume(self, slot: Slot) -> SavedSlot | None:
        """For a request that leaves its slot unfinished. A model has one slot where reading again may round otherwise.

        Where there are more, the text stays cached in the usual way, and reading it again gives the same bits.
        """
        if len(self.model.slots) > 1 or not slot.tokens:
            return None
        if not (saved := copy_of(slot)) and not self.model.batch_invariant:
            self._notify("Memory is short, so a reply that was set aside is read again. That may change its text.")
        return saved

    def checkpoint(self, slot: Slot) -> None:
        """Its text so far is likely to be wanted again, and it could not be cut back to that."""
        slot.checkpoint()
        if self._disk:
            self._disk.offer(slot)

    def make_room(self, cells: int, sparing: SavedSlot | None = None) -> bool:
        """Empties idle slots until that many cells are free, and says whether they are."""
        slots, limit = self.model.slots, self.model.cache_size - cells
        if sum(len(slot.cells) for slot in slots) <= limit:
            return True
        if cells_in(self.busy) > limit:
            return False
        for slot in self._idle:
            if cells_in(slots) > limit:
                self._save(slot, sparing)
                slot.truncate(0)
        return True

    def clear(self) -> None:
        """No slot may be in use."""
        self._idle = list(self.model.slots)
        for slot in self._idle:
            slot.truncate(0)
        self.saved.clear()
        if self._disk:
            self._disk.clear()

    def close(self) -> None:
        self.saved.clear()
        if self._disk:
            self._disk.close(self._idle)

    def _best_copy(self, text: list[int], scope: CacheScope, cached: int, promised: int) -> SavedSlot | None:
        if not (scope.reuses and (self.saved.entries or self._disk)):
            return None
        if len(text) > (room := self.model.cache_size - cells_in(self.busy) - promised):
            return None
        entry = self.saved.best(text, scope.salt, cached)
        entry = entry if entry and len(entry.tokens) <= room else None
        cached, room = usable(entry, text) if entry else cached, min(room, self.model.context_size)
        return (self._disk and self._disk.best(text, scope.salt, cached, room)) or entry

    def _best_source(self, text: list[int], scope: CacheScope) -> Slot:
        return max([*reversed(self._idle), *self.busy], key=lambda slot: reusable(slot, text, scope))

    def _save(self, slot: Slot, sparing: SavedSlot | None) -> None:
        """Unless other slots hold nearly all of it, or the copy would hold up running requests for long."""
        shared = {other: shared_cells(slot.cells, other.cells) for other in self.model.slots if other is not slot}
        held = max((length for other, length in shared.items() if other.can_cut_to(length)), default=0)
        if len(slot.tokens) - held >= WORTH_A_COPY and self._may_copy(slot):
            self.saved.save(slot, sparing)

    def _may_copy(self, slot: Slot) -> bool:
        return not self.busy or slot.saved_size() <= LARGEST_WHILE_BUSY
