"""Guesses with a small model that shares the target's vocabulary."""

import copy
from collections.abc import Callable, Sequence

from edgespec.chat.prompt import Prompt
from edgespec.drafters.base import Drafter, Guesses, Path, Question, Window, guesses_from
from edgespec.drafters.draft_runner import DraftRunner
from edgespec.drafters.ngrams import NGrams
from edgespec.model import UNSALTED, Slot, SlotPool
from edgespec.sampling.sampler import Sampler


class DraftModel(Drafter):
    """While the draft model has no slot to spare, it guesses nothing."""

    name = "draft"
    rows = 1  # of logits, that a guess needs

    def __init__(self, pool: SlotPool, target_vocab_size: int, size: float) -> None:
        self._pool, self._target_vocab_size, self.size, self._ngrams = pool, target_vocab_size, size, NGrams()
        self._scope = UNSALTED
        self._reset()

    def for_slot(self, slot: Slot) -> Drafter:
        own = copy.copy(self)
        if slot.scope != UNSALTED:
            own._scope, own._ngrams = slot.scope, NGrams()
        own._reset()
        return own

    def swap_pool(self, swap: Callable[[SlotPool], SlotPool]) -> None:
        self._pool = swap(self._pool)
        self._reset()

    def follow(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._runner.begin(list(map(prompt.in_text, prompt.checkpoints)))

    def release(self, text: list[int]) -> None:
        self._runner.release()

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        history = self._history(text, path)
        if not self._runner.rows_after(history):
            DraftRunner.step([(self._runner, history)], 0)
        if not (rows := self._runner.rows_after(history)):
            return Guesses()
        return guesses_from(rows[0].logits[: self._target_vocab_size], [*text, *path], sampler)

    def prepare(self, questions: Sequence[Question], width: int) -> int:
        histories = []
        for question in questions:
            drafter = question.drafter
            assert isinstance(drafter, DraftModel)
            if history := drafter._wanted(question):
                histories.append((drafter._runner, history))
        return DraftRunner.step(histories, width)

    def windows(self, text: list[int]) -> Sequence[Window]:
        return self._runner.windows(self._own_text(text))

    def use_window(self, text: list[int], window: Window) -> None:
        self._runner.view.choose(window.dropped, len(self._own_text(text)))

    def seen(self, text: list[int]) -> int:
        length = len(self._own_text(text))
        return length - self._runner.view.dropped(length)

    def unread(self, text: list[int], path: Path) -> int | None:
        return self._runner.unread(self._history(text, path))

    def read_ahead(self, text: list[int], count: int) -> int:
        return self._runner.read_ahead(self._history(text, ()), count)

    def forget(self) -> None:
        self._reset()
        self._ngrams.clear()
        self._pool.clear()

    def _reset(self) -> None:
        """All that belongs to one request."""
        self._runner = DraftRunner(self._pool, self._ngrams, self.rows, self._scope)
        self._prompt = Prompt(())

    def _wanted(self, question: Question) -> list[int] | None:
        """The history that the draft model must score next, before it can answer."""
        history = self._history(question.text, question.path)
        return None if self._runner.rows_after(history) else history

    def _own_text(self, text: list[int]) -> list[int]:
        """The committed text in the draft's tokens, as far as those are settled."""
        return self._without_images(text)

    def _without_images(self, text: list[int]) -> list[int]:
        prompt = self._prompt
        return [*prompt.text_tokens, *text[len(prompt.tokens) :]] if prompt.media else text

    def _history(self, text: list[int], path: Path) -> list[int]:
        """In the draft's tokens."""
        history, size = [*self._runner.follow(self._own_text(text)), *path], self._pool.model.vocab_size
        # Vocabularies may be padded differently, and neither model may get an id that only the other has.
        if self._target_vocab_size > size and max(history) >= size:
            return [token if token < size else 0 for token in history]
        return history
