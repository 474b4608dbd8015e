"""Finds room in a prefix cache for a text that no request has sent yet, without taking anything that one has.

Such a text is appended to the slot that holds its start, if that costs the slot nothing. Otherwise it forks into a slot
that holds nothing sent, or else the slot is copied to spare memory first. Failing all that, it is not read.
"""

from collections.abc import Sequence

from edgespec.engine.caching.checkpoints import NEAR, covered
from edgespec.engine.caching.prefix_cache import LARGEST_WHILE_BUSY, PrefixCache, in_common
from edgespec.model import CacheScope, Slot, shared_length

OPENING = 16  # tokens at the end of a prompt, at most, that open the reply. The next turn may spell them otherwise
WORTH_A_FORK = 16  # tokens to read


class IdleSlots:
    """Implements `SlotPool`, for one text. Its slot stays idle, so use it only while no request runs."""

    def __init__(self, cache: PrefixCache, only_retry: list[int] | None, least_unread: int = 1) -> None:
        """`only_retry` is given if no other earlier text can be asked for again. It may be empty."""
        self.model, self._cache = cache.model, cache
        self._only_retry, self._least_unread = only_retry, least_unread
        self._slot: Slot | None = None
        self._has_looked_for_copy = False

    def holder(self, text: list[int], scope: CacheScope) -> Slot | None:
        """A slot that has read all of the text."""
        return next((slot for slot in self._cache.unclaimed if in_common(slot, text, scope) == len(text)), None)

    def longest_shared(self, text: list[int], scope: CacheScope) -> int:
        return self._cache.longest_shared(text, scope)

    def acquire(self, text: list[int], scope: CacheScope, *, places: Sequence[int] = ()) -> Slot | None:
        """It holds a prefix of the text. None if too little is left to read, or if there is no room."""
        if not (slots := self._cache.unclaimed) or (self._only_retry is None and self.holder(text, scope)):
            return None
        reaches = {slot: slot.reach(in_common(slot, text, scope)) for slot in slots}
        source = max(slots, key=lambda slot: (reaches[slot], -slot.sent))
        if len(text) - (cached := reaches[source]) < self._least_unread:
            return None
        if not (slot := source if self._may_cut(source, cached) else self._fork(source, cached, len(text) - cached)):
            return None
        slot.unsent_from = slot.sent
        slot.truncate(cached)
        slot.scope, slot.forks = scope, set()
        self._restore_copy(slot, text)
        slot.places = list(dict.fromkeys([*(old for old in slot.places if old <= slot.sent), slot.sent, *places]))
        self._cache.touch(slot)
        self._cache.checkpoint_if_due(slot, len(slot.tokens))
        # Without a checkpoint, a wrong forecast would cost a recurrent state all that it had.
        self._slot = None if slot.has_state and covered(slot) + NEAR < slot.sent else slot
        return self._slot

    def release(self, slot: Slot) -> None:
        """It was never busy."""

    def before_reading(self, slot: Slot, count: int) -> int:
        return self._cache.before_reading(slot, count)

    def make_room(self, cells: int) -> bool:
        """Only other unsent texts make way."""
        self._cache.drop_unsent_for(cells, sparing=self._slot)
        return self._cache.has_room(cells)

    def clear(self) -> None:
        self._cache.clear()

    def give_up(self, text: list[int], scope: CacheScope) -> None:
        """No request will come back to a slot or a copy that holds this text, or lacks only its last token."""
        saved, versions = self._cache.saved, (text, text[:-1])
        saved.entries = [entry for entry in saved.entries if entry.salt != scope.salt or entry.tokens not in versions]
        for slot in self._cache.unclaimed:
            if slot.scope.salt == scope.salt and slot.tokens[: slot.sent] in versions:
                slot.unsent_from = 0

    def _may_cut(self, slot: Slot, length: int) -> bool:
        if self._only_retry is not None:
            return slot.reach(min(slot.sent, shared_length(slot.tokens, self._only_retry))) - length <= OPENING
        # A state or a window that has moved on can come back only while other requests leave it the memory.
        return slot.sent <= (0 if slot.has_state or slot.has_window else length)

    def _fork(self, source: Slot, length: int, unread: int) -> Slot | None:
        if unread < WORTH_A_FORK:
            return None
        if not (free := [slot for slot in self._cache.unclaimed if not slot.sent]):
            return source if self._save(source) else None
        slot, checkpoints = min(free, key=lambda slot: bool(slot.tokens)), source.checkpoints.copy()
        slot.truncate(0)
        slot.unsent_from = 0
        if length:
            slot.share(source, length)
        source.checkpoints = checkpoints  # one that was made for the fork must not pass for a sent text's
        return slot if len(slot.tokens) == length else None

    def _save(self, slot: Slot) -> bool:
        """A request may have to wait for the copy, so it must be small. That of a window would serve no retry."""
        saved = self._cache.saved
        if slot.has_window or slot.saved_size() > LARGEST_WHILE_BUSY or not saved.has_room_for(slot):
            return False
        slot.drop_unsent()
        saved.save(slot, None)
        if is_saved := any(entry.tokens == slot.tokens and entry.salt == slot.scope.salt for entry in saved.entries):
            slot.unsent_from = 0
        return is_saved

    def _restore_copy(self, slot: Slot, text: list[int]) -> None:
        """As of a system prompt that is on the disk. A copy that cannot be cut might not give a retry its tokens."""
        is_safe = slot.sent <= OPENING or not (slot.has_state or slot.has_window)
        if self._only_retry is None or self._has_looked_for_copy or not is_safe:
            return
        self._has_looked_for_copy = True
        if entry := self._cache.best_copy(text, slot.scope, len(slot.tokens)):
            slot.truncate(0)
            self._cache.make_room(len(entry.tokens), entry)
            slot.restore(entry)
            slot.truncate(shared_length(slot.tokens, text))
