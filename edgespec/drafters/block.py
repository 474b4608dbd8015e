"""Guesses a block of positions in one pass of a head: DFlash, DFlash2, DSpark or LiliCorr.

The first question of a round costs that pass. The block then answers for every node of the tree.
"""

from collections.abc import Sequence
from contextlib import closing

from edgespec.drafters.base import Drafter, Guesses, Path, Question, guesses_from
from edgespec.drafters.source import Loaded, Source
from edgespec.llama.heads.block_head import BlockHead, Reading
from edgespec.llama.heads.blocks import Block
from edgespec.model import Slot, shared_length
from edgespec.sampling.sampler import Sampler


def load(source: Source) -> Loaded:
    head = source.resources.enter_context(closing(BlockHead(source.file, source.target, source.placement)))
    return Loaded(BlockDrafter(head, source.target.slots[0], source.size), head)


class BlockDrafter(Drafter):
    """Follows one slot of the target. What its head has read there also serves the slot's next request."""

    name = "dflash"

    def __init__(self, head: BlockHead, target: Slot, size: float) -> None:
        self._head, self._target, self.size = head, target, size
        self._by_slot = {target: self}
        self._scope = target.scope  # of the request whose text it has read
        self._read: list[int] = []  # the tokens whose states the head holds
        self._text: list[int] = []  # that the blocks follow
        self._blocks: dict[int, Block] = {}  # by their lengths

    def for_slot(self, slot: Slot) -> Drafter:
        own = self._by_slot.setdefault(slot, BlockDrafter(self._head, slot, self.size))
        if not slot.scope.may_use(own._scope):
            own._read, own._text, own._blocks = [], [], {}
        own._scope = slot.scope
        return own

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if not (block := self._block_for(text, path)):
            self._answer([(self, text, path)])
            block = self._block_for(text, path)
        if not block or not block.knows(path):
            return Guesses()
        return guesses_from(block.logits_after(path)[: self._target.model.vocab_size], [*text, *path], sampler)

    def prepare(self, questions: Sequence[Question], width: int) -> int:
        return self._answer([(question.drafter, question.text, question.path) for question in questions])

    def unread(self, text: list[int], path: Path) -> int | None:
        if not self._length_for(path):
            return None
        if block := self._block_for(text, path):
            return 0 if block.knows(path) else None
        return len(text) - 1 - self._first_unread(text) or None

    def read_ahead(self, text: list[int], count: int) -> int:
        start = self._first_unread(text)
        end = min(start + count, len(text) - 2)
        if end <= start or not (reading := self._begin_reading(text, end)):
            return 0
        self._head.read([reading])
        self._read = text[:end]
        return end - start

    def forget(self) -> None:
        self._head.forget()
        for drafter in self._by_slot.values():
            drafter._read, drafter._text, drafter._blocks = [], [], {}

    def _answer(self, questions: Sequence[tuple[Drafter, list[int], Path]]) -> int:
        """Runs the blocks that are missing. Returns their work as `unread` counts it, so that it is timed as such."""
        work = 0
        readings: dict[BlockDrafter, Reading] = {}
        wanted: dict[int, list[BlockDrafter]] = {}  # by the length of the block
        for drafter, text, path in questions:
            assert isinstance(drafter, BlockDrafter)
            if not (length := drafter._length_for(path)) or drafter._block_for(text, path):
                continue
            unread = drafter.unread(text, path) or 0
            if text != drafter._text:
                if not (reading := drafter._begin_reading(text, len(text) - 1)):
                    continue
                readings[drafter] = reading
            wanted.setdefault(length, []).append(drafter)
            work += unread
        self._head.read(list(readings.values()))
        for drafter, reading in readings.items():
            drafter._read, drafter._text = reading.text[:-1], reading.text.copy()
        for length, drafters in wanted.items():
            blocks = self._head.predict({drafter._target.number: drafter._text for drafter in drafters}, length)
            for drafter in drafters:
                drafter._blocks[length] = blocks[drafter._target.number]
        return work

    def _length_for(self, path: Path) -> int | None:
        """Of the shortest block that reaches past it."""
        return next((length for length in self._head.lengths if length > len(path)), None)

    def _block_for(self, text: list[int], path: Path) -> Block | None:
        return self._blocks.get(self._length_for(path) or 0) if text == self._text else None

    def _begin_reading(self, text: list[int], end: int) -> Reading | None:
        """Of the states before `end`, if the target has them. It forgets what the head is about to lose."""
        if not (states := self._target.states_before_last(text)):
            return None
        start = self._first_unread(text)
        self._read, self._text, self._blocks = [], [], {}  # in case the head is interrupted
        return Reading(self._target.number, text, states[:end], start)

    def _first_unread(self, text: list[int]) -> int:
        """The last state is always read, because LiliCorr's block needs what the head makes of it."""
        return max(0, min(shared_length(self._read, text), len(text) - 2))
