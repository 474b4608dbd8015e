"""Guesses the next few positions at once from the target's last hidden state, as Medusa does.

A position's candidates are the same under every parent, so the planner's tree is made of their combinations.
"""

from contextlib import closing

from edgespec.drafters.base import Drafter, Guesses, Path, guesses_from
from edgespec.drafters.source import Loaded, Source
from edgespec.llama.heads.medusa import MedusaHeads
from edgespec.model import Logits, ParallelHeads, Slot
from edgespec.sampling.sampler import Sampler


def load(source: Source) -> Loaded:
    heads = MedusaHeads(source.file, source.target_file, source.placement, source.target.pool)
    source.resources.enter_context(closing(heads))
    return Loaded(Medusa(heads, source.target.slots[0], source.size), heads)


class Medusa(Drafter):
    name = "medusa"

    def __init__(self, heads: ParallelHeads, target: Slot, size: float) -> None:
        self._heads, self._target, self.size = heads, target, size
        self._latest: tuple[list[int], Logits] | None = None  # a text, and the logits of each position after it

    def for_slot(self, slot: Slot) -> Drafter:
        return Medusa(self._heads, slot, self.size)

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if len(path) >= self._heads.count:
            return Guesses()
        if not self._latest or self._latest[0] != text:
            if not (states := self._target.states_before_last(text)):
                return Guesses()
            self._latest = text.copy(), self._heads.predict(states[-1], text[-1])
        return guesses_from(self._latest[1][len(path)], [*text, *path], sampler)

    def unread(self, text: list[int], path: Path) -> int | None:
        return 1 if len(path) < self._heads.count else None
