"""Guesses with one layer that reads the target's hidden states: EAGLE-3, or multi-token prediction."""

from contextlib import closing

from edgespec.drafters.base import Drafter, Guesses, Path, guesses_from
from edgespec.drafters.source import Loaded, Source
from edgespec.llama.heads.layer_head import EagleHead, MtpHead
from edgespec.model import Head, Logits, Slot, States, shared_length
from edgespec.sampling.sampler import Sampler


def load_eagle(source: Source) -> Loaded:
    head = source.resources.enter_context(closing(EagleHead(source.file, source.target, source.placement)))
    return Loaded(LayerDrafter("eagle", head, source.target.slots[0], source.size), head)


def load_mtp(source: Source, name: str = "mtp") -> Loaded:
    head = source.resources.enter_context(closing(MtpHead(source.file, source.target, source.placement)))
    return Loaded(LayerDrafter(name, head, source.target.slots[0], source.size), head)


def load_nextn(source: Source) -> Loaded:
    """The same layer, from a file of its own."""
    return load_mtp(source, "nextn")


class LayerDrafter(Drafter):
    """Follows one slot of the target. What its head has read there also serves the slot's next request."""

    def __init__(self, name: str, head: Head, target: Slot, size: float) -> None:
        self.name, self.size = name, size
        self._head, self._target = head, target
        self._by_slot = {target: self}
        self._scope = target.scope  # of the request whose text it has read
        self._text: list[int] = []  # whose pairs the head has read, from the target's own states
        self._path: Path = ()  # whose pairs follow those in its cache, from states that it guessed
        self._outputs: dict[Path, tuple[Logits, States]] = {}  # after the text and each path

    def for_slot(self, slot: Slot) -> Drafter:
        own = self._by_slot.setdefault(slot, LayerDrafter(self.name, self._head, slot, self.size))
        if not slot.scope.may_use(own._scope):
            own._text, own._path, own._outputs = [], (), {}
        own._scope = slot.scope
        return own

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if (text != self._text or () not in self._outputs) and not self._read(text, len(text)):
            return Guesses()
        if path not in self._outputs:
            for depth in range(shared_length(list(self._path), list(path)), len(path)):
                self._path = path[:depth]
                state = self._outputs[self._path][1]
                output = self._head.step(self._target.number, len(text) - 1 + depth, path[depth], state)
                self._path = path[: depth + 1]
                self._outputs[self._path] = output
        return guesses_from(self._outputs[path][0][: self._target.model.vocab_size], [*text, *path], sampler)

    def unread(self, text: list[int], path: Path) -> int | None:
        if text != self._text:
            return len(text) - 1 - self._first_unread(text) + len(path) or None
        return max(1, len(path) - shared_length(list(self._path), list(path)))

    def read_ahead(self, text: list[int], count: int) -> int:
        start = self._first_unread(text)
        count = min(count, len(text) - 2 - start)
        return count if count > 0 and self._read(text, start + count + 1) else 0

    def forget(self) -> None:
        for drafter in self._by_slot.values():
            drafter._text, drafter._path, drafter._outputs = [], (), {}

    def _read(self, text: list[int], length: int) -> bool:
        """Has the head read the pairs of the text's first `length` tokens, if the target has their states."""
        if (states := self._target.states_before_last(text)) is None or not len(states):
            return False
        start, part = self._first_unread(text), text[:length]
        self._text, self._path, self._outputs = text[: start + 1], (), {}
        self._outputs[()] = self._head.read(self._target.number, part, start, states[start : length - 1])
        self._text = part
        return True

    def _first_unread(self, text: list[int]) -> int:
        """The last pair is always read, for its logits."""
        return max(0, min(shared_length(self._text, text), len(text) - 1) - 1)
