"""Fills each pass of the target with guesses, and learns from what becomes of them."""

import math
import time
from collections.abc import Sequence

from edgespec.decoding.round import Round
from edgespec.planner.allocator import Allocator
from edgespec.planner.asking import Asker
from edgespec.planner.costs import MAX_WIDTH, Clock
from edgespec.planner.experience import TARGET, Experience
from edgespec.planner.fixed import draft_chains
from edgespec.planner.growth import Forecast, Growth
from edgespec.planner.rebuilds import Shape

CATCHING_UP = 0.2  # seconds before a pass, for which drafters may read their backlogs


class Planner:
    def __init__(self, experience: Experience, clock: Clock = time.perf_counter) -> None:
        self.experience, self.clock = experience, clock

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
            drafted = draft_chains(fixed, places, Asker(self.clock, deadline if is_shared else math.inf), costs)
            plain, places = plain.with_guesses(drafted), places - drafted
        adaptive = [round for round in rounds if round.drafting.length is None and round.room]
        curve = costs[TARGET].curve(context)
        # Until a pass as narrow as this one has been timed, passes are plain, and give the scale.
        if not adaptive or not curve or curve.narrowest > plain.width or plain.width >= MAX_WIDTH:
            return None
        pace = self.experience.pace(len(rounds), curve)
        allocator = Allocator(self.experience, curve, pace, Asker(self.clock, deadline), plain, places)
        allocator.allocate([Growth(round) for round in adaptive])
        return allocator

    def time_pass(self, shape: Shape, context: int, seconds: float, is_decoding: bool) -> None:
        costs = self.experience.costs[TARGET]
        seconds = costs.rebuilds.record(shape, seconds)
        # A short pass over a prompt meets cold caches, and says little about the others.
        if is_decoding or shape.width > MAX_WIDTH:
            costs.record(shape.width, context, seconds)

    def review(self, allocator: Allocator, rounds: Sequence[Round]) -> None:
        """Once the rounds are verified."""
        for growth in allocator.growths:
            self._review_tree(growth)
        # The pace is that of the rounds alone, as if no prompt had been read beside them.
        curve, width = allocator.curve, sum(len(round.unread) + len(round.nodes) - 1 for round in rounds)
        passes = (allocator.asker.seconds + allocator.rebuild_seconds + curve.seconds(width)) / curve.seconds(1)
        self.experience.record_pass(len(rounds), sum(len(round.decided) for round in rounds), passes)

    def _review_tree(self, growth: Growth) -> None:
        round, rides = growth.round, self.experience.rides
        # Every forecast on the accepted path now has its answer, also for candidates that were never scored.
        for node, token in round.decided:
            if forecast := growth.forecasts.get(node):
                self._learn(forecast, token)
        for drafter in round.drafters:
            if drafter.name in rides:
                gained = sum(node.source == drafter.name for node, _ in round.decided)
                rides[drafter.name].add(gained, drafter.name in growth.carried)
        is_assisted = any(forecast.consulted for forecast in growth.forecasts.values())
        round.drafting.unassisted = 0 if is_assisted else round.drafting.unassisted + 1

    def _learn(self, forecast: Forecast, token: int) -> None:
        self.experience.calibration.learn(forecast.candidates, token)
        if forecast.consulted:
            self.experience.calibration.learn(forecast.free, token)
        right, right_anyway = (bool(some) and some[0].token == token for some in (forecast.candidates, forecast.free))
        for name in forecast.consulted:
            self.experience.catches[name].add(right - right_anyway, not right_anyway)
