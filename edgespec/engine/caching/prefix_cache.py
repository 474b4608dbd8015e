"""Hands a model's slots to requests, each with as much of its text as has been read before.

A slot keeps its text when its request leaves. It is then idle, and is emptied only when its cells or the slot itself
are needed. A new request shares the cells of the longest prefix that any slot holds, busy or idle. Texts with
different salts share nothing. A recurrent model shares a prefix only up to a checkpoint; see checkpoints.py.

What was read while idle, for no request, is *unsent*; see idle_slots.py. It makes way before any other text does.
"""

import bisect
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from edgespec.engine.caching import checkpoints
from edgespec.engine.caching.disk_cache import WORTH_READING, DiskCache
from edgespec.engine.caching.saved_prefixes import WORTH_A_COPY, SavedPrefixes, copy_of, usable
from edgespec.model import UNSALTED, CacheScope, Model, SavedSlot, Slot, rewind, shared_length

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


@dataclass(eq=False)
class Resumption:
    """Where a request that was set aside goes on from. The cache makes no copy for one that nobody holds."""

    saved: SavedSlot | None = None  # made when its slot is needed for something else


class PrefixCache:
    def __init__(
        self,
        model: Model,
        saved_bytes: int = 0,
        disk: DiskCache | None = None,
        notify: Callable[[str], None] = lambda _: None,
        max_checkpoints: int = 0,
    ) -> None:
        """`max_checkpoints` is for those of the slots. A saved copy's count towards `saved_bytes`."""
        self.model, self._disk, self._notify = model, disk, notify
        self.max_checkpoints = max_checkpoints
        self.saved = SavedPrefixes(saved_bytes)
        self._idle = list(model.slots)  # the longest unused first
        self._awaited: weakref.WeakValueDictionary[Slot, Resumption] = weakref.WeakValueDictionary()

    @property
    def busy(self) -> list[Slot]:
        return [slot for slot in self.model.slots if slot not in self._idle]

    @property
    def unclaimed(self) -> list[Slot]:
        """The idle slots to which no request will come back, the longest unused first."""
        return [slot for slot in self._idle if slot not in self._awaited]

    def cells_needed(self, text: list[int], scope: CacheScope, resumption: Resumption | None = None) -> int:
        """Beyond those of the busy slots."""
        source = self._best_source(text, scope)
        if self._copy_to_resume(resumption, cached := reusable(source, text, scope)):
            return len(text)
        in_use = max((shared_cells(source.cells, slot.cells) for slot in self.busy), default=0)
        return len(text) - min(cached, in_use)

    def acquire(
        self,
        text: list[int],
        scope: CacheScope = UNSALTED,
        promised: int = 0,
        resumption: Resumption | None = None,
        places: Sequence[int] = (),
    ) -> Slot | None:
        """None if all are busy. The slot may hold more than the text's prefix, and is then still to be rewound.

        `promised` are the cells that the busy slots are yet to fill. `places` are those of `Slot`.
        """
        if not self._idle:
            return None
        if own := next((slot for slot, awaiting in self._awaited.items() if awaiting is resumption), None):
            del self._awaited[own]
            own.scope = scope
            self._idle.remove(own)
            return own
        slot = self._fill(text, scope, promised, resumption)
        slot.places = places
        if slot.has_state:
            slot.places = places or [len(text) - 1]
            rewind(slot, text)
            self._trim_checkpoints(slot)
        return slot

    def release(self, slot: Slot) -> None:
        """It must hold no guesses, since it may be saved."""
        if slot not in self._idle:
            self._idle.append(slot)
            if self._disk and self._may_copy(slot):
                self._disk.offer(slot)

    def set_aside(self, slot: Slot) -> Resumption | None:
        """As `release`, for a request that is unfinished. With None, its text stays cached in the usual way.

        A model has one slot where reading again may round otherwise, so that one is copied at once. A recurrent state
        is copied only if its slot is emptied.
        """
        resumption = None
        if slot.tokens and len(self.model.slots) == 1:
            resumption = Resumption(copy_of(slot))
            if not resumption.saved and not self.model.batch_invariant:
                self._notify("Memory is short, so a reply that was set aside is read again. That may change its text.")
        elif slot.tokens and slot.has_state:
            resumption = self._awaited[slot] = Resumption()
        self.release(slot)
        return resumption

    def copy_awaited(self) -> None:
        """Before somebody else changes the slots."""
        for slot in list(self._awaited):
            self._awaited.pop(slot).saved = copy_of(slot)

    def before_reading(self, slot: Slot, count: int, message_ends: Sequence[int] = ()) -> int:
        """Takes a checkpoint if one is due, and says how many of `count` tokens the next pass may read.

        The slot must hold no guesses. `message_ends` are lengths, in order.
        """
        read = len(slot.tokens)
        if slot.has_state and self.max_checkpoints:
            self.checkpoint_if_due(slot, read, message_ends)
            count = checkpoints.tokens_before_next(slot, message_ends, count)
        if slot.has_window and slot.places:  # a later copy would lack the cells that the next turn needs
            if (stop := max(slot.places) - checkpoints.MARGIN) <= read <= max(slot.places) and self._disk:
                self._disk.offer(slot)
            elif read < stop:
                count = min(count, stop - read)
        return count

    def checkpoint_if_due(self, slot: Slot, read: int, message_ends: Sequence[int] = ()) -> None:
        """After the slot's first `read` tokens.

        A spare one never displaces one that a running request needs, nor an unsent text's one that a sent text needs.
        """
        if not slot.has_state:
            return
        at_place, at_fork = (checkpoints.would_serve(slot, read, lengths) for lengths in (slot.places, slot.forks))
        if at_place or at_fork:
            taken = set()
        elif checkpoints.next_spare(slot, read, message_ends) == read:
            taken = {*itertools.chain(*map(checkpoints.needed, [slot, *self.busy]))}
        else:
            return
        if slot.unsent_from is not None:
            taken |= checkpoints.needed_for_sent(self.model.slots)
        if len(taken) < self.max_checkpoints:
            self._trim_checkpoints(slot, reserved=1)
            slot.add_checkpoint(read, is_fork=at_fork and not at_place)

    def make_room(self, cells: int, sparing: SavedSlot | None = None) -> bool:
        """Empties idle slots until that many cells are free, and says whether they are."""
        slots, limit = self.model.slots, self.model.cache_size - cells
        self.drop_unsent_for(cells)
        if sum(len(slot.cells) for slot in slots) <= limit:
            return True
        if cells_in(self.busy) > limit:
            return False
        for slot in self._idle:
            if cells_in(slots) > limit:
                self._save(slot, sparing)
                self._awaited.pop(slot, None)
                slot.truncate(0)
        return True

    def has_room(self, cells: int) -> bool:
        """Whether a pass of that many cells would take nothing from any slot that a retry or a next turn needs."""
        for slot in self.model.slots:
            if any(slot.would_lose(length, cells) for length in (*slot.places, slot.sent) if length <= slot.sent):
                return False
        return cells_in(self.model.slots) + cells <= self.model.cache_size

    def drop_unsent_for(self, cells: int, sparing: Slot | None = None) -> None:
        """From the longest unused slots, until there is room for that many cells."""
        for slot in self._idle:
            if slot.sent < len(slot.tokens) and slot is not sparing and not self.has_room(cells):
                slot.drop_unsent()

    def best_copy(self, text: list[int], scope: CacheScope, cached: int, promised: int = 0) -> SavedSlot | None:
        """From memory or from the disk, if it has well more of the text than the tokens that are `cached` anyway."""
        if not (scope.reuses and (self.saved.entries or self._disk)):
            return None
        if len(text) > (room := self.model.cache_size - cells_in(self.busy) - promised):
            return None
        entry = self.saved.best(text, scope.salt, cached)
        entry = entry if entry and len(entry.tokens) <= room else None
        cached, room = usable(entry, text) if entry else cached, min(room, self.model.context_size)
        # A checkpoint already falls short of what the texts share, so less is given up for the time that a file takes.
        least = cached + (WORTH_A_COPY if self.model.slots[0].has_state else WORTH_READING)
        return (self._disk and self._disk.best(text, scope.salt, least, room)) or entry

    def touch(self, slot: Slot) -> None:
        """An idle slot now counts as the latest used."""
        self._idle.sort(key=lambda other: other is slot)
        self._trim_checkpoints(slot)

    def clear(self) -> None:
        """No slot may be in use."""
        self._idle = list(self.model.slots)
        for slot in self._idle:
            slot.truncate(0)
        self.saved.clear()
        if self._disk:
            self._disk.clear()

    def close(self) -> None:
        if self._disk:
            for slot in self._idle:
                slot.drop_unsent()
            self._disk.close(self._idle, self.saved.entries, self.model.context_size)
        self.saved.clear()

    def _fill(self, text: list[int], scope: CacheScope, promised: int, resumption: Resumption | None) -> Slot:
        """Takes an idle slot, and gives it the longest prefix of the text from a slot, a saved copy or a file."""
        source = self._best_source(text, scope)
        shared, cached = in_common(source, text, scope), reusable(source, text, scope)
        entry = self._copy_to_resume(resumption, cached) or self.best_copy(text, scope, cached, promised)
        forks = {self.longest_shared(text[:-1], scope)} if source.has_state else set()
        worth_keeping = source.sent if all(slot.tokens for slot in self._idle) else len(source.tokens)
        loses_little = shared == len(text) or worth_keeping - cached < WORTH_A_COPY
        if not entry and loses_little and source in self._idle and source not in self._awaited:
            slot = source
        else:
            slot = min(self._idle, key=lambda s: (bool(s.sent), bool(s.tokens), s in self._awaited, s is source))
            self._save(slot, entry)
        slot.drop_unsent(wanted=shared)
        self._awaited.pop(slot, None)
        if entry or slot is not source or not shared:
            slot.truncate(0)
        slot.scope, slot.forks = scope, forks
        if entry:
            self.make_room(len(entry.tokens), entry)
            self.saved.restore(entry, slot, text)
        elif cached and slot is not source:
            slot.share(source, cached)
        self._idle.remove(slot)
        return slot

    def _copy_to_resume(self, resumption: Resumption | None, cached: int) -> SavedSlot | None:
        """A copy shares no cells, so among several slots it is passed over if nearly all of it is `cached` anyway."""
        if not (saved := resumption.saved if resumption else None):
            return None
        return saved if len(self.model.slots) == 1 or len(saved.tokens) - cached >= WORTH_A_COPY else None

    def longest_shared(self, text: list[int], scope: CacheScope) -> int:
        """With any cached text that the scope allows, whether or not that can give so many tokens."""
        if not scope.reuses:
            return 0
        lengths = [in_common(slot, text, scope) for slot in self.model.slots]
        lengths += [shared_length(entry.tokens, text) for entry in self.saved.entries if entry.salt == scope.salt]
        return max(*lengths, self._disk.longest_shared(text, scope.salt) if self._disk else 0)

    def _best_source(self, text: list[int], scope: CacheScope) -> Slot:
        return max([*reversed(self._idle), *self.busy], key=lambda slot: reusable(slot, text, scope))

    def _save(self, slot: Slot, sparing: SavedSlot | None) -> None:
        """Unless other slots hold nearly all of it, or the copy would hold up running requests for long.

        An awaited one is saved in either case: those slots may change, and reading it again would take longer.
        """
        if resumption := self._awaited.get(slot):
            resumption.saved = copy_of(slot) if len(slot.tokens) >= WORTH_A_COPY else None
            return
        slot.drop_unsent()
        shared = {other: shared_cells(slot.cells, other.cells) for other in self.model.slots if other is not slot}
        held = max((other.reach(min(length, other.sent)) for other, length in shared.items()), default=0)
        if len(slot.tokens) - held >= WORTH_A_COPY and self._may_copy(slot):
            self.saved.save(slot, sparing)

    def _may_copy(self, slot: Slot) -> bool:
        return not self.busy or slot.saved_size() <= LARGEST_WHILE_BUSY

    def _trim_checkpoints(self, latest: Slot, reserved: int = 0) -> None:
        slots = dict.fromkeys([latest, *self.busy, *reversed(self._idle)])
        checkpoints.trim(list(slots), self.max_checkpoints - reserved)
