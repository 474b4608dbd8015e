"""Asks one costly drafter about a node of each of several requests, so that its steps share a pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from edgespec.decoding.round import Round
from edgespec.decoding.tree import Node
from edgespec.drafters.base import Drafter, Guesses, Path, Question
from edgespec.errors import EdgespecError
from edgespec.planner.costs import MAX_WIDTH, Clock, Costs
from edgespec.planner.rebuilds import Shape

PIECE = 64  # tokens of a backlog that a drafter reads at a time
MOST_STEPS = 4  # for one guess


class DraftStep(NamedTuple):
    round: Round
    drafter: Drafter  # that request's own
    node: Node
    unread: int  # tokens that the drafter must read first
    margin: float  # see Question
    companions: tuple[Path, ...] = ()  # likewise

    def question(self) -> Question:
        return Question(self.drafter, self.round.text, self.node.path, self.round.sampler, self.margin, self.companions)


@dataclass(eq=False)
class DraftStepper:
    """Serves one pass of the target."""

    clock: Clock
    deadline: float  # after which a drafter that is far behind its text waits for the next pass
    seconds: float = 0.0  # spent on guesses, without the backlogs
    all_seconds: float = 0.0

    def ask(self, steps: Sequence[DraftStep], costs: Costs, width: int = 0) -> dict[Round, Guesses]:
        """The guesses of those drafters that could catch up with their texts in time. A step may be `width` wide."""
        started = self.clock()
        guesses = self._ask(steps, costs, width)
        self.all_seconds += self.clock() - started
        return guesses

    def _ask(self, steps: Sequence[DraftStep], costs: Costs, width: int) -> dict[Round, Guesses]:
        passes: list[tuple[int, float]] = []  # of the drafter: each one's width, and when it began
        try:
            backlogs = [(step, self._catch_up(step, PIECE // len(steps), costs)) for step in steps]
            if not (ready := [step._replace(unread=unread) for step, unread in backlogs if unread is not None]):
                return {}
            questions, started = [step.question() for step in ready], self.clock()
            while len(passes) < MOST_STEPS and (taken := ready[0].drafter.prepare(questions, width)):
                passes.append((taken, started))
                started = self.clock()
        except EdgespecError as error:
            for step in steps:
                step.round.fail(step.drafter, error)
            return {}
        guesses = {step.round: step.round.ask(step.drafter, step.node) for step in ready}
        if not passes and (unread := sum(step.unread for step in ready)):
            passes.append((unread, started))  # it did its work while it guessed
        self._record(passes, ready, costs)
        return guesses

    def _record(self, passes: list[tuple[int, float]], steps: Sequence[DraftStep], costs: Costs) -> None:
        ends = [*(start for _, start in passes), self.clock()][1:]
        context = sum(step.drafter.seen(step.round.text) for step in steps)
        for (width, start), end in zip(passes, ends, strict=True):
            costs.record(width, context, costs.rebuilds.record(Shape(width, len(steps), len(steps)), end - start))
            self.seconds += (end - start) * min(1, 4 * len(steps) / width)  # a longer read is a backlog too
        costs.count_steps(len(passes))

    def _catch_up(self, step: DraftStep, few: int, costs: Costs) -> int | None:
        """Reads until only a `few` tokens are unread, and returns how many. None if time runs out first."""
        unread = step.unread
        while unread > few:
            if self.clock() > self.deadline or step.round.is_cancelled():
                return None
            if not (count := read_piece(step.drafter, step.round.text, unread, costs, self.clock)):
                return unread if unread <= PIECE else None  # only its path is left, or else its KV cache is full
            unread = max(1, unread - count)
        return unread


def read_piece(drafter: Drafter, text: list[int], unread: int, costs: Costs, clock: Clock) -> int:
    """Of a backlog of `unread` tokens. Returns its length."""
    started = clock()
    if count := drafter.read_ahead(text, PIECE):
        seconds = costs.rebuilds.record(Shape(count, 0, 1), clock() - started)
        if count > MAX_WIDTH or not drafter.reads_cheaply:  # or else steps of that width would look cheap
            costs.record(count, max(0, drafter.seen(text) - unread + count), seconds)
    return count
