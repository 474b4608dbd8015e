"""Decides where a costly drafter's guess is expected to add more tokens than its time is worth."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from edgespec.decoding.round import Round
from edgespec.drafters.base import Drafter, Path
from edgespec.planner.costs import Costs, Curve
from edgespec.planner.draft_steps import DraftStep
from edgespec.planner.rebuilds import Shape
from edgespec.planner.tree_builder import Tip

LEAST_GAIN = 0.03  # tokens, of asking a drafter that knows its answer already
USUAL_BACKLOG = 6  # tokens
EXPECTED_REPLY = 128  # tokens still to come, at least, over which a drafter's catching up is spread
RUNNER_UP = 0.6  # the chance that the second guess is right where a doubtful first is not, times the hit rate
SPREAD = 0.65  # of a guess's chance around its mean, as a share of the widest that is possible


class DraftPrices(NamedTuple):
    """Of one drafter, at one point in the planning of a pass. Prices are in tokens."""

    costs: Costs
    curve: Curve  # of its steps
    rate: float  # the price of a second on that curve
    padded: int  # a width to which a step is filled up
    hit_rate: float  # how often it is right where the free drafters are not
    node: float  # the price of one more token in the target's pass


class Waiting(NamedTuple):
    """A guess that has not joined its tree yet."""

    round: Round
    path: Path
    chance: float


def tokens_to_come(round: Round) -> int:
    """A reply that has gone on for long is likely to go on for long."""
    return min(round.room, EXPECTED_REPLY + round.drafting.generated)


def steps_worth_taking(among: Sequence[tuple[Tip, Drafter]], prices: DraftPrices) -> list[DraftStep]:
    costs, curve, rate, padded, hit_rate, node_price = prices
    step_price = rate * costs.steps * curve.seconds(max(padded, len(among))) / len(among)
    break_even = (node_price + step_price) / max(0.01, min(hit_rate, 0.8))
    free, useful = [], []
    for tip, drafter in among:
        round, known = tip.tree.round, tip.tree.forecasts[tip.node].candidates
        gain = gain_of(tip.chance, known[0].chance if known else 0, hit_rate, node_price, step_price)
        if gain <= LEAST_GAIN or (unread := drafter.unread(round.text, tip.node.path)) is None:
            continue
        step = DraftStep(round, drafter, tip.node, unread, tip.chance / break_even)
        if not unread:
            free.append(step)
        elif gain > step_price / len(among):
            # Falling a few tokens behind happens again and again. A longer backlog is read once, for the reply.
            usual = min(unread, USUAL_BACKLOG)
            good_guesses_to_come = hit_rate * tokens_to_come(round)
            if costs.has_timed_reading or not drafter.reads_cheaply:  # or else it may read, so that this is timed
                gain -= rate * (curve.seconds(unread) - curve.seconds(usual)) / max(1, good_guesses_to_come)
            useful.append((gain, usual, step))
    useful.sort(key=lambda entry: -entry[0])
    gains = itertools.accumulate(gain for gain, _, _ in useful)
    widths = itertools.accumulate(usual for _, usual, _ in useful)
    profits = [0.0]
    for count, (gain, width) in enumerate(zip(gains, widths, strict=True), 1):
        seconds = curve.seconds(width := max(width, padded)) + costs.rebuilds.cost(Shape(width, count, count))
        profits.append(gain - rate * costs.steps * seconds)
    return free + [step for _, _, step in useful[: profits.index(max(profits))]]


def with_companions(steps: Sequence[DraftStep], waiting: Sequence[Waiting], prices: DraftPrices) -> list[DraftStep]:
    """Widens the steps' pass by the waiting guesses, likeliest first, whose followers are worth one more place in it.

    Where such a guess then joins its tree, its followers cost no step of their own.
    """
    _, curve, rate, _, hit_rate, node_price = prices
    widened, width = {step.round: step for step in steps}, sum(bool(step.unread) for step in steps)
    for round, path, chance in waiting:
        step = widened.get(round)
        if not step or not step.unread or len(step.companions) + 1 >= step.drafter.nodes_in_a_step:
            continue
        price = rate * (curve.seconds(width + 1) - curve.seconds(width))
        if gain_of(chance, 0, hit_rate, node_price, rate * curve.seconds(1)) <= max(price, LEAST_GAIN):
            break
        widened[round], width = step._replace(companions=(*step.companions, path)), width + 1
    return list(widened.values())


def gain_of(chance: float, known: float, hit_rate: float, price: float, step_price: float) -> float:
    """The tokens that a better guess adds, where the best guess so far is right with chance `known`."""

    def surplus(reached: float) -> float:
        """Of a node reached with this chance, and of the chain that would be drafted after it."""
        total = max(0.0, reached - price)
        while total and (following := reached * min(hit_rate, 0.8)) > price + step_price:
            total, reached = total + following - price - step_price, following
        return total

    # A drafter knows when it is sure, so its guesses are worth more than guesses of the average chance.
    right = known + (1 - known) * hit_rate
    spread = SPREAD * math.sqrt(right * (1 - right) * hit_rate)
    doubtful = right - spread
    runner_up = surplus(chance * min(doubtful, RUNNER_UP * (1 - doubtful) * hit_rate))
    better = (surplus(chance * min(1, right + spread)) + surplus(chance * doubtful) + runner_up) / 2
    return better - surplus(chance * known)
