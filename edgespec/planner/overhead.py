"""Planning takes time too: under a millisecond a round, which on a small target is more than doubtful guesses gain.

So where rounds have not been worth their planning, a lone request is planned only when a free drafter is fairly sure of
the next token, and now and then to see whether that has changed.
"""

from collections import deque
from statistics import median_low

SAMPLES = 16  # rounds, before which planning counts as free
TRIAL_SHARE = 0.003  # of the time, for rounds that are planned only to find out


class Overhead:
    """The seconds of a step outside the passes of any model."""

    def __init__(self) -> None:
        self.seconds = 0.0  # that a planned round takes more than a plain one
        self._samples = {is_planned: deque[float](maxlen=SAMPLES) for is_planned in (False, True)}
        self._count = 0

    def record(self, is_planned: bool, seconds: float) -> None:
        self._samples[is_planned].append(seconds)
        self._count += 1
        if self._count % SAMPLES == 0 and len(self._samples[True]) == SAMPLES:
            self.seconds = max(0.0, median_low(self._samples[True]) - median_low(self._samples[False] or [0.0]))
