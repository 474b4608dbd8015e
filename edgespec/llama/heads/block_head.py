"""DFlash and its relatives: a few layers that guess a whole block of positions in one pass.

    KV cache:  the target's states at tokens 0 to n - 2, turned into keys and values without a pass through the layers
    a block:   token n - 1, mask, mask, ...         which attend to that cache and to each other

The row of each mask predicts its own position. In most DSpark heads each row predicts the next position instead, so the
first one counts too. A block leaves nothing in the cache. llama.cpp's common/speculative.cpp defines the formats.
"""

from collections.abc import Sequence
from typing import NamedTuple

import llama_cpp

from edgespec.llama.context import LlamaModel
from edgespec.llama.files.header import Header
from edgespec.llama.heads.blocks import Block, IndependentBlock, LatticeBlock, MarkovBias, MarkovBlock
from edgespec.llama.heads.head_context import HeadContext
from edgespec.llama.heads.head_formats import BlockKind, block_format
from edgespec.llama.placement import Placement
from edgespec.model import MAX_OUTPUTS, States

# A block of over CHEAP_WIDTH tokens costs a CPU much more, and its late guesses are rarely reached. So a head that was
# trained on one first runs a short block, and runs the whole one only if it is asked for more.
CHEAP_WIDTH, SHORT_WIDTH = 10, 8


class Reading(NamedTuple):
    """What the head lacks of one slot's text."""

    slot: int
    text: list[int]
    states: Sequence[States]  # the target's, from the text's first token to the last that is to be read
    start: int  # the first of them that the head does not hold


class BlockHead(HeadContext):
    def __init__(self, file: Header, target: LlamaModel, placement: Placement) -> None:
        super().__init__(file, target, placement)
        self._format = form = block_format(file)
        whole = min(form.size, MAX_OUTPUTS)
        # LiliCorr's scorer takes only whole blocks.
        widths = (whole,) if whole <= CHEAP_WIDTH or form.kind is BlockKind.LILICORR else (SHORT_WIDTH, whole)
        self.lengths = tuple(width - form.first_guess for width in widths)  # the guesses of each block that it runs
        self._mask: int = llama_cpp.llama_vocab_mask(llama_cpp.llama_model_get_vocab(self._model))
        self._window: int = llama_cpp.llama_model_n_swa(self._model)
        is_markov = form.kind is BlockKind.DSPARK and "joint_proj.weight" not in file.tensors
        self._bias = MarkovBias(file) if is_markov else None
        self._anchors: dict[int, States] = {}  # for LiliCorr: each slot's last state, as the head has fused it
        self._slots_in_use: set[int] = set()
        llama_cpp.llama_set_causal_attn(self._context, file.setting("attention.causal") == "true")
        if form.candidates:  # the lattice comes out in place of the states
            llama_cpp.llama_set_embeddings_nextn(self._context, True, False)

    def read(self, readings: Sequence[Reading]) -> None:
        """Each slot's cache then ends with the last of its states."""
        rows = []
        for slot, text, states, start in readings:
            start = self._cut(slot, start, len(text))
            self._attached.shortlist.add([token for token in text[start : len(states) + 1] if token < self._vocab_size])
            rows += [(slot, position, states[position]) for position in range(start, len(states))]
        for first in range(0, len(rows), MAX_OUTPUTS):
            part = rows[first : first + MAX_OUTPUTS]
            llama_cpp.llama_batch_ext_clear(self._batch)
            for slot, position, state in part:
                self._add_state(slot, state, position, wanted=False)
            self._process()
            if self._format.kind is BlockKind.LILICORR:
                fused = self._states(len(part)).copy()
                self._anchors |= {slot: state for (slot, _, _), state in zip(part, fused, strict=True)}

    def predict(self, texts: dict[int, list[int]], length: int) -> dict[int, Block]:
        """A block of one of its `lengths` for each slot, whose cache must hold all but the last token of its text."""
        width, slots = length + self._format.first_guess, list(texts)
        blocks: dict[int, Block] = {}
        for first in range(0, len(slots), together := MAX_OUTPUTS // width):
            blocks |= self._run({slot: texts[slot] for slot in slots[first : first + together]}, width)
        return blocks

    def forget(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)
        self._slots_in_use.clear()

    def _cut(self, slot: int, length: int, text_length: int) -> int:
        """Returns how many states the slot keeps: none, if llama.cpp has reused cells that the text's window needs."""
        llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1)
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        if self._window and not 0 <= oldest <= max(0, text_length - self._window):
            llama_cpp.llama_memory_seq_rm(self._memory, slot, length := 0, -1)
        if not length and self._slots_in_use <= {slot}:
            self._attached.shortlist.clear()
        self._slots_in_use.add(slot)
        return length

    def _run(self, texts: dict[int, list[int]], width: int) -> dict[int, Block]:
        form = self._format
        llama_cpp.llama_batch_ext_clear(self._batch)
        for slot, text in texts.items():
            for position, token in enumerate([text[-1], *[self._mask] * (width - 1)], len(text) - 1):
                index = self._add_token(slot, token, position, wanted=not form.candidates)
                if form.kind is BlockKind.LILICORR:
                    self._pair_with(index, self._anchors[slot])
        try:
            self._process()
        finally:
            for slot, text in texts.items():
                llama_cpp.llama_memory_seq_rm(self._memory, slot, len(text) - 1, -1)
        rows = (self._states if form.candidates else self._logits)(len(texts) * width).reshape(len(texts), width, -1)
        return {slot: self._block(own[form.first_guess :]) for slot, own in zip(texts, rows, strict=True)}

    def _block(self, rows: States) -> Block:
        if self._format.candidates:
            return LatticeBlock(rows, self._format.candidates, self._vocab_size)
        if self._format.kind is BlockKind.DSPARK:
            return MarkovBlock(rows.copy(), self._bias)
        return IndependentBlock(rows.copy())
