"""Chooses how much of a long text a draft model reads.

A longer window makes the draft right a little more often. It also takes longer to read, and makes each step dearer.
"""

import math
from collections.abc import Sequence

from edgespec.decoding.round import Round
from edgespec.drafters.base import Window
from edgespec.planner.draft_worth import DraftPrices, tokens_to_come

# Tokens that each good guess gains if the draft sees twice as much. It is little, because what a longer window adds is
# mostly copied text, which `lookup` finds too. See scripts/measure/draft_window.py.
DOUBLING = 0.025
AMPLE = 512  # tokens that it sees after reading while idle. More would slow its steps by about as much as it gains


def best_window(windows: Sequence[Window], round: Round, prices: DraftPrices) -> Window:
    """For the rest of the reply."""
    costs, to_come = prices.costs, tokens_to_come(round)
    reading = costs.curve(0) or prices.curve

    def profit(window: Window) -> float:
        seen = window.seen + to_come // 2  # on average
        step = costs.steps * (costs.curve(seen) or prices.curve).seconds(max(1, prices.padded))
        each_guess = DOUBLING * math.log2(seen) - prices.rate * step
        return prices.hit_rate * to_come * each_guess - prices.rate * reading.seconds(max(1, window.unread))

    return max(windows, key=profit)


def idle_window(windows: Sequence[Window]) -> Window:
    """Nobody waits, so it is ample. One that has been read stays until it is too short by half."""
    return max(windows, key=lambda window: math.log2(min(window.seen, AMPLE)) - window.unread / AMPLE)
