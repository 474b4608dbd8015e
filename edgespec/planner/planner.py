"""Fills each pass of the target with guesses, and learns from what becomes of them."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

from edgespec.decoding.round import Drafting, Round
from edgespec.errors import EdgespecError
from edgespec.planner.acceptance import Yield
from edgespec.planner.allocator import Allocator
from edgespec.planner.costs import MAX_WIDTH, Clock, Curve
from edgespec.planner.draft_steps import DraftStepper, read_piece
from edgespec.planner.draft_window import idle_window
from edgespec.planner.experience import TARGET, TRIAL_SHARE, Experience
from edgespec.planner.fixed import draft_chains
from edgespec.planner.rebuilds import Shape
from edgespec.planner.tree_builder import Forecast, TreeBuilder

CATCHING_UP = 0.2  # seconds before a pass, for which drafters may read their backlogs
SMALL = 0.25  # of the target's size: a drafter that is likely to pay
FAIRLY_SURE, SURE = 0.4, 0.75  # a drafter's own opinions. A sure guess is mostly the first of many


class Planner:
    def __init__(self, experience: Experience, clock: Clock = time.perf_counter) -> None:
        self.experience, self.clock = experience, clock
        self._unplanned = 0  # rounds in a row
        self._profit: Yield | None = None  # that the round being planned counts towards

    def plan(
        self, rounds: Sequence[Round], plain: Shape, context: int, places: int, is_shared: bool
    ) -> Allocator | None:
        """Grows the rounds' trees by at most `places` nodes in all.

        Without guesses, the pass has the shape `plain`, and reads `context` cells. It `is_shared` if other requests
        may be waiting for it. The result is for `review`.
        """
        deadline, costs = self.clock() + CATCHING_UP, self.experience.costs
        if fixed := [round for round in rounds if round.drafting.length]:
            # Alone, a chain never depends on the clock.
            drafted = draft_chains(fixed, places, DraftStepper(self.clock, deadline if is_shared else math.inf), costs)
            plain, places = plain.with_guesses(drafted), places - drafted
        adaptive = [round for round in rounds if round.drafting.length is None and round.room]
        curve = costs[TARGET].curve(context)
        # Until a pass as narrow as this one has been timed, passes are plain, and give the scale.
        if not adaptive or not curve or curve.narrowest > plain.width or plain.width >= MAX_WIDTH:
            return None
        self._profit = None
        if not is_shared and not self._is_worth_planning(rounds[0], curve):
            rounds[0].drafters = []  # nor do they learn from its pass
            self._unplanned += 1
            return None
        if self._unplanned:
            self.experience.age(self._unplanned)
            self._unplanned = 0
        pace = self.experience.pace(len(rounds), curve)
        allocator = Allocator(self.experience, curve, pace, DraftStepper(self.clock, deadline), plain, places)
        allocator.allocate([TreeBuilder(round) for round in adaptive])
        return allocator

    def read_while_idle(self, drafting: Drafting, text: list[int]) -> bool:
        """Has a draft or a head read one short piece of a text that a request is expected to begin with.

        Call it until it returns False, between `drafting.begin` with `follow`, and `drafting.release`. A head reads
        only if the target's slot holds the text. A later request with the same salt finds what was read.
        """
        for drafter in drafting.drafters:
            with suppress(EdgespecError):  # the request will meet it too, and report it
                if drafting.length is None and (windows := drafter.windows(text)):
                    drafter.use_window(text, idle_window(windows))
                unread = drafter.unread(text, ()) if drafter.size else None
                if unread and read_piece(drafter, text, unread, self.experience.costs[drafter.name], self.clock):
                    return True
        return False

    def time_pass(self, shape: Shape, context: int, seconds: float, is_decoding: bool) -> None:
        costs = self.experience.costs[TARGET]
        seconds = costs.rebuilds.record(shape, seconds)
        # A short pass over a prompt meets cold caches, and says little about the others.
        if is_decoding or shape.width > MAX_WIDTH:
            costs.record(shape.width, context, seconds)

    def time_step(self, allocator: Allocator | None, seconds: float) -> None:
        """Of a lone request's step, without the target's pass."""
        if allocator:
            self.experience.overhead.record(True, seconds - allocator.stepper.all_seconds)
        elif self._unplanned:
            self.experience.overhead.record(False, seconds)

    def review(self, allocator: Allocator, rounds: Sequence[Round]) -> None:
        """Once the rounds are verified."""
        if self._profit:
            self._profit.add(allocator.expected_profit(), 1)
        for tree in allocator.trees:
            self._review_tree(tree)
        # The pace is that of the rounds alone, as if no prompt had been read beside them.
        curve, width = allocator.curve, sum(len(round.unread) + len(round.nodes) - 1 for round in rounds)
        passes = (allocator.stepper.seconds + allocator.rebuild_seconds + curve.seconds(width)) / curve.seconds(1)
        self.experience.record_pass(len(rounds), sum(len(round.decided) for round in rounds), passes)

    def _is_worth_planning(self, round: Round, curve: Curve) -> bool:
        """See Overhead, in experience.py."""
        experience, plain = self.experience, curve.seconds(1)
        overhead = experience.overhead.seconds / plain
        self._profit = experience.profits[any(0 < drafter.size < SMALL for drafter in round.drafters)]
        if self._profit.value >= overhead or self._unplanned * TRIAL_SHARE >= overhead:
            return True
        self._profit = None
        # The pass changes its shape, and the next one changes it back.
        price = overhead + (curve.seconds(2) - plain + 2 * experience.costs[TARGET].rebuilds.seconds) / plain
        for drafter in round.drafters:
            if not (drafter.size or drafter.is_fallback):
                guesses = round.ask(drafter, round.root)
                if guesses.tokens and guesses.chances[0] > min(max(price, FAIRLY_SURE), SURE):
                    return True
        return False

    def _review_tree(self, tree: TreeBuilder) -> None:
        round, rides = tree.round, self.experience.rides
        # Every forecast on the accepted path now has its answer, also for candidates that were never scored.
        for node, token in round.decided:
            if forecast := tree.forecasts.get(node):
                self._learn(forecast, token)
        for drafter in round.drafters:
            if drafter.name in rides:
                gained = sum(node.source == drafter.name for node, _ in round.decided)
                rides[drafter.name].add(gained, drafter.name in tree.carried)
        is_assisted = any(forecast.consulted for forecast in tree.forecasts.values())
        round.drafting.unassisted = 0 if is_assisted else round.drafting.unassisted + 1

    def _learn(self, forecast: Forecast, token: int) -> None:
        self.experience.calibration.learn(forecast.candidates, token)
        if forecast.consulted:
            self.experience.calibration.learn(forecast.free, token)
        right, right_anyway = (bool(some) and some[0].token == token for some in (forecast.candidates, forecast.free))
        for name in forecast.consulted:
            self.experience.hit_rates[name].add(right - right_anyway, not right_anyway)
