"""A model without weights, whose logits are some function of what its slots hold."""

from collections.abc import Callable, Sequence

import numpy as np

from edgespec.model import CacheTraits, Feed, Logits, Slot


class FunctionModel:
    chunk = 128
    cache = CacheTraits()
    batch_invariant = True

    def __init__(
        self, logits_after: Callable[[list[int]], Logits], vocab_size: int, context_size: int, slots: int = 1
    ) -> None:
        self.logits_after, self.vocab_size = logits_after, vocab_size
        self.context_size = self.cache_size = context_size
        self.slots = [Slot(self, number) for number in range(slots)]

    def run(self, feeds: Sequence[Feed], cancelled: Callable[[], bool] | None = None) -> list[Logits]:
        return list(map(self._read, feeds))

    def expect(self, tokens: Sequence[int]) -> None:
        """It scores its whole vocabulary."""

    def _read(self, feed: Feed) -> Logits:
        feed.slot.record(feed.tokens)
        held = feed.slot.tokens
        texts = [held[:end] for end in range(len(held) - feed.outputs + 1, len(held) + 1)]
        for branch in feed.branches:
            texts.append([*texts[branch.parent], branch.token])
        return np.array(list(map(self.logits_after, texts)), np.float32).reshape(len(texts), self.vocab_size)
