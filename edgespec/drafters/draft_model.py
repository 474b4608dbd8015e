"""Guesses with a small model that shares the target's vocabulary."""

from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.model import Model, rewind
from edgespec.sampling import Sampler

CANDIDATES = 4


class DraftModel(Drafter):
    name = "draft"

    def __init__(self, model: Model, target_vocab_size: int) -> None:
        self.model = model
        self._target_vocab_size = target_vocab_size

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        history = [*text, *path]
        if len(history) > self.model.context_size:
            return Guesses()
        # Vocabularies may be padded differently: neither model may get an id that only the other has.
        known = history
        if self._target_vocab_size > self.model.vocab_size:
            known = [token if token < self.model.vocab_size else 0 for token in history]
        logits = self.model.feed(rewind(self.model, known), outputs=1)[0, : self._target_vocab_size]

        ranked = sampler.preferences(logits, history) if sampler.coupled else sampler.distribution(logits, history)
        tokens, chances = tuple(ranked.ids[:CANDIDATES].tolist()), tuple(ranked.probs[:CANDIDATES].tolist())
        return Guesses(tokens, chances, None if sampler.coupled else ranked)

    def forget(self) -> None:
        self.model.truncate(0)
