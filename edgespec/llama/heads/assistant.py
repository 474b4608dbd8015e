"""Gemma 4's assistant: a few narrow layers that have no KV cache of their own, and attend to the target's.

A step takes a token and the state before it. It gives the next token's logits, and a state for the next step. It writes
no cell, so all steps of a round stand at the position of the text's last token, and see none of the other guesses.
"""

from collections.abc import Sequence
from typing import NamedTuple

import llama_cpp

from edgespec.llama.context import LlamaModel
from edgespec.llama.files.header import Header
from edgespec.llama.heads.head_context import CacheFullError, HeadContext
from edgespec.llama.placement import Placement
from edgespec.model import Logits, States


class Step(NamedTuple):
    slot: int  # of the target
    token: int
    state: States


class AssistantHead(HeadContext):
    context_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP

    def __init__(self, file: Header, target: LlamaModel, placement: Placement) -> None:
        super().__init__(file, target, placement)
        self._target = target
        llama_cpp.llama_set_embeddings_nextn(self._context, True, True)

    def expect(self, tokens: Sequence[int]) -> None:
        """Has it score these too, if it scores only part of its vocabulary."""
        self._attached.shortlist.add([token for token in tokens if token < self._vocab_size])

    def forget(self) -> None:
        self._attached.shortlist.clear()

    def run(self, steps: Sequence[Step]) -> list[tuple[Logits, States]]:
        """One pass, with at most one step of each slot. It gives nothing while the target's KV cache is full."""
        llama_cpp.llama_batch_ext_clear(self._batch)
        for number, token, state in steps:
            if (slot := self._target.slots[number]).is_unsettled:
                slot.settle()
            self._pair_with(self._add_token(number, token, len(slot.tokens), wanted=True), state)
        try:
            self._process()
        except CacheFullError:  # llama.cpp looks for a cell, although it will write none
            return []
        return list(zip(self._logits(len(steps)).copy(), self._states(len(steps)).copy(), strict=True))
