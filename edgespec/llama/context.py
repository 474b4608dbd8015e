"""A model's weights and its llama.cpp context, behind the Model protocol."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

import llama_cpp
import numpy as np

from edgespec.errors import EdgespecError
from edgespec.kernels.loader import Kernels
from edgespec.llama import runtime
from edgespec.llama.model_file import ModelFile, load_model
from edgespec.model import Logits

MAX_OUTPUTS = 48  # rows of logits in one pass; memory for them is reserved once
CACHE_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0}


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


class LlamaModel:
    def __init__(self, file: ModelFile, placement: Placement) -> None:
        self.path = file.path
        self.vocab_size = file.vocabulary.size
        self.context_size = placement.context_size
        self.tokens: list[int] = []
        self._chunk = min(placement.chunk, placement.context_size)  # llama.cpp takes no more

        kernels = placement.kernels
        self._attachment = kernels.attachment(placement.threads) if kernels else None
        with ExitStack() as resources:
            with kernels.loading(self._attachment) if kernels and self._attachment else nullcontext():
                self._model = self._load_weights(placement)
                resources.callback(llama_cpp.llama_model_free, self._model)
                self._context = self._make_context(placement)
                resources.callback(llama_cpp.llama_free, self._context)
            self._batch = llama_cpp.llama_batch_init(self._chunk, 0, 1)
            resources.callback(llama_cpp.llama_batch_free, self._batch)
            self._resources = resources.pop_all()
        self._memory = llama_cpp.llama_get_memory(self._context)
        packed = self._attachment and self._attachment.packed_matrices
        self.kernels = kernels.chosen_set() if kernels and packed else "stock"
        self.can_roll_back = not (
            llama_cpp.llama_model_is_recurrent(self._model) or llama_cpp.llama_model_is_hybrid(self._model)
        )

    @property
    def batch_invariant(self) -> bool:
        """Whether the last pass ran wholly on kernels whose results do not depend on its width."""
        attachment = self._attachment
        return bool(
            attachment and attachment.packed_matrices and not attachment.stock_operations and not self._offloads
        )

    def feed(self, tokens: Sequence[int], outputs: int) -> Logits:
        assert 0 <= outputs <= min(len(tokens), MAX_OUTPUTS)
        # Ctrl-C may have come between a pass and the note of it in `tokens`.
        if llama_cpp.llama_memory_seq_pos_max(self._memory, 0) >= len(self.tokens):
            held = self.tokens.copy()
            self._cut(len(held))
            tokens = [*held[len(self.tokens) :], *tokens]
        # The first chunk is the short one, so that all outputs come from the last.
        for end in reversed(range(len(tokens), 0, -self._chunk)):
            self._decode(tokens[max(0, end - self._chunk) : end], outputs if end == len(tokens) else 0)
        if not outputs:
            return np.empty((0, self.vocab_size), np.float32)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (outputs, self.vocab_size))

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            self._cut(length)

    def close(self) -> None:
        with runtime.native_call():
            self._resources.close()

    def _cut(self, length: int) -> None:
        del self.tokens[length:]
        if not llama_cpp.llama_memory_seq_rm(self._memory, 0, length, -1):
            self.tokens.clear()
            llama_cpp.llama_memory_clear(self._memory, False)

    def _decode(self, tokens: Sequence[int], outputs: int) -> None:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index] = token
            batch.pos[index] = len(self.tokens) + index
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = 0
            batch.logits[index] = index >= len(tokens) - outputs
        with runtime.native_call() as call:
            status = llama_cpp.llama_decode(self._context, batch)
        if status != 0:
            raise EdgespecError(
                f"llama.cpp could not run {self.path}: {call.reason} (status {status}). "
                "If memory is short, lower --ctx-size."
            )
        self.tokens += tokens

    def _load_weights(self, placement: Placement) -> int:
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = placement.gpu_layers
        self._offloads = placement.gpu_layers != 0
        if placement.kernels:
            params.load_mode = (
                llama_cpp.LLAMA_LOAD_MODE_NONE
            )  # a mapped file would stay resident beside its packed copy
            params.no_host = True  # a GPU's pinned memory would otherwise be offered the weights before us
        # llama.cpp's own repacking stays on for the stock kernels, unless the copy that it makes cannot fit.
        params.use_extra_bufts = placement.fits_memory
        return load_model(self.path, params)

    def _make_context(self, placement: Placement) -> int:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = placement.context_size
        params.n_batch = params.n_ubatch = self._chunk
        params.n_outputs_max = params.n_outputs_max_per_seq = min(MAX_OUTPUTS, self._chunk)
        params.n_threads = params.n_threads_batch = placement.threads
        params.type_k = params.type_v = CACHE_TYPES[placement.cache_type]
        # Without these two, one-token passes round differently from wider ones, and trees are refused.
        params.kv_unified = True
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.swa_full = True  # a sliding window that keeps all its cells can be cut like any other cache
        params.no_perf = True
        with runtime.native_call() as call:
            context: int | None = llama_cpp.llama_init_from_model(self._model, params)
        if not context:
            raise EdgespecError(
                f"Cannot make a context of {placement.context_size:,} tokens for {self.path}: {call.reason}. "
                "Lower --ctx-size, or try another --cache-type."
            )
        return context
