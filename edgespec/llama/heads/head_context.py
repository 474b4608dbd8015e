"""The llama.cpp context of a head: a network that drafts from its target's hidden states, and may use its weights."""

import ctypes
from contextlib import ExitStack
from dataclasses import replace

import llama_cpp

from edgespec.errors import EdgespecError
from edgespec.llama import runtime
from edgespec.llama.attached import Attached
from edgespec.llama.context import LlamaModel
from edgespec.llama.files.header import Header
from edgespec.llama.files.model_file import load_model
from edgespec.llama.heads.trace import view
from edgespec.llama.placement import Placement, context_params, head_cells, make_context, model_params
from edgespec.model import MAX_OUTPUTS, CacheTraits, Logits, States

DECODE, ENCODE = llama_cpp.LLAMA_PROCESS_TYPE_DECODE, llama_cpp.LLAMA_PROCESS_TYPE_ENCODE
NO_FREE_CELL = 1  # llama_process's status


class CacheFullError(EdgespecError):
    """A pass found no free cell, and changed nothing."""


def as_row(state: States) -> object:
    return llama_cpp.llama_embd(state.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(state))


class HeadContext:
    """It must be closed before the target."""

    context_type = llama_cpp.LLAMA_CONTEXT_TYPE_DEFAULT

    def __init__(
        self, file: Header, target: LlamaModel, placement: Placement, twin: "HeadContext | None" = None, lanes: int = 1
    ) -> None:
        """It uses the weights of its `twin`, which must outlive it. Each slot of the target gets `lanes` sequences."""
        placement = replace(placement, chunk=MAX_OUTPUTS, slots=len(target.slots))
        self.path = file.path
        self.placement = replace(placement, context_size=head_cells(file, placement), extra_cells=0)
        self._vocab_size = file.vocab_size
        self._attached = Attached(placement, file.vocab_size)
        with ExitStack() as resources:
            params = context_params(self.placement, CacheTraits())
            params.ctx_type, params.ctx_other = self.context_type, target.context
            params.n_seq_max = lanes * placement.slots
            params.n_outputs_max = max(MAX_OUTPUTS, params.n_seq_max)  # as llama.cpp demands
            with self._attached.loading():
                if twin:
                    self._model: int = twin._model
                    self._attached.share_weights_of(twin._attached)
                else:
                    self._model = target.model if file.path == target.path else self._load(file, resources)
                self._attached.share_weights_of(target.attached)  # it may use the target's embeddings and output matrix
                self._context, _ = make_context(file, self._model, params)
            resources.callback(llama_cpp.llama_free, self._context)
            target.pool.serve_context(self._context)
            self._batch = llama_cpp.llama_batch_ext_init(self._context)
            resources.callback(llama_cpp.llama_batch_ext_free, self._batch)
            self._resources = resources.pop_all()
        self.kernels = self._attached.name
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._attached.follow(self._memory)
        self._width = llama_cpp.llama_model_n_embd_out(self._model)

    def close(self) -> None:
        with runtime.native_call():
            self._resources.close()

    def _load(self, file: Header, resources: ExitStack) -> int:
        with_mtp = self.context_type == llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        model = load_model(self.path, model_params(file, replace(self.placement, with_mtp=with_mtp)))
        resources.callback(llama_cpp.llama_model_free, model)
        return model

    def _add_token(self, sequence: int, token: int, position: int, wanted: bool) -> int:
        """To the batch. Returns its index there. The target's padding and images have no embedding here."""
        index: int = llama_cpp.llama_batch_ext_add_token(
            self._batch, sequence, token if 0 <= token < self._vocab_size else 0
        )
        self._place(index, position, wanted)
        return index

    def _add_state(self, slot: int, state: States, position: int, wanted: bool) -> None:
        """To the batch, without a token."""
        index = llama_cpp.llama_batch_ext_add_embd(self._batch, slot, as_row(state))
        self._check_width(index >= 0)
        self._place(index, position, wanted)

    def _pair_with(self, index: int, state: States) -> None:
        """Gives a token of the batch its state."""
        self._check_width(llama_cpp.llama_batch_ext_set_embd_state(self._batch, index, as_row(state)))

    def _check_width(self, is_taken: bool) -> None:
        if not is_taken:
            raise EdgespecError(
                f"The head in {self.path} takes states of another width. Use `Speculation.methods` to leave it out."
            )

    def _place(self, index: int, position: int, wanted: bool) -> None:
        llama_cpp.llama_batch_ext_set_pos(self._batch, index, (llama_cpp.llama_pos * 4)(*[position] * 4))
        llama_cpp.llama_batch_ext_set_output_logits(self._batch, index, wanted)

    def _process(self, kind: int = DECODE) -> None:
        with runtime.native_call(chatty=False) as call:
            status = llama_cpp.llama_process(self._context, kind, self._batch)
        if self._attached.refused:
            raise EdgespecError(
                f"The head in {self.path} uses its weights in a way that edgespec's kernels lack. "
                "Use `Loading.kernels` stock, or `Speculation.methods` to leave it out."
            )
        if status != 0:
            raise (CacheFullError if status == NO_FREE_CELL else EdgespecError)(
                f"llama.cpp could not run the head in {self.path}: {call.reason}. "
                "Use `Speculation.methods` to leave it out."
            )

    def _logits(self, rows: int) -> Logits:
        """Valid until the next pass."""
        return view(llama_cpp.llama_get_logits(self._context), rows, self._vocab_size)

    def _states(self, rows: int) -> States:
        """Likewise."""
        return view(llama_cpp.llama_get_embeddings_nextn(self._context), rows, self._width)
