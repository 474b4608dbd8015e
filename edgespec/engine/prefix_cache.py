"""Keeps the caches of earlier conversations, so that going back to one does not mean reading it again.

A model's cache holds one conversation at a time: two would leave its cells out of order, which changes later sums.
"""

from edgespec.llama.context import LlamaModel, SavedCache
from edgespec.model import shared_length

MAX_ENTRIES = 8
WORTH_A_COPY = 32  # tokens that would otherwise be read again


def usable(entry: SavedCache, prompt: list[int]) -> int:
    """How many tokens it would spare."""
    shared = shared_length(entry.tokens, prompt)
    return shared if entry.can_be_cut or shared == len(entry.tokens) < len(prompt) else 0


class Shelf:
    def __init__(self, model: LlamaModel, capacity: int) -> None:
        """`capacity` is in bytes."""
        self._model, self._capacity = model, capacity
        self._entries: list[SavedCache] = []  # the longest unused first

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries)

    def prepare(self, prompt: list[int]) -> None:
        """Shelves what the prompt would push out of the cache, and brings back the entry that has most of it."""
        held = self._model.tokens
        shared = shared_length(held, prompt)
        is_retry, kept = shared == len(prompt), min(shared, len(prompt) - 1)  # the last token is always read
        kept = kept if self._model.can_cut_to(kept) else 0
        best = max(self._entries, key=lambda entry: usable(entry, prompt), default=None)
        if best and usable(best, prompt) < kept + WORTH_A_COPY:
            best = None
        if len(held) - kept >= WORTH_A_COPY and not is_retry:
            self._shelve(sparing=best)
        if best:
            self._entries.remove(best)
            if usable(best, prompt) < len(best.tokens) - WORTH_A_COPY:
                self._entries.append(best)  # only its start is wanted, and its own conversation may still go on
            self._model.restore(best)

    def clear(self) -> None:
        self._entries.clear()

    def _shelve(self, sparing: SavedCache | None) -> None:
        held, needed = self._model.tokens, self._model.cache_size()
        if needed + (sparing.size if sparing else 0) > self._capacity:
            return
        # An entry that the new one continues has nothing to add to it.
        self._entries = [e for e in self._entries if e is sparing or shared_length(e.tokens, held) < len(e.tokens)]
        while self.size + needed > self._capacity or len(self._entries) > MAX_ENTRIES - (not sparing):
            self._entries.remove(next(entry for entry in self._entries if entry is not sparing))
        if saved := self._model.save():
            self._entries.append(saved)
