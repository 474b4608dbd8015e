"""Guesses with a small model that shares the target's vocabulary."""

from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.model import Logits, Model, rewind, shared_length
from edgespec.sampling.sampler import Sampler

CANDIDATES = 4
MODESTY = 2.5  # the target leaves a draft's candidates this many times as often as the draft itself would


def guesses_from(logits: Logits, history: list[int], sampler: Sampler) -> Guesses:
    ranked = sampler.preferences(logits, history) if sampler.coupled else sampler.distribution(logits, history)
    probs = ranked.probs[:CANDIDATES]
    chances = probs / (probs.sum() + MODESTY * (1 - probs.sum()))
    return Guesses(
        tuple(ranked.ids[:CANDIDATES].tolist()), tuple(chances.tolist()), None if sampler.coupled else ranked
    )


class DraftModel(Drafter):
    name = "draft"

    def __init__(self, model: Model, target_vocab_size: int, size: float) -> None:
        self.model = model
        self.size = size
        self._target_vocab_size = target_vocab_size

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        history = [*text, *path]
        if len(history) > self.model.context_size:
            return Guesses()
        known = self._in_own_vocabulary(history)
        unread = rewind(self.model, known)
        if path and self.model.max_rollback is not None and len(self.model.tokens) <= len(text):
            # Drafted tokens are about to enter a cache that cannot simply be cut.
            self.model.feed(known[len(self.model.tokens) : len(text)], outputs=0)
            self.model.checkpoint()
            unread = known[len(text) :]
        self.model.expect(unread)
        logits = self.model.feed(unread, outputs=1)[0, : self._target_vocab_size]
        return guesses_from(logits, history, sampler)

    def unread(self, text: list[int], path: Path) -> int | None:
        length = len(text) + len(path)
        if length > self.model.context_size:
            return None
        return max(1, length - shared_length(self.model.tokens, self._in_own_vocabulary([*text, *path])))

    def forget(self) -> None:
        self.model.truncate(0)

    def _in_own_vocabulary(self, tokens: list[int]) -> list[int]:
        """Vocabularies may be padded differently, and neither model may get an id that only the other has."""
        size = self.model.vocab_size
        if self._target_vocab_size <= size:
            return tokens
        return [token if token < size else 0 for token in tokens]
