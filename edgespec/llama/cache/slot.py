"""One text in a llama.cpp context's KV cache: cutting it, sharing its prefix, and copying it out and back."""

import mmap
from collections.abc import Sequence

import llama_cpp

from edgespec.llama.cache.sequences import Sequences
from edgespec.llama.cache.states import States as RecurrentStates
from edgespec.llama.cache.states import as_bytes, new_buffer
from edgespec.llama.heads.trace import Trace
from edgespec.model import Branch, Feed, Logits, Model, SavedSlot, Slot, States, shared_length


class LlamaSlot(Slot):
    def __init__(
        self,
        model: Model,
        number: int,
        context: int,
        sequences: Sequences,
        window: int,
        trace: Trace | None,
        states: RecurrentStates | None,
    ) -> None:
        super().__init__(model, number)
        self._context, self._sequences, self._window, self.trace = context, sequences, window, trace
        self._states = states
        self.is_unsettled = False  # whether the KV cache may hold more than `tokens`, after an error or Ctrl-C
        self._first = 0  # of its tokens whose cells the layers with a sliding window still have
        self._least = 0  # that it can be cut to, short of emptying it: the next token needs a whole window
        self._checkpoint: tuple[int, mmap.mmap] | None = None

    def feed(self, tokens: Sequence[int], outputs: int, branches: Sequence[Branch] = ()) -> Logits:
        if self.is_unsettled:  # settling a recurrent state may lose tokens
            held = self.tokens.copy()
            self.settle()
            tokens = [*held[len(self.tokens) :], *tokens]
        return super().feed(tokens, outputs, branches)

    def settle(self) -> None:
        self.truncate(len(self.tokens))

    def truncate(self, length: int) -> None:
        if length >= len(self.tokens) and not self.is_unsettled:
            return
        self.is_unsettled = True
        if length < self._least:
            length = self._first = self._least = 0
        super().truncate(length)
        if self._checkpoint and self._checkpoint[0] > len(self.tokens):
            self._checkpoint = None
        if not (self._cut(len(self.tokens)) or self._return_to_checkpoint()):  # only a recurrent state refuses
            super().truncate(0)
            self._checkpoint = None
            self._cut(0)
        self._sequences.drop_before(self.number, self._first)
        if self.trace:
            self.trace.cut(len(self.tokens))
        self.is_unsettled = False

    def keep_branch(self, feed: Feed, row: int) -> None:
        lost, branch = feed.way_to(row)
        start, self.is_unsettled = len(self.tokens) - lost, True
        super().truncate(start)
        if self._states:
            self._states.keep_branch(feed, row)
        self._sequences.keep_branch(self.number, row - feed.outputs, start, start + len(branch))
        if self.trace:
            self.trace.take_branch(self.tokens + branch, start)
        self.record(branch)
        self.is_unsettled = False

    def can_cut_to(self, length: int) -> bool:
        return length >= max(self._least, self._states.least(self.number, len(self.tokens)) if self._states else 0)

    def reach(self, length: int) -> int:
        return super().reach(length) or (
            self._checkpoint[0] if self._checkpoint and self._checkpoint[0] <= length else 0
        )

    def share(self, source: Slot, length: int) -> None:
        assert isinstance(source, LlamaSlot)
        self.truncate(0)
        self.is_unsettled = True
        self._sequences.share(source.number, self.number, length)
        if self.trace and source.trace:
            self.trace.rows[:length] = source.trace.rows[:length]
        self._first, self._least = source._first, source._least
        super().share(source, length)
        self.is_unsettled = False

    def free_window_cells(self, wanted: int) -> None:
        """Has all the model's slots drop their oldest cells, until the cache of a sliding window has that many free."""
        if not (cache := self._sequences.window_cache):
            return
        slots = [slot for slot in self.model.slots if isinstance(slot, LlamaSlot)]
        if (most := cache.size.most_to_keep([len(slot.tokens) - slot._first for slot in slots], wanted)) is None:
            return
        for slot in slots:
            if (first := len(slot.tokens) - most) > slot._first:
                slot.is_unsettled = True
                slot._first, slot._least = first, max(slot._least, first + self._window - 1)
                slot.settle()

    def checkpoint(self) -> None:
        if self._states:
            state = None if self.is_unsettled else self._states.copy(self.number, len(self.tokens))
            self._checkpoint = (len(self.tokens), state) if state else None

    def states_before_last(self, text: list[int]) -> States | None:
        return self.trace.before_last(text, shared_length(self.tokens, text), len(self.tokens)) if self.trace else None

    def saved_size(self) -> int:
        hidden = self.trace.rows[: len(self.tokens)].nbytes if self.trace else 0
        return int(llama_cpp.llama_state_seq_get_size(self._context, self.number)) + hidden

    def save(self) -> SavedSlot | None:
        self.settle()
        size = llama_cpp.llama_state_seq_get_size(self._context, self.number)
        try:
            state = new_buffer(size)
            hidden = self.trace.rows[: len(self.tokens)].copy() if self.trace else None
        except (OSError, MemoryError):
            return None
        # Of a sliding window's layers, llama.cpp saves only what the next token will see.
        has_lost_cells = bool(self._least) or 0 < self._window <= len(self.tokens)
        can_be_cut = not self._states and not has_lost_cells
        written = llama_cpp.llama_state_seq_get_data(self._context, as_bytes(state), size, self.number)
        return SavedSlot(self.tokens.copy(), state, hidden, can_be_cut, self.scope.salt) if written == size else None

    def restore(self, saved: SavedSlot) -> None:
        self.truncate(0)
        self._sequences.cut_open_branches()
        self.free_window_cells(self._window)
        self.is_unsettled = True
        if len(self.model.slots) == 1:
            self._sequences.clear()  # the stock kernels add cells in the order in which they lie
        if llama_cpp.llama_state_seq_set_data(self._context, as_bytes(saved.state), len(saved.state), self.number):
            self._sequences.share(self.number, self.number, len(saved.tokens))
            if self.trace:
                self.trace.rows[: len(saved.tokens)] = saved.hidden
            if not saved.can_be_cut:
                self._first, self._least = max(0, len(saved.tokens) - self._window), len(saved.tokens)
            self.record(saved.tokens)
            self.is_unsettled = False
            self.model.expect(self.tokens)

    def _cut(self, length: int) -> bool:
        is_cut = not self._states or self._states.cut(self.number, length)
        return is_cut and self._sequences.cut(self.number, length)

    def _return_to_checkpoint(self) -> bool:
        if not (self._states and self._checkpoint):
            return False
        length, state = self._checkpoint
        super().truncate(length)
        return self._states.load(self.number, length, state) and self._sequences.cut(self.number, length)
