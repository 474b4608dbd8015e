"""What the planner has learned about one target and its drafters. It outlives a reply, and holds no text."""

from collections import defaultdict

from edgespec.planner.acceptance import Calibration, Yield
from edgespec.planner.costs import Costs

TARGET = "target"
HOPED_CATCH = 0.62
HOPED_RIDE = 0.4


class Experience:
    def __init__(self) -> None:
        self.costs: defaultdict[str, Costs] = defaultdict(Costs)  # of TARGET, and of each costly drafter
        self.forget_acceptance()

    def forget_acceptance(self) -> None:
        self.calibration = Calibration()
        # For each costly drafter: the share of the free drafters' misses that it puts right.
        self.catches: defaultdict[str, Yield] = defaultdict(lambda: Yield(HOPED_CATCH))
        # For each drafter with riders: its accepted tokens for each pass that carried them.
        self.rides: defaultdict[str, Yield] = defaultdict(lambda: Yield(HOPED_RIDE))
        self._tokens = self._passes = 1.0

    @property
    def pace(self) -> float:
        """Recent tokens for each plain pass's worth of time. Plain decoding gives 1."""
        return max(1.0, self._tokens / self._passes)

    def record_round(self, tokens: int, passes: float) -> None:
        self._tokens = 0.95 * self._tokens + tokens
        self._passes = 0.95 * self._passes + passes
        for effort in (*self.catches.values(), *self.rides.values()):
            effort.age(tokens)
