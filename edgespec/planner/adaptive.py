"""The automatic planner: has each round's tree grown (growth.py), and learns from what becomes of it."""

from collections.abc import Sequence

from edgespec.decoding.round import Clock, Outcome
from edgespec.decoding.tree import Node
from edgespec.drafters.base import Drafter
from edgespec.planner.allocator import Brief, Forecast, Growth, Limits
from edgespec.planner.costs import MAX_WIDTH
from edgespec.planner.experience import TARGET, Experience
from edgespec.sampling.sampler import Sampler

UNDERSTUDIES_AFTER = 4  # rounds in which no costly drafter was asked


class AutoPlanner:
    """Serves one reply."""

    def __init__(self, drafters: Sequence[Drafter], experience: Experience, limits: Limits, clock: Clock) -> None:
        self._all_drafters = drafters  # the most reliable first
        self._unassisted = 0 if any(drafter.size for drafter in drafters) else UNDERSTUDIES_AFTER  # rounds in a row
        self._experience = experience
        self._limits = limits
        self._clock = clock
        self._generated = 0
        self._growth: Growth | None = None

    @property
    def drafters(self) -> Sequence[Drafter]:
        """Those that take part in this round."""
        return [d for d in self._all_drafters if not d.is_understudy or self._unassisted >= UNDERSTUDIES_AFTER]

    def plan(self, text: list[int], sampler: Sampler, room: int, unread: int) -> Node:
        curve = self._experience.costs[TARGET].curve(len(text))
        if not curve or unread >= MAX_WIDTH:  # the first narrow passes are plain, and give the scale
            return Node()
        brief = Brief(self.drafters, self._experience, self._limits, self._clock, self._generated)
        self._growth = Growth(brief, curve, text, sampler, room, unread)
        return self._growth.grow()

    def review(self, outcome: Outcome) -> None:
        experience, growth, self._growth = self._experience, self._growth, None
        # A short first pass of a reply meets cold caches, and says little about the others.
        if self._generated or outcome.width > MAX_WIDTH:
            experience.costs[TARGET].record(outcome.width, outcome.context, outcome.seconds)
        tokens = [*(node.token for node in outcome.accepted), outcome.last]
        self._generated += len(tokens)
        if not growth:
            return
        # Every forecast on the accepted path now has its answer, also for candidates that were never scored.
        for node, token in zip([outcome.root, *outcome.accepted], tokens, strict=True):
            if forecast := growth.forecasts.get(node):
                self._learn(forecast, token)
        for drafter in self.drafters:
            if drafter.name in experience.rides:
                gained = sum(node.source == drafter.name for node in outcome.accepted)
                experience.rides[drafter.name].add(gained, drafter.name in growth.carried)
        self._unassisted = 0 if growth.drafting else self._unassisted + 1
        experience.record_round(len(tokens), (growth.drafting + growth.table[outcome.width]) / growth.table[1])

    def _learn(self, forecast: Forecast, token: int) -> None:
        self._experience.calibration.learn(forecast.candidates, token)
        if forecast.consulted:
            self._experience.calibration.learn(forecast.free, token)
        right, right_anyway = (bool(some) and some[0].token == token for some in (forecast.candidates, forecast.free))
        for name in forecast.consulted:
            self._experience.catches[name].add(right - right_anyway, not right_anyway)
