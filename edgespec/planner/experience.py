"""What the planner has learned about one target and its drafters. It outlives a reply, and holds no text."""

from collections import defaultdict, deque
from statistics import median_low

from edgespec.planner.acceptance import Calibration, Yield
from edgespec.planner.costs import Costs, Curve

TARGET = "target"
HOPED_HIT_RATE = 0.62
HOPED_RIDE = 0.4
HOPED_PROFIT = {False: 0.08, True: 0.4}  # by whether a round has a small costly drafter
SAMPLES = 16  # rounds, before which planning counts as free
TRIAL_SHARE = 0.003  # of the time, for rounds that are planned only to find out


class Overhead:
    """The seconds of a step outside the passes of any model.

    Planning takes under a millisecond a round, which on a small target is more than doubtful guesses gain. So where
    rounds have not been worth their planning, a lone request is planned only when a free drafter is fairly sure of the
    next token, and now and then to see whether that has changed.
    """

    def __init__(self) -> None:
        self.seconds = 0.0  # that a planned round takes more than a plain one
        self._samples = {is_planned: deque[float](maxlen=SAMPLES) for is_planned in (False, True)}
        self._count = 0

    def record(self, is_planned: bool, seconds: float) -> None:
        self._samples[is_planned].append(seconds)
        self._count += 1
        if self._count % SAMPLES == 0 and len(self._samples[True]) == SAMPLES:
            self.seconds = max(0.0, median_low(self._samples[True]) - median_low(self._samples[False] or [0.0]))


class Experience:
    def __init__(self) -> None:
        self.costs: defaultdict[str, Costs] = defaultdict(Costs)  # of TARGET, and of each costly drafter
        self.overhead = Overhead()
        self.forget_acceptance()

    def forget_acceptance(self) -> None:
        self.calibration = Calibration()
        # For each costly drafter: the share of the free drafters' misses that it puts right.
        self.hit_rates: defaultdict[str, Yield] = defaultdict(lambda: Yield(HOPED_HIT_RATE))
        # For each drafter with riders: its accepted tokens for each pass that carried them.
        self.rides: defaultdict[str, Yield] = defaultdict(lambda: Yield(HOPED_RIDE))
        # The tokens that a lone request's round gains, less the price of its passes, where no drafter is sure.
        self.profits = {has_drafter: Yield(hope) for has_drafter, hope in HOPED_PROFIT.items()}
        # For each number of requests in a pass: recent tokens, and their time in passes of one token.
        self._recent: dict[int, tuple[float, float]] = {}

    def pace(self, requests: int, curve: Curve) -> float:
        """Recent tokens of that many requests for the time of a one-token pass. Never below plain decoding's."""
        plain = curve.seconds(requests) / curve.seconds(1)
        tokens, passes = self._recent.setdefault(requests, (requests, plain))
        return max(requests / plain, tokens / passes)

    def record_pass(self, requests: int, tokens: int, passes: float) -> None:
        earlier_tokens, earlier_passes = self._recent[requests]
        self._recent[requests] = 0.95 * earlier_tokens + tokens, 0.95 * earlier_passes + passes
        self.age(tokens)

    def age(self, tokens: int) -> None:
        for effort in (*self.hit_rates.values(), *self.rides.values(), *self.profits.values()):
            effort.age(tokens)
