"""Guesses with the target's first layers and an adapter, and stops when it is unsure, as Kangaroo does.

Its file is an ordinary small model, so the target computes those layers again: llama.cpp cannot start a pass halfway.
"""

from edgespec.drafters.base import Guesses, Path
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.source import Loaded, Source
from edgespec.sampling.sampler import Sampler

SURE = 0.4  # a guess with a lower chance is the last of its line


def load(source: Source) -> Loaded:
    model = source.load_model()
    return Loaded(Kangaroo(source.pool_of(model), source.target.vocab_size, source.size), model)


class Kangaroo(DraftModel):
    name = "kangaroo"

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if not path:
            self._unsure.clear()
        if self._has_stopped(text, path):
            return Guesses()
        guesses = super().guess(text, path, sampler)
        if max(guesses.chances, default=0) < SURE:
            self._unsure.add((len(text), path))
        return guesses

    def unread(self, text: list[int], path: Path) -> int | None:
        return None if self._has_stopped(text, path) else super().unread(text, path)

    def _reset(self) -> None:
        super()._reset()
        self._unsure: set[tuple[int, Path]] = set()  # lengths of text, with the paths after which it was

    def _has_stopped(self, text: list[int], path: Path) -> bool:
        return any((len(text), path[:depth]) in self._unsure for depth in range(len(path)))
