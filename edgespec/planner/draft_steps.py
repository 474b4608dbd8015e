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
MOST_STEPS = 4  # for one guess


class DraftStep(NamedTuple):
    round: Round
    drafter: Drafter  # that request's own
    node: Node
    unread: int  # tokens that the drafter must read first
    margin: float  # see Question

    def question(self) -> Question:
        return Question(self.drafter, self.round.text, self.node.path, self.round.sampler, self.margin)


@dataclass(eq=False)
class DraftStepper:
    """Serves one pass of the target."""

    clock: Clock
    deadline: float  # after which a drafter that is far behind its text waits for the next pass
    seconds: float = 0.0  # spent on guesses, without the backlogs
    all_seconds: float = 0.0

    def ask(self, asks: Sequence[DraftStep], costs: Costs, width: int = 0) -> dict[Round, Guesses]:
        """The guesses of those drafters that could catch up with their texts in time. A step may be `width` wide."""
        started = self.clock()
        guesses = self._ask(asks, costs, width)
        self.all_seconds += self.clock() - started
        return guesses

    def _ask(self, asks: Sequence[DraftStep], costs: Costs, width: int) -> dict[Round, Guesses]:
        steps: list[tuple[int, float]] = []  # each one's width, and when it began
        try:
            backlogs = [(ask, self._catch_up(ask, PIECE // len(asks), costs)) for ask in asks]
            if not (ready := [ask._replace(unread=unread) for ask, unread in backlogs if unread is not None]):
                return {}
            questions, started = [ask.question() for ask in ready], self.clock()
            while len(steps) < MOST_STEPS and (taken := ready[0].drafter.prepare(questions, width)):
                steps.append((taken, started))
                started = self.clock()
        except EdgespecError as error:
            for ask in asks:
                ask.round.fail(ask.drafter, error)
            return {}
        guesses = {ask.round: ask.round.ask(ask.drafter, ask.node) for ask in ready}
        if not steps and (unread := sum(ask.unread for ask in ready)):
            steps.append((unread, started))  # it did its work while it guessed
        self._record(steps, ready, costs)
        return guesses

    def _record(self, steps: list[tuple[int, float]], asks: Sequence[DraftStep], costs: Costs) -> None:
        ends, context = [*(start for _, start in steps), self.clock()][1:], sum(len(ask.round.text) for ask in asks)
        for (width, start), end in zip(steps, ends, strict=True):
            costs.record(width, context, costs.rebuilds.record(Shape(width, len(asks), len(asks)), end - start))
            self.seconds += (end - start) * min(1, 4 * len(asks) / width)  # a longer read is a backlog too
        costs.count_steps(len(steps))

    def _catch_up(self, ask: DraftStep, few: int, costs: Costs) -> int | None:
        """Reads until only a `few` tokens are unread, and returns how many. None if time runs out first."""
        text, unread = ask.round.text, ask.unread
        while unread > few:
            if (started := self.clock()) > self.deadline or ask.round.is_cancelled():
                return None
            if not (count := ask.drafter.read_ahead(text, PIECE)):
                return unread if unread <= PIECE else None  # only its path is left, or else its KV cache is full
            seconds = costs.rebuilds.record(Shape(count, 0, 1), self.clock() - started)
            costs.record(count, max(0, len(text) - unread + count), seconds)
            unread = max(1, unread - count)
        return unread
