"""Guesses with one layer that reads the target's hidden states: EAGLE-3, or multi-token prediction."""

from collections.abc import Sequence
from contextlib import closing

from edgespec.drafters.base import Drafter, Guesses, Path, Question, guesses_from
from edgespec.drafters.source import Loaded, Source
from edgespec.llama.heads.layer_head import LayerHead, Output, Reading, Step
from edgespec.llama.heads.pairs import seen_of
from edgespec.model import Slot
from edgespec.sampling.sampler import Sampler

FEW = 16  # unread pairs that add little to a step, since only their keys and values are computed


def load(source: Source, name: str) -> Loaded:
    head = source.resources.enter_context(closing(LayerHead(source.file, source.target, source.placement)))
    return Loaded(LayerDrafter(name, head, source.target.slots[0], source.size), head)


def load_eagle(source: Source) -> Loaded:
    return load(source, "eagle")


def load_mtp(source: Source) -> Loaded:
    return load(source, "mtp")


def load_nextn(source: Source) -> Loaded:
    """The layer for MTP, from a file of its own."""
    return load(source, "nextn")


class LayerDrafter(Drafter):
    """Follows one slot of the target. What its head has read there also serves the slot's next request."""

    reads_cheaply = True

    def __init__(self, name: str, head: LayerHead, target: Slot, size: float) -> None:
        self.name, self.size, self.nodes_in_a_step = name, size, head.lanes
        self._head, self._target = head, target
        self._by_slot = {target: self}
        self._scope = target.scope  # of the request whose text it has read
        self._reading: Reading | None = None
        self._outputs: dict[Path, Output] = {}  # after that text and each path

    def for_slot(self, slot: Slot) -> Drafter:
        own = self._by_slot.setdefault(slot, LayerDrafter(self.name, self._head, slot, self.size))
        if not slot.scope.may_use(own._scope):
            own._forget_slot()
        own._scope = slot.scope
        return own

    def release(self, text: list[int]) -> None:
        self._reading, self._outputs = None, {}

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if not self._follow(text):
            return Guesses()
        while path not in self._outputs:
            self._run([(self, step) for step in self._next_steps(path, ())])
        logits, ids, _ = self._outputs[path]
        size = self._target.model.vocab_size  # a head's vocabulary may have more padding
        if ids is not None:
            ids = ids[: (size := int(ids.searchsorted(size)))]
        return guesses_from(logits[:size], [*text, *path], sampler, ids)

    def prepare(self, questions: Sequence[Question], width: int) -> int:
        steps = []
        for question in questions:
            drafter = question.drafter
            assert isinstance(drafter, LayerDrafter)
            if drafter._follow(question.text):
                steps += [(drafter, step) for step in drafter._next_steps(question.path, question.companions)]
        self._run(steps)
        return len(steps)

    def seen(self, text: list[int]) -> int:
        return seen_of(text)

    def unread(self, text: list[int], path: Path) -> int | None:
        if not self._follow(text):
            return None
        backlog = 0 if () in self._outputs else self._head.unread(self._target.number, text)
        return sum(path[:depth] not in self._outputs for depth in range(len(path) + 1)) + backlog * (backlog > FEW)

    def read_ahead(self, text: list[int], count: int) -> int:
        if not (reading := self._follow(text)) or not (count := min(count, self._head.unread(reading.slot, text))):
            return 0
        self._head.read(reading, count)
        return count

    def forget(self) -> None:
        for drafter in self._by_slot.values():
            drafter._forget_slot()

    def _forget_slot(self) -> None:
        self._head.forget(self._target.number)
        self._reading, self._outputs = None, {}

    def _follow(self, text: list[int]) -> Reading | None:
        """None if the target lacks the text's states."""
        if not self._reading or self._reading.text != text:
            states = self._target.states_before_last(text)
            self._outputs = {}
            self._reading = Reading(self._target.number, text.copy(), states) if states else None
        return self._reading

    def _next_steps(self, path: Path, companions: Sequence[Path]) -> list[Step]:
        """For the first node on the path that has no output, and for those companions whose parents have one."""
        assert self._reading
        known = self._outputs
        if path in known:
            return []
        first = next(path[:depth] for depth in range(len(path) + 1) if path[:depth] not in known)
        paths = dict.fromkeys([first, *(other for other in companions if other not in known and other[:-1] in known)])
        return [
            Step(self._reading, own, [known[own[:depth]].state for depth in range(len(own))])
            for own in list(paths)[: self.nodes_in_a_step]
        ]

    def _run(self, steps: Sequence[tuple["LayerDrafter", Step]]) -> None:
        for (drafter, step), output in zip(steps, self._head.run([step for _, step in steps]), strict=True):
            drafter._outputs[step.path] = output
