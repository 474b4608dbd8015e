"""Guesses with Gemma 4's assistant. It reads the target's KV cache, so it never has a prompt to catch up with."""

from collections.abc import Sequence
from contextlib import closing

from edgespec.drafters.base import Drafter, Guesses, Path, Question, guesses_from
from edgespec.drafters.source import Loaded, Source
from edgespec.llama.heads.assistant import AssistantHead, Step
from edgespec.model import Logits, Slot, States, shared_length
from edgespec.sampling.sampler import Sampler


def load(source: Source) -> Loaded:
    head = source.resources.enter_context(closing(AssistantHead(source.file, source.target, source.placement)))
    return Loaded(Assistant(head, source.target.slots[0], source.size), head)


class Assistant(Drafter):
    name = "assistant"

    def __init__(self, head: AssistantHead, target: Slot, size: float) -> None:
        self._head, self._target, self.size = head, target, size
        self._text: list[int] = []
        self._outputs: dict[Path, tuple[Logits, States]] = {}  # after that text and each path

    def for_slot(self, slot: Slot) -> Drafter:
        if not any(other.tokens for other in slot.model.slots if other is not slot):
            self._head.forget()
        return Assistant(self._head, slot, self.size)

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        while self._advance([(self, text, path)]):
            pass
        if text != self._text or path not in self._outputs:
            return Guesses()
        return guesses_from(self._outputs[path][0][: self._target.model.vocab_size], [*text, *path], sampler)

    def prepare(self, questions: Sequence[Question], width: int) -> int:
        return self._advance([(question.drafter, question.text, question.path) for question in questions])

    def unread(self, text: list[int], path: Path) -> int | None:
        # A target that could not keep an accepted branch lacks those cells until its next pass.
        if len(text) < 2 or len(self._target.tokens) != len(text) - 1:
            return None
        known = self._outputs if text == self._text else {}
        return sum(path[:depth] not in known for depth in range(len(path) + 1))

    def forget(self) -> None:
        self._head.forget()
        self._text, self._outputs = [], {}

    def _advance(self, questions: Sequence[tuple[Drafter, list[int], Path]]) -> int:
        """Takes each drafter one step along its path, in one pass. Returns how many moved."""
        places, steps = [], []
        for drafter, text, path in questions:
            assert isinstance(drafter, Assistant)
            if unread := drafter.unread(text, path):
                first_unknown = path[: len(path) + 1 - unread]
                if step := drafter._step(text, first_unknown):
                    places.append((drafter._outputs, first_unknown))
                    steps.append(step)
        results = self._head.run(steps) if steps else []
        for (outputs, path), result in zip(places, results, strict=False):
            outputs[path] = result
        return len(results)

    def _step(self, text: list[int], path: Path) -> Step | None:
        """That gives the logits after this path. Those after its parent are known."""
        if path:
            return Step(self._target.number, path[-1], self._outputs[path[:-1]][1])
        if (states := self._target.states_before_last(text)) is None:
            return None
        self._head.expect(text[shared_length(self._text, text) :])
        self._text, self._outputs = text.copy(), {}
        return Step(self._target.number, text[-1], states[-1])
