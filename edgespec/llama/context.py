"""A model's weights and its llama.cpp context, behind the Model protocol."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

import llama_cpp
import numpy as np

from edgespec.errors import EdgespecError
from edgespec.kernels.shortlist import Shortlist
from edgespec.llama import runtime
from edgespec.llama.model_file import ModelFile, is_recurrent, load_model
from edgespec.llama.placement import MAX_OUTPUTS, Placement, make_context, model_params
from edgespec.llama.sequences import MAX_SEQUENCES, Sequences, Slot, lay_out
from edgespec.model import Branch, Logits

RECURRENT_PART = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
WATCHED_WIDTH = 17  # tokens; a pass of this many or more can be stopped halfway. kernels/src/program.cpp has it too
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

    @property
    def bytes(self) -> "ctypes.Array[ctypes.c_uint8]":
        return (ctypes.c_uint8 * len(self.state)).from_buffer(self.state)


class LlamaModel:
    def __init__(
        self, file: ModelFile, placement: Placement, progress: Callable[[float], None] = lambda _: None
    ) -> None:
        self.path, self.size = file.path, file.size
        self.watch = Watch()
        self.placement = placement
        self.vocab_size = file.vocabulary.size
        self.context_size = placement.context_size
        self.tokens: list[int] = []
        self._unsettled = False  # whether the cache may hold more than `tokens`, after an error or Ctrl-C
        self._checkpoint: tuple[int, ctypes.Array[ctypes.c_uint8]] | None = None

        kernels = placement.kernels
        self._attachment = kernels.attachment(placement.threads) if kernels else None
        self._shortlist = Shortlist(self.vocab_size, placement.common_tokens or self.vocab_size)
        if self._attachment and placement.common_tokens:
            self._attachment.common_groups = self._shortlist.common_groups
            self._attachment.wanted_groups = self._shortlist.flags.ctypes.data
        with ExitStack() as resources:
            with kernels.loading(self._attachment) if kernels and self._attachment else nullcontext():
                self._model = load_model(self.path, model_params(placement), progress)
                resources.callback(llama_cpp.llama_model_free, self._model)
                self._context, _ = make_context(file, self._model, placement)
                resources.callback(llama_cpp.llama_free, self._context)
            self._batch = llama_cpp.llama_batch_init(placement.chunk, 0, MAX_SEQUENCES)
            resources.callback(llama_cpp.llama_batch_free, self._batch)
            self._resources = resources.pop_all()
        self._sequences = Sequences(llama_cpp.llama_get_memory(self._context))
        self.max_rollback: int | None = llama_cpp.llama_n_rs_seq(self._context) if is_recurrent(self._model) else None
        packed = self._attachment and self._attachment.packed_matrices
        self.kernels = kernels.chosen_set() if kernels and packed else "stock"

    @property
    def batch_invariant(self) -> bool:
        """Whether the last pass ran wholly on kernels whose results do not depend on its width."""
        all_ours = self._attachment and self._attachment.packed_matrices and not self._attachment.stock_operations
        # The operations of recurrent layers are ggml's, and nothing is known of their order of summation.
        return bool(all_ours) and not self.placement.offloaded_layers and self.max_rollback is None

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
        if not outputs:
            return np.empty((0, self.vocab_size), np.float32)
        address = ctypes.addressof(llama_cpp.llama_get_logits(self._context).contents)
        rows = (ctypes.c_float * self.vocab_size * (outputs + len(branches))).from_address(address)
        return np.frombuffer(memoryview(rows), np.float32).reshape(-1, self.vocab_size)

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            self._cut(length)

    def checkpoint(self) -> None:
        size = llama_cpp.llama_state_seq_get_size_ext(self._context, 0, RECURRENT_PART)
        state = (ctypes.c_uint8 * size)()
        saved = llama_cpp.llama_state_seq_get_data_ext(self._context, state, size, 0, RECURRENT_PART) == size
        self._checkpoint = (len(self.tokens), state) if saved and not self._unsettled else None

    def expect(self, tokens: Sequence[int]) -> None:
        self._shortlist.add(tokens)

    def cache_size(self) -> int:
        """The bytes that `save` would take."""
        return int(llama_cpp.llama_state_seq_get_size(self._context, 0))

    def save(self) -> SavedCache | None:
        if self._unsettled:
            self._cut(len(self.tokens))
        saved = SavedCache(self.tokens.copy(), mmap.mmap(-1, size := self.cache_size()))
        return saved if llama_cpp.llama_state_seq_get_data(self._context, saved.bytes, size, 0) == size else None

    def restore(self, saved: SavedCache) -> None:
        self._cut(0)
        self._unsettled = True
        self._sequences.clear()  # so that the cells are filled from the first, in order
        if llama_cpp.llama_state_seq_set_data(self._context, saved.bytes, len(saved.state), 0):
            self.tokens, self._unsettled = saved.tokens.copy(), False
            self.expect(self.tokens)

    def close(self) -> None:
        self.tokens.clear()  # a reply that was left unfinished then finds nothing to roll back
        with runtime.native_call():
            self._resources.close()

    def _cut(self, length: int) -> None:
        self._unsettled = True
        del self.tokens[length:]
        if self._checkpoint and self._checkpoint[0] > length:
            self._checkpoint = None
        if not (self._sequences.cut(length) or self._return_to_checkpoint()):
            self.tokens.clear()
            self._checkpoint = None
            self._sequences.clear()
        if not self.tokens:
            self._shortlist.clear()
        self._unsettled = False

    def _return_to_checkpoint(self) -> bool:
        if not self._checkpoint:
            return False
        length, state = self._checkpoint
        del self.tokens[length:]
        restored = llama_cpp.llama_state_seq_set_data_ext(self._context, state, len(state), 0, RECURRENT_PART)
        return bool(restored) and self._sequences.cut(length)  # a hybrid's keys and values are still to be cut

    def _decode(self, tokens: Sequence[int], outputs: int, branches: Sequence[Branch]) -> None:
        start = len(self.tokens)
        slots = lay_out(tokens, start, outputs, branches)
        self._fill_batch(slots, outputs + len(branches))
        self._unsettled = True
        for sequence in slots[0].sequences[1:]:
            self._sequences.share(sequence, start)
        watched = len(slots) >= WATCHED_WIDTH
        with runtime.native_call(chatty=watched) as call:
            status = self._watched_pass(call) if watched else llama_cpp.llama_decode(self._context, self._batch)
        if status == ABORTED:
            raise PassCancelledError
        if status != 0 or (branches and not self._sequences.cut_branches(start)):
            raise EdgespecError(
                f"llama.cpp could not run {self.path}: {call.reason} (status {status}). "
                "If memory is short, lower --ctx-size."
            )
        self.tokens += tokens
        self._unsettled = False

    def _watched_pass(self, call: runtime.NativeCall) -> int:
        """A wide pass takes seconds on a small machine, so ggml asks between its nodes whether to stop."""
        should_stop = llama_cpp.ggml_abort_callback(lambda _: call.interrupted or self.watch.cancelled())
        llama_cpp.llama_set_abort_callback(self._context, should_stop, None)
        status: int = llama_cpp.llama_decode(self._context, self._batch)
        llama_cpp.llama_set_abort_callback(self._context, llama_cpp.ggml_abort_callback(), None)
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
