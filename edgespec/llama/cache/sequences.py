"""Maps slots and their trees of guesses onto llama.cpp's sequence ids.

Slot n is sequence n. Each leaf of a branch borrows another sequence for one pass. A borrowed sequence keeps its slot's
committed text between passes, so that each pass has to share only the few tokens that are new.

Lengths are in positions, of which an image may have fewer than cells; see positions.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import llama_cpp

from edgespec.llama.cache.window import WindowCache
from edgespec.model import Feed

MAX_BRANCHES = 32  # in one pass


def sequences_for(slots: int) -> int:
    """How many ids a context needs."""
    return 2 * slots + MAX_BRANCHES


@dataclass
class BatchToken:
    token: int
    position: int
    sequences: list[int]
    is_output: bool


class Sequences:
    def __init__(self, memory: int, slots: int, has_window: bool, window_cache: WindowCache | None) -> None:
        self._memory, self.window_cache = memory, window_cache
        # llama.cpp reuses a cell that has left a sliding window, unless two sequences hold it. Where cells may run
        # short, each slot therefore has a second sequence, so that it loses only those that `drop_before` names.
        copies = 2 if window_cache or (has_window and slots > 1) else 1
        self._own = [list(range(slot, copies * slots, slots)) for slot in range(slots)]
        self._spare = range(copies * slots, sequences_for(slots))
        self._lent = 0  # of the spare ones
        self._borrowed: list[dict[int, int]] = [{} for _ in range(slots)]  # each with how much of its slot it holds
        self._open: dict[int, list[int]] = {}  # for each slot whose branches are not cut yet: a sequence of each branch

    def lay_out(self, feeds: Sequence[Feed], starts: Sequence[int]) -> list[BatchToken]:
        """`starts` are the feeds' first positions. A token belongs to every sequence whose leaf it leads to."""
        self.cut_open_branches()
        if self._lent + sum(len(feed.branches) for feed in feeds) > len(self._spare):
            self._take_back()
        return [token for feed, start in zip(feeds, starts, strict=True) for token in self._lay_out(feed, start)]

    def cut_branches(self, slot: int, length: int) -> bool:
        """Leaves the slot's borrowed sequences only what they share of its first `length` tokens."""
        borrowed, is_cut, in_use = self._borrowed[slot], True, self._open.get(slot, ())
        for sequence, shared in borrowed.items():
            if shared > length or sequence in in_use:
                is_cut &= llama_cpp.llama_memory_seq_rm(self._memory, sequence, min(shared, length), -1)
                borrowed[sequence] = min(shared, length)
        self._open.pop(slot, None)
        return is_cut

    def cut_open_branches(self) -> None:
        for slot in list(self._open):
            self.cut_branches(slot, max(self._borrowed[slot].values()))

    def keep_branch(self, slot: int, branch: int, start: int, end: int) -> None:
        """Gives the slot the cells of the last pass's branch of this index, from position `start` to `end`."""
        for sequence in self._own[slot]:
            llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1)
            llama_cpp.llama_memory_seq_cp(self._memory, self._open[slot][branch], sequence, start, end)
        self.cut_branches(slot, start)

    def cut(self, slot: int, length: int) -> bool:
        own = (llama_cpp.llama_memory_seq_rm(self._memory, sequence, length, -1) for sequence in self._own[slot])
        return self.cut_branches(slot, length) and all(own)

    def drop_before(self, slot: int, position: int) -> None:
        """Only in the layers with a sliding window, and only if those have a small cache."""
        if self.window_cache and position:
            for sequence in (*self._own[slot], *self._borrowed[slot]):
                llama_cpp.llama_memory_seq_rm(self.window_cache.memory, sequence, 0, position)

    def share(self, source: int, slot: int, length: int) -> None:
        for sequence in self._own[slot]:
            if sequence != source:
                llama_cpp.llama_memory_seq_cp(self._memory, source, sequence, 0, length)

    def clear(self) -> None:
        """Empties every slot. The cells are then filled from the first."""
        self._take_back()
        llama_cpp.llama_memory_clear(self._memory, False)

    def _lay_out(self, feed: Feed, start: int) -> list[BatchToken]:
        slot, first_output = feed.slot.number, len(feed.tokens) - feed.outputs
        own = self._own[slot]
        batch = [BatchToken(token, start + i, own.copy(), i >= first_output) for i, token in enumerate(feed.tokens)]
        if not feed.branches:
            return batch
        parents = list(range(-1, len(batch) - 1))
        for branch in feed.branches:
            parents.append(first_output + branch.parent)
            batch.append(BatchToken(branch.token, batch[parents[-1]].position + 1, [], is_output=True))
        leaves = sorted(set(range(len(feed.tokens), len(batch))) - set(parents))
        for sequence, index in zip(self._borrow(slot, len(leaves), start), leaves, strict=True):
            while index >= 0:
                batch[index].sequences.append(sequence)
                index = parents[index]
        self._open[slot] = [token.sequences[0] for token in batch[len(feed.tokens) :]]  # every leaf's is among them
        return batch

    def _borrow(self, slot: int, count: int, length: int) -> list[int]:
        """Sequences that hold the slot's first `length` tokens."""
        borrowed = self._borrowed[slot]
        while len(borrowed) < count:
            self._lent += 1
            borrowed[self._spare[self._lent - 1]] = 0
        sequences = list(borrowed)[:count]
        for sequence in sequences:
            if borrowed[sequence] < length:
                llama_cpp.llama_memory_seq_cp(self._memory, slot, sequence, borrowed[sequence], length)
                borrowed[sequence] = length
        return sequences

    def _take_back(self) -> None:
        for slot, borrowed in enumerate(self._borrowed):
            self.cut_branches(slot, 0)
            borrowed.clear()
        self._lent = 0
