"""One layer that drafts from the target's hidden states, in a llama.cpp context: EAGLE-3, or the target's own MTP.

Both read pairs. Pair i is the target's state at token i with token i + 1, and gives logits for token i + 2, and a state
that stands in for the target's in pair i + 1. llama.cpp's common/speculative.cpp defines the two formats.
"""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import llama_cpp
import numpy as np

from edgespec.errors import EdgespecError
from edgespec.llama import runtime
from edgespec.llama.attached import Attached
from edgespec.llama.context import LlamaModel
from edgespec.llama.header import Header
from edgespec.llama.model_file import load_model
from edgespec.llama.placement import Placement, context_params, make_context, model_params
from edgespec.llama.trace import view
from edgespec.model import MAX_OUTPUTS, Logits, States

DECODE, ENCODE = llama_cpp.LLAMA_PROCESS_TYPE_DECODE, llama_cpp.LLAMA_PROCESS_TYPE_ENCODE
FEW = 4  # pairs, that are read in the same pass as the last


def as_row(state: States) -> object:
    return llama_cpp.llama_embd(state.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(state))


class LayerHead:
    first_position = 0  # of pair 0

    def __init__(self, file: Header, target: LlamaModel, placement: Placement) -> None:
        slots = len(target.slots)  # with one layer, a whole context for each costs little
        extra_cells = (slots - 1) * placement.context_size
        self.path, self.placement = (
            file.path,
            replace(placement, chunk=MAX_OUTPUTS, slots=slots, extra_cells=extra_cells),
        )
        self._vocab_size = file.vocab_size
        self._attached = Attached(placement, file.vocab_size)
        with ExitStack() as resources:
            params = context_params(self.placement, recurrent=False)
            params.ctx_other, params.n_seq_max = target.context, slots
            with self._attached.loading():
                model = self._open(target, params, resources)
                self._attached.share_weights_of(target.attached)  # it may use the target's embeddings and output matrix
                self._context, _ = make_context(file, model, params)
            resources.callback(llama_cpp.llama_free, self._context)
            target.pool.serve_context(self._context)
            self._batch = llama_cpp.llama_batch_ext_init(self._context)
            resources.callback(llama_cpp.llama_batch_ext_free, self._batch)
            self._resources = resources.pop_all()
        self.kernels = self._attached.name
        self._width = llama_cpp.llama_model_n_embd_out(model)
        llama_cpp.llama_set_embeddings_nextn(self._context, True, True)

    def read(self, slot: int, text: list[int], start: int, states: States) -> tuple[Logits, States]:
        if start == 0:
            self._begin(slot, text)
        self._attached.shortlist.add(text[start + 1 :])
        # EAGLE's graph cannot pick some rows as outputs, so a pass has all or none, and the last pass is short.
        last = len(states) - 1 if len(states) > FEW else 0
        for first in range(0, last, MAX_OUTPUTS):
            part = self._prepare(states[first : min(first + MAX_OUTPUTS, last)])
            self._decode(slot, self.first_position + start + first, text[start + first + 1 :], part, wanted=False)
        part = self._prepare(states[last:])
        self._decode(slot, self.first_position + start + last, text[start + last + 1 :], part, wanted=True)
        return self._outputs(len(part))

    def step(self, slot: int, pair: int, token: int, state: States) -> tuple[Logits, States]:
        self._decode(slot, self.first_position + pair, [token], state[np.newaxis], wanted=True)
        return self._outputs(1)

    def close(self) -> None:
        with runtime.native_call():
            self._resources.close()

    def _open(self, target: LlamaModel, params: ctypes.Structure, resources: ExitStack) -> int:
        """Returns the llama_model, and may change the parameters of its context."""
        raise NotImplementedError

    def _set_state(self, index: int, state: States) -> bool:
        raise NotImplementedError

    def _prepare(self, states: States) -> States:
        """From the target's states to the layer's."""
        return states

    def _begin(self, slot: int, text: list[int]) -> None:
        self._attached.shortlist.clear()

    def _decode(self, slot: int, position: int, tokens: Sequence[int], states: States, wanted: bool) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), slot, position, -1)
        llama_cpp.llama_batch_ext_clear(self._batch)
        for index, (token, state) in enumerate(zip(tokens, states, strict=False)):
            llama_cpp.llama_batch_ext_add_token(self._batch, slot, token if token < self._vocab_size else 0)
            if not self._set_state(index, state):
                raise EdgespecError(
                    f"The head in {self.path} takes states of another width. Use --spec to leave it out."
                )
            self._place(index, position + index, wanted)
        self._process(DECODE)

    def _place(self, index: int, position: int, wanted: bool) -> None:
        llama_cpp.llama_batch_ext_set_pos(self._batch, index, (llama_cpp.llama_pos * 4)(*[position] * 4))
        llama_cpp.llama_batch_ext_set_output_logits(self._batch, index, wanted)

    def _process(self, kind: int) -> None:
        with runtime.native_call(chatty=False) as call:
            status = llama_cpp.llama_process(self._context, kind, self._batch)
        if status != 0:
            raise EdgespecError(
                f"llama.cpp could not run the head in {self.path}: {call.reason}. Use --spec to leave it out."
            )

    def _outputs(self, rows: int) -> tuple[Logits, States]:
        logits = view(llama_cpp.llama_get_logits(self._context), rows, self._vocab_size)
        states = view(llama_cpp.llama_get_embeddings_nextn(self._context), rows, self._width)
        return logits[-1].copy(), states[-1].copy()


class EagleHead(LayerHead):
    def _open(self, target: LlamaModel, params: ctypes.Structure, resources: ExitStack) -> int:
        model = load_model(self.path, model_params(self.placement))
        resources.callback(llama_cpp.llama_model_free, model)
        return model

    def _set_state(self, index: int, state: States) -> bool:
        return bool(llama_cpp.llama_batch_ext_set_embd_token(self._batch, index, as_row(state)))

    def _prepare(self, states: States) -> States:
        """The encoder fuses the three layers' states into one."""
        llama_cpp.llama_batch_ext_clear(self._batch)
        unused = llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(self._context), 0) + 1
        for index, state in enumerate(states):
            llama_cpp.llama_batch_ext_add_embd(self._batch, 0, as_row(state))
            self._place(index, unused + index, wanted=True)
        self._process(ENCODE)
        return view(llama_cpp.llama_get_embeddings_nextn(self._context), len(states), self._width).copy()


class MtpHead(LayerHead):
    """Where a file has several layers for this, the first one drafts every position."""

    first_position = 1

    def _open(self, target: LlamaModel, params: ctypes.Structure, resources: ExitStack) -> int:
        params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        return target.model

    def _set_state(self, index: int, state: States) -> bool:
        return bool(llama_cpp.llama_batch_ext_set_embd_state(self._batch, index, as_row(state)))

    def _begin(self, slot: int, text: list[int]) -> None:
        super()._begin(slot, text)
        self._decode(slot, 0, text[:1], np.zeros((1, self._width), np.float32), wanted=False)
