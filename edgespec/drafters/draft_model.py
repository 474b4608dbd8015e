"""Guesses with a small model that shares the target's vocabulary."""

from collections.abc import Sequence

from edgespec.drafters.base import Drafter, Guesses, Path, Question, guesses_from
from edgespec.drafters.source import Loaded, Source
from edgespec.model import Feed, Logits, Slot, SlotPool, rewind, shared_length
from edgespec.sampling.sampler import Sampler


def load(source: Source) -> Loaded:
    model = source.load_model()
    return Loaded(DraftModel(source.pool_of(model), source.target.vocab_size, source.size), model)


class DraftModel(Drafter):
    """It takes a slot of the draft model when it is first asked. While there is none to have, it guesses nothing."""

    name = "draft"

    def __init__(self, pool: SlotPool, target_vocab_size: int, size: float) -> None:
        self._pool, self._model, self._target_vocab_size, self.size = pool, pool.model, target_vocab_size, size
        self._slot: Slot | None = None
        self._prepared: tuple[list[int], Logits] | None = None  # a history, and the logits after it

    def for_slot(self, slot: Slot) -> Drafter:
        return type(self)(self._pool, self._target_vocab_size, self.size)

    def release(self, text: list[int]) -> None:
        slot, self._slot = self._slot, None
        if slot:
            self._pool.release(slot)

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        history, prepared, self._prepared = [*text, *path], self._prepared, None
        if prepared and prepared[0] == history:
            logits = prepared[1]
        elif (feed := self._feed_for(text, path)) and self._pool.make_room(feed.width):
            logits = feed.slot.feed(feed.tokens, outputs=1)[0]
        else:
            return Guesses()
        return guesses_from(logits[: self._target_vocab_size], history, sampler)

    def prepare(self, questions: Sequence[Question]) -> None:
        feeds = {}
        for drafter, text, path in questions:
            assert isinstance(drafter, DraftModel)
            if feed := drafter._feed_for(text, path):
                feeds[drafter] = feed, [*text, *path]
        width = sum(feed.width for feed, _ in feeds.values())
        if 0 < width <= self._model.chunk and self._pool.make_room(width):
            rows = self._model.run([feed for feed, _ in feeds.values()])
            for (drafter, (_, history)), logits in zip(feeds.items(), rows, strict=True):
                drafter._prepared = history, logits[0].copy()

    def unread(self, text: list[int], path: Path) -> int | None:
        known = self._in_own_vocabulary([*text, *path])
        slot = self._slot_for(known)
        return max(1, len(known) - shared_length(slot.tokens, known)) if slot else None

    def read_ahead(self, text: list[int], count: int) -> int:
        known = self._in_own_vocabulary(text)
        if not (slot := self._slot_for(known)) or shared_length(slot.tokens, known) >= len(known) - 1:
            return 0
        piece = rewind(slot, known)[:-1][:count]
        if not self._pool.make_room(len(piece)):
            return 0
        self._model.expect(piece)
        slot.feed(piece, outputs=0)
        return len(piece)

    def forget(self) -> None:
        self._slot = self._prepared = None
        self._pool.clear()

    def _slot_for(self, known: list[int]) -> Slot | None:
        if len(known) > self._model.context_size:
            self.release(known)  # for another request
        elif not self._slot:
            self._slot = self._pool.acquire(known)
            if self._slot:
                rewind(self._slot, known)  # a slot that cannot be cut there loses more, and `unread` must count that
        return self._slot

    def _feed_for(self, text: list[int], path: Path) -> Feed | None:
        known = self._in_own_vocabulary([*text, *path])
        if not (slot := self._slot_for(known)):
            return None
        unread = rewind(slot, known)
        if path and self._model.max_rollback is not None and len(slot.tokens) <= len(text):
            # Drafted tokens are about to enter a state that cannot simply be cut.
            slot.feed(known[len(slot.tokens) : len(text)], outputs=0)
            slot.checkpoint()
            unread = known[len(text) :]
        self._model.expect(unread)
        return Feed(slot, unread, outputs=1)

    def _in_own_vocabulary(self, tokens: list[int]) -> list[int]:
        """Vocabularies may be padded differently, and neither model may get an id that only the other has."""
        size = self._model.vocab_size
        if self._target_vocab_size <= size:
            return tokens
        return [token if token < size else 0 for token in tokens]
