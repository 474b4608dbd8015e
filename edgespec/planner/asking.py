"""Asks one costly drafter about a node of each of several requests, so that its steps share a pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from edgespec.decoding.round import Round
from edgespec.decoding.tree import Node
from edgespec.drafters.base import Drafter, Guesses, Question
from edgespec.errors import EdgespecError
from edgespec.planner.costs import Clock, Costs
from edgespec.planner.rebuilds import Shape

PIECE = 64  # tokens of a backlog that a drafter reads at a time


class Ask(NamedTuple):
    round: Round
    drafter: Drafter  # that request's own
    node: Node
    unread: int  # tokens that the drafter must read first


@dataclass(eq=False)
class Asker:
    """Serves one pass of the target."""

    clock: Clock
    deadline: float  # after which a drafter that is far behind its text waits for the next pass
    seconds: float = 0.0  # spent on guesses, without the backlogs

    def ask(self, asks: Sequence[Ask], costs: Costs) -> dict[Round, Guesses]:
        """The guesses of those drafters that could catch up with their texts in time."""
        try:
            backlogs = [(ask, self._catch_up(ask, PIECE // len(asks), costs)) for ask in asks]
            ready = [ask._replace(unread=unread) for ask, unread in backlogs if unread]
            started = self.clock()
            if len(ready) > 1:
                ready[0].drafter.prepare([Question(ask.drafter, ask.round.text, ask.node.path) for ask in ready])
        except EdgespecError as error:
            for ask in asks:
                ask.round.error = error
            return {}
        guesses = {ask.round: ask.round.ask(ask.drafter, ask.node) for ask in ready}
        if ready:
            seconds, width = self.clock() - started, sum(ask.unread for ask in ready)
            unchanged = costs.rebuilds.record(Shape(width, len(ready), len(ready)), seconds)
            costs.record(width, sum(len(ask.round.text) for ask in ready), unchanged)
            self.seconds += seconds * min(1, 4 * len(ready) / width)  # a longer read is a backlog too
        return guesses

    def _catch_up(self, ask: Ask, few: int, costs: Costs) -> int | None:
        """Reads until only a `few` tokens are unread, and returns how many. None if time runs out first."""
        text, unread = ask.round.text, ask.unread
        while unread > few:
            if (started := self.clock()) > self.deadline or ask.round.is_cancelled():
                return None
            if not (count := ask.drafter.read_ahead(text, PIECE)):
                return unread if unread <= PIECE else None  # only its path is left, or else its KV cache is full
            seconds = costs.rebuilds.record(Shape(count, 0, 1), self.clock() - started)
            costs.record(count, len(text) - unread + count, seconds)
            unread = max(1, unread - count)
        return unread
