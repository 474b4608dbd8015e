"""A model's weights and its llama.cpp context, behind the Model protocol."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import llama_cpp
import numpy as np

from edgespec.errors import EdgespecError
from edgespec.llama import runtime
from edgespec.llama.attached import Attached
from edgespec.llama.header import Header
from edgespec.llama.model_file import is_recurrent, load_model
from edgespec.llama.placement import MAX_OUTPUTS, Placement, context_params, make_context, model_params
from edgespec.llama.sequences import MAX_SEQUENCES, Sequences, Slot, lay_out
from edgespec.llama.trace import Trace, view
from edgespec.model import Branch, Logits, States, shared_length

RECURRENT_PART = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
WATCHED_WIDTH = 17  # a pass of this many tokens or more can be stopped halfway, as kernels/src/ggml/program.cpp knows
ABORTED = 2  # llama_decode's status


class PassCancelledError(Exception):
    """The watcher stopped a pass. The model can be used again."""


@dataclass(frozen=True)
class Watch:
    """Follows the reading of a long text."""

    progress: Callable[[int, int], None] = lambda _done, _total: None
    cancelled: Callable[[], bool] = lambda: False


@dataclass(eq=False)
class SavedCache:
    tokens: list[int]
    state: mmap.mmap  # which goes straight back to the system when it is freed
    hidden: States | None  # for a head
    can_be_cut: bool

    @property
    def size(self) -> int:
        return len(self.state) + (0 if self.hidden is None else self.hidden.nbytes)

    @property
    def bytes(self) -> "ctypes.Array[ctypes.c_uint8]":
        return (ctypes.c_uint8 * len(self.state)).from_buffer(self.state)


class LlamaModel:
    def __init__(self, file: Header, placement: Placement, progress: Callable[[float], None] = lambda _: None) -> None:
        self.path, self.size = file.path, file.size
        self.watch = Watch()
        self.placement = placement
        self.vocab_size = file.vocab_size
        self.context_size = placement.context_size
        self.tokens: list[int] = []
        self._unsettled = False  # whether the cache may hold more than `tokens`, after an error or Ctrl-C
        self._least = 0  # that a restored cache can be cut to, short of emptying it
        self._checkpoint: tuple[int, ctypes.Array[ctypes.c_uint8]] | None = None

        self.attached = Attached(placement, self.vocab_size)
        with ExitStack() as resources:
            with self.attached.loading():
                self.model = load_model(self.path, model_params(placement), progress)
                resources.callback(llama_cpp.llama_model_free, self.model)
                self.context, _ = make_context(file, self.model, context_params(placement, is_recurrent(self.model)))
                resources.callback(llama_cpp.llama_free, self.context)
            self._batch = llama_cpp.llama_batch_init(placement.chunk, 0, MAX_SEQUENCES)
            resources.callback(llama_cpp.llama_batch_free, self._batch)
            self._resources = resources.pop_all()
        self._sequences = Sequences(llama_cpp.llama_get_memory(self.context))
        self.attached.follow(llama_cpp.llama_get_memory(self.context))
        self.max_rollback: int | None = llama_cpp.llama_n_rs_seq(self.context) if is_recurrent(self.model) else None
        self.kernels = self.attached.name
        self._window: int = llama_cpp.llama_model_n_swa(self.model)
        self.trace = Trace(self.model, self.context, placement.taps, self.context_size) if placement.taps else None

    @property
    def batch_invariant(self) -> bool:
        """Whether the last pass ran wholly on kernels whose results do not depend on its width."""
        # The operations of recurrent layers are ggml's, and nothing is known of their order of summation.
        return self.attached.ran_everything and not self.placement.offloaded_layers and self.max_rollback is None

    def feed(self, tokens: Sequence[int], outputs: int, branches: Sequence[Branch] = ()) -> Logits:
        assert 0 <= outputs <= len(tokens) and outputs + len(branches) <= MAX_OUTPUTS
        if self._unsettled:
            held = self.tokens.copy()
            self._cut(len(held))
            tokens = [*held[len(self.tokens) :], *tokens]
        # The first chunk is the short one, so that all outputs come from the last.
        chunk = self.placement.chunk
        last = max(0, len(tokens) - (chunk - len(branches)))
        for end in reversed(range(last, 0, -chunk)):
            self.watch.progress(max(0, end - chunk), len(tokens))
            self._decode(tokens[max(0, end - chunk) : end], 0, ())
        if last:
            self.watch.progress(last, len(tokens))
        if tokens:
            self._decode(tokens[last:], outputs, branches)
        return self._logits(outputs + len(branches))

    def states_before_last(self, text: list[int]) -> States | None:
        return self.trace.before_last(text, shared_length(self.tokens, text), len(self.tokens)) if self.trace else None

    def run_side_by_side(self, slots: list[Slot], outputs: int) -> tuple[Logits, States]:
        """A pass over tokens of separate texts, for a model that `feed` is not used on. The last ones get logits."""
        self._run(slots, outputs)
        states = self.trace.of_last_pass(len(slots)) if self.trace else np.empty((len(slots), 0), np.float32)
        return self._logits(outputs), states

    def free_sequence(self, sequence: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), sequence, -1, -1)

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            self._cut(length)

    def checkpoint(self) -> None:
        size = llama_cpp.llama_state_seq_get_size_ext(self.context, 0, RECURRENT_PART)
        state = (ctypes.c_uint8 * size)()
        saved = llama_cpp.llama_state_seq_get_data_ext(self.context, state, size, 0, RECURRENT_PART) == size
        self._checkpoint = (len(self.tokens), state) if saved and not self._unsettled else None

    def expect(self, tokens: Sequence[int]) -> None:
        self.attached.shortlist.add(tokens)

    def can_cut_to(self, length: int) -> bool:
        return length >= self._least and (self.max_rollback is None or length == len(self.tokens))

    def cache_size(self) -> int:
        """The bytes that `save` would take."""
        hidden = self.trace.rows[: len(self.tokens)].nbytes if self.trace else 0
        return int(llama_cpp.llama_state_seq_get_size(self.context, 0)) + hidden

    def save(self) -> SavedCache | None:
        if self._unsettled:
            self._cut(len(self.tokens))
        size = llama_cpp.llama_state_seq_get_size(self.context, 0)
        hidden = self.trace.rows[: len(self.tokens)].copy() if self.trace else None
        # Of a sliding window's layers, llama.cpp saves only what the next token will see.
        can_be_cut = self.max_rollback is None and not 0 < self._window <= len(self.tokens)
        saved = SavedCache(self.tokens.copy(), mmap.mmap(-1, size), hidden, can_be_cut)
        return saved if llama_cpp.llama_state_seq_get_data(self.context, saved.bytes, size, 0) == size else None

    def restore(self, saved: SavedCache) -> None:
        self._cut(0)
        self._unsettled = True
        self._sequences.clear()  # so that the cells are filled from the first, in order
        if llama_cpp.llama_state_seq_set_data(self.context, saved.bytes, len(saved.state), 0):
            if self.trace:
                self.trace.rows[: len(saved.tokens)] = saved.hidden
            self._least = 0 if saved.can_be_cut else len(saved.tokens)
            self.tokens, self._unsettled = saved.tokens.copy(), False
            self.expect(self.tokens)

    def close(self) -> None:
        self.tokens.clear()  # a reply that was left unfinished then finds nothing to roll back
        with runtime.native_call():
            self._resources.close()

    def _cut(self, length: int) -> None:
        self._unsettled = True
        if length < self._least:
            length = self._least = 0
        del self.tokens[length:]
        if self._checkpoint and self._checkpoint[0] > length:
            self._checkpoint = None
        if not (self._sequences.cut(length) or self._return_to_checkpoint()):
            self.tokens.clear()
            self._checkpoint = None
            self._sequences.clear()
        if self.trace:
            self.trace.cut(len(self.tokens))
        if not self.tokens:
            self.attached.shortlist.clear()
        self._unsettled = False

    def _return_to_checkpoint(self) -> bool:
        if not self._checkpoint:
            return False
        length, state = self._checkpoint
        del self.tokens[length:]
        restored = llama_cpp.llama_state_seq_set_data_ext(self.context, state, len(state), 0, RECURRENT_PART)
        return bool(restored) and self._sequences.cut(length)  # a hybrid's keys and values are still to be cut

    def _decode(self, tokens: Sequence[int], outputs: int, branches: Sequence[Branch]) -> None:
        start = len(self.tokens)
        slots = lay_out(tokens, start, outputs, branches)
        self._unsettled = True
        for sequence in slots[0].sequences[1:]:
            self._sequences.share(sequence, start)
        self._run(slots, outputs + len(branches))
        if branches and not self._sequences.cut_branches(start):
            raise EdgespecError(f"llama.cpp could not take a tree back from {self.path}. Use --draft-length.")
        if self.trace:
            self.trace.record(start, tokens, outputs, branches)
        self.tokens += tokens
        self._unsettled = False

    def _run(self, slots: list[Slot], outputs: int) -> None:
        self._fill_batch(slots, outputs)
        watched = len(slots) >= WATCHED_WIDTH
        with runtime.native_call(chatty=watched) as call:
            status = self._watched_pass(call) if watched else llama_cpp.llama_decode(self.context, self._batch)
        if status == ABORTED:
            raise PassCancelledError
        if status != 0:
            raise EdgespecError(
                f"llama.cpp could not run {self.path}: {call.reason} (status {status}). "
                "If memory is short, lower --ctx-size."
            )

    def _logits(self, rows: int) -> Logits:
        if not rows:
            return np.empty((0, self.vocab_size), np.float32)
        return view(llama_cpp.llama_get_logits(self.context), rows, self.vocab_size)

    def _watched_pass(self, call: runtime.NativeCall) -> int:
        """A wide pass takes seconds on a small machine, so ggml asks between its nodes whether to stop."""
        should_stop = llama_cpp.ggml_abort_callback(lambda _: call.interrupted or self.watch.cancelled())
        llama_cpp.llama_set_abort_callback(self.context, should_stop, None)
        status: int = llama_cpp.llama_decode(self.context, self._batch)
        llama_cpp.llama_set_abort_callback(self.context, llama_cpp.ggml_abort_callback(), None)
        if status == ABORTED and self.max_rollback is not None:
            self._cut(0)  # only some of its layers have moved on
        return status

    def _fill_batch(self, slots: list[Slot], outputs: int) -> None:
        batch = self._batch
        batch.n_tokens = len(slots)
        tokens, positions, counts, sequences, wanted = (
            batch.token,
            batch.pos,
            batch.n_seq_id,
            batch.seq_id,
            batch.logits,
        )
        for index, slot in enumerate(slots):
            tokens[index], positions[index], counts[index] = slot.token, slot.position, len(slot.sequences)
            wanted[index] = index >= len(slots) - outputs
            for place, sequence in enumerate(slot.sequences):
                sequences[index][place] = sequence
