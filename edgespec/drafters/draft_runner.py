"""Runs a draft model for one request, in the draft's own tokens, and remembers its latest logits."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from edgespec.drafters.base import Window
from edgespec.drafters.draft_view import DraftView
from edgespec.drafters.ngrams import NGrams
from edgespec.model import MAX_OUTPUTS, CacheScope, Feed, Logits, Slot, SlotPool, rewind, shared_length
from edgespec.sampling.sampler import Ranking

LASTING = 0.25  # a window must have room to grow by this share of what is read for it
REMEMBERED = 12  # rows
UNSURE_END = 3  # tokens of a committed text that may still change, if they were translated from another vocabulary


@dataclass(eq=False, slots=True)
class Row:
    """The draft's opinion of what follows some history."""

    logits: Logits
    children: dict[int, "Row"] = field(default_factory=dict)  # after one more token, where that has been scored
    ranking: Ranking | None = None  # for whoever first needs it


class DraftRunner:
    """It takes a slot when it is first asked. A history is the result of `follow`, and then any drafted tokens."""

    def __init__(self, pool: SlotPool, ngrams: NGrams, rows: int, scope: CacheScope) -> None:
        """A guess needs the logits after each of a history's last `rows` tokens."""
        self._pool, self._model, self._ngrams, self._wanted_rows = pool, pool.model, ngrams, rows
        self._scope = scope
        self._slot: Slot | None = None
        self._rows: dict[int, Row] = {}  # by the label of the last token's cell
        self._committed: list[int] = []  # the start of each history
        self._dropped = 0  # tokens of the text, that this leaves out
        self.begin(())

    def begin(self, places: Sequence[int]) -> None:
        """A new text. `places` are as those of a slot, in the whole text."""
        self.view, self._places = DraftView(self._model.context_size), places

    def windows(self, text: list[int]) -> list[Window]:
        """Before it has a slot, it counts on what earlier requests have left in the pool."""
        windows = []
        for dropped in self.view.choices(len(text)):
            seen, slot = self.view.of(text, dropped), self._slot
            read = (
                slot.reach(shared_length(slot.tokens, seen)) if slot else self._pool.longest_shared(seen, self._scope)
            )
            if len(seen) + LASTING * (len(seen) - read) <= self.view.longest:
                windows.append(Window(dropped, len(seen), len(seen) - read))
        return windows

    def follow(self, text: list[int]) -> list[int]:
        """What it sees of a committed text."""
        if (dropped := self.view.dropped(len(text))) != self._dropped and self._slot and self._places:
            self._slot.places = self.view.places(self._places, dropped)
        self._committed, self._dropped = self.view.of(text, dropped), dropped
        return self._committed

    def rows_after(self, history: list[int]) -> list[Row] | None:
        """Those that a guess needs, if they are remembered."""
        if not self._slot:
            return None
        start = min(shared_length(self._slot.tokens, history), max(1, len(history) - self._wanted_rows + 1))
        rows = [self._rows.get(self._slot.cells[start - 1])] if start else [None]
        for token in history[start:]:
            if not rows[-1]:
                break
            rows.append(rows[-1].children.get(token))
        return [row for row in rows[-self._wanted_rows :] if row] if rows[-1] else None

    def unread(self, history: list[int]) -> int | None:
        if self.rows_after(history):
            return 0
        slot = self._slot_for(history)
        return max(1, len(history) - shared_length(slot.tokens, history)) if slot else None

    def read_ahead(self, history: list[int], count: int) -> int:
        """It leaves the tokens whose logits are needed."""
        history = history[: len(history) - self._wanted_rows + 1]
        if not (slot := self._slot_for(history)) or shared_length(slot.tokens, history) >= len(history) - 1:
            return 0
        piece = rewind(slot, history)[:-1]
        piece = piece[: self._pool.before_reading(slot, min(count, len(piece)))]
        if not self._pool.make_room(len(piece)):
            return 0
        self._model.expect(piece)
        slot.feed(piece, outputs=0)
        self._ngrams.learn(slot.tokens, len(piece))
        return len(piece)

    def release(self) -> None:
        slot, self._slot, self._rows = self._slot, None, {}
        if slot:
            slot.truncate(shared_length(slot.tokens, self._committed))
            self._pool.release(slot)

    @staticmethod
    def step(histories: Sequence[tuple["DraftRunner", list[int]]], width: int) -> int:
        """Scores them all in one pass, and returns its width: 0 if there was no room.

        A lone history is padded to `width` with what the draft is likely to go on with. Where that comes true, the
        next guess needs no pass. And passes of one shape share their graph.
        """
        padded = width if len(histories) == 1 else 0
        feeds = {runner: feed for runner, history in histories if (feed := runner._feed_for(history, padded))}
        if not feeds:
            return 0
        pool, total = next(iter(feeds))._pool, sum(feed.width for feed in feeds.values())
        if total > pool.model.chunk or sum(feed.outputs for feed in feeds.values()) > MAX_OUTPUTS:
            return sum(DraftRunner.step([one], 0) for one in histories)
        if not pool.make_room(total):
            return 0
        for runner, logits in zip(feeds, pool.model.run(list(feeds.values())), strict=True):
            runner._remember(logits)
        return total

    def _slot_for(self, history: list[int]) -> Slot | None:
        if not 0 < len(history) <= self._model.context_size:
            return None
        if not self._slot:
            places = self.view.places(self._places, self._dropped)
            self._slot = self._pool.acquire(history, self._scope, places=places)
            if self._slot:
                rewind(self._slot, history)  # a slot that cannot be cut there loses more, and `unread` must count that
        return self._slot

    def _feed_for(self, history: list[int], width: int) -> Feed | None:
        if not (slot := self._slot_for(history)):
            return None
        unread = rewind(slot, history)
        if len(unread) < self._wanted_rows and slot.cells and slot.cells[-1] not in self._rows:
            unread = rewind(slot, history[:-1]) + history[-1:]
        committed = len(self._committed)
        while not self._fits_a_pass(slot, len(unread)) and self.read_ahead(history[: committed + 1], self._model.chunk):
            unread = history[len(slot.tokens) :]
        if len(unread) > self._model.chunk:
            return None
        self._model.expect(unread)
        self._ngrams.learn(history, len(unread))
        if self._model.cache.max_rollback is not None:
            return self._feed_within_rollback(slot, history)
        padding = self._ngrams.continuation(history, max(0, width - len(unread)))
        tokens = unread + padding[: self._model.context_size - len(history)]
        outputs = len(tokens) if len(tokens) <= width else min(len(tokens), self._wanted_rows)
        return Feed(slot, tokens, outputs, committed=max(0, committed - self._wanted_rows - UNSURE_END))

    def _fits_a_pass(self, slot: Slot, count: int) -> bool:
        """Not if a checkpoint is to be taken among those of the next `count` tokens that are committed."""
        sure = min(count, len(self._committed) - len(slot.tokens))
        return count <= self._model.chunk and (sure <= 0 or self._pool.before_reading(slot, sure) == sure)

    def _feed_within_rollback(self, slot: Slot, history: list[int]) -> Feed:
        committed = len(self._committed)
        if len(slot.tokens) <= (safe := committed - self._wanted_rows + 1) and len(history) > committed:
            # Drafted tokens are about to enter a state that cannot simply be cut.
            slot.feed(history[len(slot.tokens) : safe], outputs=0)
            slot.checkpoint()
        unread = history[len(slot.tokens) :]
        return Feed(slot, unread, min(len(unread), self._wanted_rows))

    def _remember(self, logits: Logits) -> None:
        assert self._slot
        tokens, cells = self._slot.tokens, self._slot.cells
        for at, scores in enumerate(logits.copy(), len(tokens) - len(logits)):
            row = self._rows[cells[at]] = Row(scores)
            if at and (parent := self._rows.get(cells[at - 1])):
                parent.children[tokens[at]] = row
        for cell in list(self._rows)[:-REMEMBERED]:
            del self._rows[cell]
