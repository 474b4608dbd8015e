"""One layer that drafts from the target's hidden states: EAGLE-3, or MTP from the target's file or from its own.

Both read pairs. Pair i is the target's state at token i with token i + 1, and gives logits for token i + 2, and a state
that stands in for the target's in pair i + 1. llama.cpp's common/speculative.cpp defines the two formats.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing

import llama_cpp
import numpy as np

from edgespec.llama.context import LlamaModel
from edgespec.llama.files.header import Header
from edgespec.llama.heads.head_context import ENCODE, HeadContext, as_row
from edgespec.llama.placement import Placement
from edgespec.model import MAX_OUTPUTS, Logits, States

FEW = 4  # pairs, that are read in the same pass as the last


class LayerHead(HeadContext):
    first_position = 0  # of pair 0

    def __init__(self, file: Header, target: LlamaModel, placement: Placement, twin: HeadContext | None = None) -> None:
        super().__init__(file, target, placement, twin)
        llama_cpp.llama_set_embeddings_nextn(self._context, True, True)

    def read(self, slot: int, text: list[int], start: int, states: States) -> tuple[Logits, States]:
        # EAGLE's graph cannot pick some rows as outputs, so a pass has all or none, and the last pass is short.
        last = len(states) - 1 if len(states) > FEW else 0
        self.read_quietly(slot, text, start, states[:last])
        return self.steps(slot, start + last, text[start + last + 1 :], self._prepare(states[last:]))

    def read_quietly(self, slot: int, text: list[int], start: int, states: States) -> None:
        """Without logits."""
        if start == 0:
            self._begin(slot, text)
        self._attached.shortlist.add([token for token in text[start + 1 :] if token < self._vocab_size])
        for first in range(0, len(states), MAX_OUTPUTS):
            part = self._prepare(states[first : first + MAX_OUTPUTS])
            self._decode(slot, self.first_position + start + first, text[start + first + 1 :], part, wanted=False)

    def step(self, slot: int, pair: int, token: int, state: States) -> tuple[Logits, States]:
        return self.steps(slot, pair, [token], state[np.newaxis])

    def steps(self, slot: int, pair: int, tokens: Sequence[int], states: States) -> tuple[Logits, States]:
        """A few pairs in one pass, from that one on. Returns what follows the last."""
        self._decode(slot, self.first_position + pair, tokens, states, wanted=True)
        return self._logits(len(states))[-1].copy(), self._states(len(states))[-1].copy()

    def _prepare(self, states: States) -> States:
        """From the target's states to the layer's."""
        return states

    def _begin(self, slot: int, text: list[int]) -> None:
        self._attached.shortlist.clear()

    def _decode(self, slot: int, position: int, tokens: Sequence[int], states: States, wanted: bool) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, slot, position, -1)
        llama_cpp.llama_batch_ext_clear(self._batch)
        for offset, (token, state) in enumerate(zip(tokens, states, strict=False)):
            self._pair_with(self._add_token(slot, token, position + offset, wanted), state)
        self._process()


class EagleHead(LayerHead):
    def _pair_with(self, index: int, state: States) -> None:
        self._check_width(llama_cpp.llama_batch_ext_set_embd_token(self._batch, index, as_row(state)))

    def _prepare(self, states: States) -> States:
        """The encoder fuses the three layers' states into one."""
        llama_cpp.llama_batch_ext_clear(self._batch)
        unused = llama_cpp.llama_memory_seq_pos_max(self._memory, 0) + 1
        for offset, state in enumerate(states):
            self._add_state(0, state, unused + offset, wanted=True)
        self._process(ENCODE)
        return self._states(len(states)).copy()


class MtpLayer(LayerHead):
    context_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
    first_position = 1

    def use_layer(self, index: int) -> None:
        llama_cpp.llama_set_nextn_layer_offset(self._context, index)

    def _begin(self, slot: int, text: list[int]) -> None:
        super()._begin(slot, text)
        self._decode(slot, 0, text[:1], np.zeros((1, self._width), np.float32), wanted=False)


class MtpHead:
    """Where a file has several layers for this, layer d makes guess d of a path, and the last one makes the rest.

    Each layer has a context of its own. In a shared one, a pair might lie in different cells for different layers.
    """

    def __init__(self, file: Header, target: LlamaModel, placement: Placement) -> None:
        self._layers: list[MtpLayer] = []
        with ExitStack() as resources:
            for index in range(file.count("nextn_predict_layers")):
                layer = MtpLayer(file, target, placement, twin=self._layers[0] if index else None)
                self._layers.append(resources.enter_context(closing(layer)))
                layer.use_layer(index)
            self._resources = resources.pop_all()
        self.path, self.placement, self.kernels = file.path, self._layers[0].placement, self._layers[0].kernels
        # For each slot: the number of the first guessed pair, and the tokens and states of those so far.
        self._guessed: dict[int, tuple[int, list[int], list[States]]] = {}

    def read(self, slot: int, text: list[int], start: int, states: States) -> tuple[Logits, States]:
        self._guessed[slot] = start + len(states), [], []
        for layer in self._layers[1:]:
            layer.read_quietly(slot, text, start, states)
        return self._layers[0].read(slot, text, start, states)

    def step(self, slot: int, pair: int, token: int, state: States) -> tuple[Logits, States]:
        first, tokens, states = self._guessed[slot]
        tokens[pair - first :], states[pair - first :] = [token], [state]
        if len(tokens) >= len(self._layers):  # the last layer has just read the path's earlier pairs
            return self._layers[-1].step(slot, pair, token, state)
        return self._layers[len(tokens)].steps(slot, first, tokens, np.stack(states))

    def close(self) -> None:
        self._resources.close()
