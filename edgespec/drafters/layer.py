"""Guesses with one layer that reads the target's hidden states: EAGLE-3, or multi-token prediction."""

from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.drafters.draft_model import guesses_from
from edgespec.model import Head, Logits, States, Traced, shared_length
from edgespec.sampling.sampler import Sampler


class LayerDrafter(Drafter):
    def __init__(self, name: str, head: Head, target: Traced, size: float) -> None:
        self.name, self.size = name, size
        self._head, self._target = head, target
        self._text: list[int] = []  # whose pairs the head has read, from the target's own states
        self._path: Path = ()  # whose pairs follow those in its cache, from states that it guessed
        self._outputs: dict[Path, tuple[Logits, States]] = {}  # after the text and each path

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if text != self._text or () not in self._outputs:
            if (states := self._target.states_before_last(text)) is None or not len(states):
                return Guesses()
            start = self._first_unread(text)
            self._text, self._path, self._outputs = text[: start + 1], (), {}
            self._outputs[()], self._text = self._head.read(text, start, states[start:]), text.copy()
        if path not in self._outputs:
            for depth in range(shared_length(list(self._path), list(path)), len(path)):
                self._path = path[:depth]
                output = self._head.step(len(text) - 1 + depth, path[depth], self._outputs[self._path][1])
                self._path = path[: depth + 1]
                self._outputs[self._path] = output
        return guesses_from(self._outputs[path][0][: self._target.vocab_size], [*text, *path], sampler)

    def unread(self, text: list[int], path: Path) -> int | None:
        if text != self._text:
            return len(text) - 1 - self._first_unread(text) + len(path) or None
        return max(1, len(path) - shared_length(list(self._path), list(path)))

    def forget(self) -> None:
        self._text, self._path, self._outputs = [], (), {}

    def _first_unread(self, text: list[int]) -> int:
        """The last pair is always read, for its logits."""
        return max(0, min(shared_length(self._text, text), len(text) - 1) - 1)
