"""Spends a pass's width on the likeliest guesses of all its requests, for the most tokens a second.

Time is priced in tokens, at the recent rate of tokens a second. A node adds the chance of its whole path to the
pass's expected tokens, so it is worth scoring if that beats the price of one more token in the pass. Likewise a
costly drafter is asked where its guess is expected to add more than its time is worth.

A pass whose shape differs from the last one's also pays for a new graph. That can make a doubtful node worth adding, or
a slightly useful one worth leaving out.

Nodes join likeliest first, in waves of at most one for each request. The drafters are then asked what follows the
nodes of a wave, which takes one step of a draft model for all of them.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from edgespec.decoding.tree import Node
from edgespec.drafters.base import Drafter
from edgespec.planner.acceptance import Candidate
from edgespec.planner.costs import MAX_WIDTH, Curve
from edgespec.planner.draft_steps import DraftStepper
from edgespec.planner.draft_window import best_window
from edgespec.planner.draft_worth import DraftPrices, Waiting, steps_worth_taking, with_companions
from edgespec.planner.experience import TARGET, Experience
from edgespec.planner.rebuilds import Shape
from edgespec.planner.tree_builder import Forecast, Tip, TreeBuilder

LEAST_PRICE = 0.04  # of a node: for the Python that handles it, and because the cheapest-looking width is often luck
FALLING = 0.5  # what each of a request's nodes is expected to be worth, as a share of the one before
SHARING = 5  # further nodes of a request, at most, that share the price of a step; later ones would add nearly nothing
WORTH_A_PROBE = 0.65  # of its price: such a node may try a width whose cost is not trusted


class Offer(NamedTuple):
    """A candidate that may join a tree. The least one is the likeliest."""

    negated_chance: float
    order: int
    parent: Tip
    candidate: Candidate


class Allocator:
    """Serves one pass, which has the shape `plain` so far and may take `places` more tokens."""

    def __init__(
        self, experience: Experience, curve: Curve, pace: float, stepper: DraftStepper, plain: Shape, places: int
    ) -> None:
        self._experience, self.curve, self.stepper, self._width = experience, curve, stepper, plain.width
        self._plain, self._rebuilds = plain, experience.costs[TARGET].rebuilds
        self.rebuild_seconds = 0.0  # that the allocated pass is expected to take
        self._rate = pace / curve.seconds(1)
        self._max_width = min(MAX_WIDTH, plain.width + places)
        self._added: list[tuple[Tip, Node]] = []  # each with its parent
        self._frontier: list[Offer] = []
        self._prices: dict[int, float] = {}
        self._order = itertools.count()
        self._is_probing = False

    def allocate(self, trees: Sequence[TreeBuilder]) -> None:
        self.trees = trees
        self._table = self.curve.table() if len(trees) == 1 else self.curve.smooth_table()
        self._hoped = self._hoped_seconds()
        self._max_width = min(self._max_width, self._width + sum(tree.places for tree in trees))
        # At most twice the widest pass seen, so that a machine where width is dear is found out cheaply.
        self._max_planned = min(self._max_width, 2 * self.curve.widest)
        wave = [Tip(tree, tree.round.root, 1.0, 1.0) for tree in trees]
        while wave and self._width < self._max_planned:
            self._forecast([tip for tip in wave if tip.tree.can_grow_after(tip.node)])
            wave = self._next_wave()
        if not self._is_probing:
            self._prune()
        for tree in trees:
            for drafter in tree.round.drafters:
                self._carry_riders(tree, drafter)
        forks = sum(max(0, len(node.children) - 1) for tree in trees for node in tree.round.root.walk())
        self.rebuild_seconds = self._rebuilds.cost(self._plain.with_guesses(self._width - self._plain.width, forks))

    def expected_profit(self) -> float:
        """The tokens that the guesses should add, less those that plain decoding would give in their time."""
        kept = sum(tip.chance for tip, parent in self._added if tip.node in parent.children)
        seconds = (
            self._table[self._width] - self._table[self._plain.width] + self.rebuild_seconds + self.stepper.seconds
        )
        return kept - seconds / self._table[1]

    def _next_wave(self) -> list[Tip]:
        wave: dict[TreeBuilder, Tip] = {}
        later = []
        while self._frontier and self._width < self._max_planned and len(wave) < len(self.trees):
            offer = heapq.heappop(self._frontier)
            tree, chance, price = offer.parent.tree, -offer.negated_chance, self._price()
            if tree in wave or (wave and chance <= price):
                later.append(offer)
                continue
            is_kept = tree.keeps_branches or offer.parent.node is tree.trunk_end  # or else it is read again
            worth = chance if is_kept else chance * (1 - price) * tree.takes_branches
            if worth > price:
                if tip := self._add(offer, worth):
                    wave[tree] = tip
            elif not wave and worth >= WORTH_A_PROBE * price and not self.curve.trusts(self._width + 1):
                self._is_probing = True
                self._add(offer, worth)
                break
            elif chance <= price:
                break
        for offer in later:
            heapq.heappush(self._frontier, offer)
        return list(wave.values())

    def _price(self) -> float:
        """Of one more token in the pass. Cost is a staircase, so a step is shared with the nodes that will follow."""
        if (width := self._width) not in self._prices:
            falling = FALLING ** (1 / len(self.trees))
            widest = min(self._max_planned, width + SHARING * len(self.trees))
            now, *wider = self._hoped[width : widest + 1]
            shares = (max(0, then - now) * (1 - falling) / (1 - falling**nodes) for nodes, then in enumerate(wider, 1))
            self._prices[width] = LEAST_PRICE + self._rate * min(shares, default=math.inf)
        return self._prices[width]

    def _hoped_seconds(self) -> list[float]:
        """Of the pass at each width. At the last one's, its trees may come to have as many leaves, and so its shape."""
        rebuild, last = self._rebuilds.seconds, self._rebuilds.last
        hoped = [seconds + rebuild for seconds in self._table]
        if last and (guesses := last.width - self._plain.width) >= 0 and last.width <= MAX_WIDTH:
            forks = min(max(0, last.leaves - self._plain.leaves), guesses)
            hoped[last.width] -= rebuild - self._rebuilds.cost(self._plain.with_guesses(guesses, forks))
        return hoped

    def _add(self, offer: Offer, worth: float) -> Tip | None:
        parent, tree = offer.parent, offer.parent.tree
        if tree.places <= 0 or not (node := tree.add(parent.node, offer.candidate)):
            return None
        self._added.append((tip := Tip(tree, node, -offer.negated_chance, min(worth, parent.worth)), parent.node))
        self._width += 1
        return tip

    def _forecast(self, tips: list[Tip]) -> None:
        """Asks the drafters what follows these nodes."""
        costly = defaultdict(list)
        for tip in tips:
            round = tip.tree.round
            offers = {drafter.name: round.ask(drafter, tip.node) for drafter in round.drafters if not drafter.size}
            free = self._experience.calibration.merge(offers)
            tip.tree.forecasts[tip.node] = Forecast(offers, free, free)
            for drafter in round.drafters:
                if drafter.size:
                    costly[drafter.name].append((tip, drafter))
        for name, among in costly.items():
            self._consult(name, among)
        for tip in tips:
            for candidate in tip.tree.forecasts[tip.node].candidates:
                if (chance := tip.chance * candidate.chance) > LEAST_PRICE:
                    heapq.heappush(self._frontier, Offer(-chance, next(self._order), tip, candidate))

    def _consult(self, name: str, among: list[tuple[Tip, Drafter]]) -> None:
        """Adds a costly drafter's guesses, where they are expected to be worth their time."""
        for tip, drafter in among:
            round = tip.tree.round
            if tip.node is round.root and (windows := drafter.windows(round.text)):
                drafter.use_window(round.text, best_window(windows, round, self._draft_prices(name, [(tip, drafter)])))
        prices = self._draft_prices(name, among)
        if not (steps := steps_worth_taking(among, prices)):
            return
        if among[0][1].nodes_in_a_step > 1:
            steps = with_companions(steps, self._waiting(), prices)
        answers = self.stepper.ask(steps, prices.costs, prices.padded)
        for tip, _ in among:
            if guesses := answers.get(tip.tree.round):
                forecast = tip.tree.forecasts[tip.node]
                forecast.offers = {name: guesses, **forecast.offers}
                forecast.candidates = self._experience.calibration.merge(forecast.offers)
                forecast.consulted.append(name)

    def _draft_prices(self, name: str, among: list[tuple[Tip, Drafter]]) -> DraftPrices:
        costs = self._experience.costs[name]
        own = costs.curve(sum(drafter.seen(tip.tree.round.text) for tip, drafter in among))
        scores_trees = among[0][1].nodes_in_a_step > 1  # and so has better uses for a wide step than padding
        padded = own.cheap_width(costs.rebuilds.seconds) if own and len(among) == 1 and not scores_trees else 0
        # Until it has been timed, a drafter costs what the target would at its size.
        curve, rate = (own, self._rate) if own else (self.curve, self._rate * among[0][1].size)
        return DraftPrices(costs, curve, rate, padded, self._experience.hit_rates[name].value, self._price())

    def _waiting(self) -> list[Waiting]:
        """The offers that are likely to join and get followers. A token that is still to be drawn is not known."""
        return [
            Waiting(parent.tree.round, (*parent.node.path, candidate.token), -negated_chance)
            for negated_chance, _, parent, candidate in sorted(self._frontier)
            if -negated_chance > self._price() and parent.tree.places > 2 and not candidate.draft_probs
        ]

    def _prune(self) -> None:
        """Cuts back to the best width, where nodes ran out before a step of the staircase had paid for itself."""
        # The rejection rule would be biased if a token were dropped after it has been seen.
        ranked = sorted((e for e in self._added if e[0].tree.round.sampler.coupled), key=lambda e: -e[0].worth)
        drawn = [entry for entry in self._added if not entry[0].tree.round.sampler.coupled]
        parents = {parent for _, parent in drawn}
        count, worth, profits = len(drawn), 0.0, [-self._price_of_pass(len(drawn), len(parents))]
        for tip, parent in ranked:
            parents.add(parent)
            count, worth = count + 1, worth + tip.worth
            profits.append(worth - self._price_of_pass(count, len(parents)))
        for tip, parent in ranked[profits.index(max(profits)) :]:
            tip.tree.remove(parent, tip.node)
            self._width -= 1

    def _price_of_pass(self, guesses: int, parents: int) -> float:
        """With that many guesses, which follow that many different nodes."""
        shape = self._plain.with_guesses(guesses, forks=guesses - parents)
        return self._rate * (self._table[shape.width] + self._rebuilds.cost(shape))

    def _carry_riders(self, tree: TreeBuilder, drafter: Drafter) -> None:
        paths = drafter.riders(tree.round.text) if tree.takes_branches else ()
        if not paths or len(paths) > tree.places or (wider := self._width + len(paths)) > self._max_width:
            return
        price = self._rate * (self._table[wider] - self._table[self._width]) + LEAST_PRICE * len(paths)
        if price >= self._experience.rides[drafter.name].value:
            return
        tree.carried.append(drafter.name)
        nodes = {node.path: node for node in tree.round.root.walk()}
        for path in paths:
            if path not in nodes:
                nodes[path] = nodes[path[:-1]].add(path[-1], drafter.name)
                self._width += 1
                tree.places -= 1
