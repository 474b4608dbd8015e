"""A model's weights and its llama.cpp context, behind the Model protocol."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

import llama_cpp
import numpy as np

from edgespec.errors import EdgespecError
from edgespec.kernels.loader import Kernels
from edgespec.kernels.shortlist import Shortlist
from edgespec.llama import runtime
from edgespec.llama.model_file import ModelFile, load_model
from edgespec.llama.sequences import MAX_SEQUENCES, Sequences, Slot, lay_out
from edgespec.model import Branch, Logits

MAX_OUTPUTS = 48  # rows of logits in one pass; memory for them is reserved once
CACHE_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0}
RECURRENT_PART = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


@dataclass(frozen=True)
class Placement:
    """Where and how one model runs."""

    context_size: int
    threads: int
    kernels: Kernels | None  # None for the stock ones
    cache_type: str = "f16"
    gpu_layers: int = 0
    fits_memory: bool = True
    chunk: int = 128  # tokens in one pass over a prompt: enough for full speed, few enough to stay interruptible
    rollback_states: int = 0  # that a recurrent model keeps, if llama.cpp can; each is as large as its state
    # On our kernels, score only this many first token ids, and those passed to `expect`. For drafts alone.
    common_tokens: int | None = None
    watcher: "ctypes._FuncPointer | None" = None  # is shown the nodes of each pass; see skipping.py


class LlamaModel:
    def __init__(self, file: ModelFile, placement: Placement) -> None:
        self.path = file.path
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
                self._model = self._load_weights()
                resources.callback(llama_cpp.llama_model_free, self._model)
                recurrent = llama_cpp.llama_model_is_recurrent(self._model) or llama_cpp.llama_model_is_hybrid(
                    self._model
                )
                self._context = self._make_context(recurrent)
                resources.callback(llama_cpp.llama_free, self._context)
            self._batch = llama_cpp.llama_batch_init(placement.chunk, 0, MAX_SEQUENCES)
            resources.callback(llama_cpp.llama_batch_free, self._batch)
            self._resources = resources.pop_all()
        self._sequences = Sequences(llama_cpp.llama_get_memory(self._context))
        self.max_rollback: int | None = llama_cpp.llama_n_rs_seq(self._context) if recurrent else None
        packed = self._attachment and self._attachment.packed_matrices
        self.kernels = kernels.chosen_set() if kernels and packed else "stock"

    @property
    def batch_invariant(self) -> bool:
        """Whether the last pass ran wholly on kernels whose results do not depend on its width."""
        all_ours = self._attachment and self._attachment.packed_matrices and not self._attachment.stock_operations
        # The operations of recurrent layers are ggml's, and nothing is known of their order of summation.
        return bool(all_ours) and not self.placement.gpu_layers and self.max_rollback is None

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
            self._decode(tokens[max(0, end - chunk) : end], 0, ())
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

    def close(self) -> None:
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
        with runtime.native_call(chatty=False) as call:
            status = llama_cpp.llama_decode(self._context, self._batch)
        if status != 0 or (branches and not self._sequences.cut_branches(start)):
            raise EdgespecError(
                f"llama.cpp could not run {self.path}: {call.reason} (status {status}). "
                "If memory is short, lower --ctx-size."
            )
        self.tokens += tokens
        self._unsettled = False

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

    def _load_weights(self) -> int:
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = self.placement.gpu_layers
        if self.placement.kernels:
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # a mapped file would stay resident beside its copy
            params.no_host = True  # a GPU's pinned memory would otherwise be offered the weights before us
        # llama.cpp's own repacking stays on for the stock kernels, unless the copy that it makes cannot fit.
        params.use_extra_bufts = self.placement.fits_memory
        return load_model(self.path, params)

    def _make_context(self, recurrent: bool) -> int:
        placement = self.placement
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(placement.context_size, placement.chunk)
        params.n_batch = params.n_ubatch = placement.chunk
        params.n_outputs_max = params.n_outputs_max_per_seq = MAX_OUTPUTS
        params.n_seq_max = 1 if recurrent else MAX_SEQUENCES  # each sequence would need a state of its own
        params.n_rs_seq = placement.rollback_states if recurrent else 0
        params.n_threads = params.n_threads_batch = placement.threads
        params.type_k = params.type_v = CACHE_TYPES[placement.cache_type]
        # Without these two, one-token passes round differently from wider ones, and trees are refused.
        params.kv_unified = True
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.swa_full = True  # a sliding window that keeps all its cells can be cut like any other cache
        params.no_perf = True
        if placement.watcher:
            params.cb_eval = ctypes.cast(placement.watcher, llama_cpp.ggml_backend_sched_eval_callback)
        with runtime.native_call() as call:
            context: int | None = llama_cpp.llama_init_from_model(self._model, params)
        if not context:
            raise EdgespecError(
                f"Cannot make a context of {placement.context_size:,} tokens for {self.path}: {call.reason}. "
                "Lower --ctx-size, or try another --cache-type."
            )
        return context
