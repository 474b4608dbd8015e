"""Grows one round's tree for the most tokens a second, from measured costs and calibrated chances.

Time is priced in tokens, at the recent rate of tokens a second. A node adds the chance of its whole path to the
round's expected tokens, so it is worth scoring if that beats the price of one more token in the pass. Likewise a
costly drafter is asked where its guess is expected to add more than its time is worth. Nodes join likeliest first.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgespec.decoding.round import Clock
from edgespec.decoding.tree import Node
from edgespec.drafters.base import Drafter, Guesses
from edgespec.planner.acceptance import Candidate
from edgespec.planner.costs import MAX_WIDTH, Curve
from edgespec.planner.experience import Experience
from edgespec.sampling.sampler import Sampler

LEAST_PRICE = 0.04  # of a node: for the Python that handles it, and because the cheapest-looking width is often luck
FALLING = 0.5  # what each node is expected to be worth, as a share of the one before
WORTH_A_PROBE = 0.65  # of its price: such a node may try a width whose cost is not trusted
USUAL_BACKLOG = 2  # tokens
EXPECTED_REPLY = 128  # tokens still to come, at least, over which a drafter's catching up is spread
SPREAD = 0.65  # of a guess's chance around its mean, as a share of the widest that is possible


@dataclass(frozen=True)
class Limits:
    """What the target can score."""

    is_end: Callable[[int], bool]
    trees: bool = True
    max_draft: int = MAX_WIDTH - 1


@dataclass
class Forecast:
    """For the position after a node."""

    candidates: list[Candidate]
    free: list[Candidate]  # what the free drafters alone would have said
    consulted: list[str]  # the costly drafters that were asked


@dataclass(frozen=True)
class Brief:
    """What the planner hands to a round."""

    drafters: Sequence[Drafter]  # the most reliable first
    experience: Experience
    limits: Limits
    clock: Clock
    generated: int  # tokens of this reply so far


class Growth:
    def __init__(self, brief: Brief, curve: Curve, text: list[int], sampler: Sampler, room: int, unread: int) -> None:
        self._brief, self._experience, self._curve = brief, brief.experience, curve
        self._text, self._sampler, self._room, self._unread = text, sampler, room, unread
        self.table = curve.table()
        self._rate = self._experience.pace / self.table[1]
        # At most twice the widest pass seen, so that a machine where width is dear is found out cheaply.
        self._max_width = min(MAX_WIDTH, unread + min(room, brief.limits.max_draft))
        self._max_planned = min(self._max_width, 2 * curve.widest)

        self._root = self._trunk_end = Node()
        self._added: list[tuple[Node, Node, float]] = []  # each node with its parent and its worth, in order
        self._frontier: list[tuple[float, int, Node, Candidate]] = []
        self._prices: dict[int, float] = {}
        self._order = itertools.count()
        self.forecasts: dict[Node, Forecast] = {}
        self.carried: list[str] = []  # drafters whose riders are in the tree
        self.drafting = 0.0  # seconds

    @property
    def _width(self) -> int:
        return self._unread + len(self._added)

    def grow(self) -> Node:
        self._expand(self._root, 1.0)
        probing = False
        while self._frontier and self._width < self._max_planned and not probing:
            negated, _, parent, candidate = heapq.heappop(self._frontier)
            chance, price, on_trunk = -negated, self._price(), parent is self._trunk_end
            # A branch that is accepted must be read again.
            worth = chance if on_trunk else chance * (1 - price) * self._brief.limits.trees
            if worth <= price:
                probing = worth >= WORTH_A_PROBE * price and not self._curve.trusts(self._width + 1)
                if not probing and chance <= price:
                    break
            if (worth > price or probing) and (node := self._add(parent, candidate, worth)) and not probing:
                self._expand(node, chance)
        if self._sampler.coupled and not probing:
            self._prune()
        for drafter in self._brief.drafters:
            self._carry_riders(drafter)
        return self._root

    def _price(self) -> float:
        """Of one more token in the pass. Cost is a staircase, so a step is shared with the nodes that will follow."""
        width, table = self._width, self.table
        if width not in self._prices:
            steps = (table[wider] - table[width] for wider in range(width + 1, self._max_planned + 1))
            shares = (step * (1 - FALLING) / (1 - FALLING**nodes) for nodes, step in enumerate(steps, 1))
            self._prices[width] = LEAST_PRICE + self._rate * min(shares, default=math.inf)
        return self._prices[width]

    def _add(self, parent: Node, candidate: Candidate, worth: float) -> Node | None:
        if candidate.draft_probs:
            node = parent.draw(candidate.draft_probs, candidate.source, self._sampler.draft_rng)
        else:
            node = None if parent.child(candidate.token) else parent.add(candidate.token, candidate.source)
        if node:
            self._added.append((node, parent, worth))
            if parent is self._trunk_end:
                self._trunk_end = node
        return node

    def _expand(self, node: Node, chance: float) -> None:
        """Asks the drafters what follows a node, which is reached with this chance."""
        if self._width >= self._max_planned or (node.path and self._brief.limits.is_end(node.token)):
            return
        drafters, merge = self._brief.drafters, self._experience.calibration.merge
        offers = {
            drafter.name: drafter.propose(self._text, node.path, self._sampler)
            for drafter in drafters
            if not drafter.size
        }
        free = merge(offers)
        forecast = self.forecasts[node] = Forecast(free, free, [])
        for drafter in drafters:
            if drafter.size and (guesses := self._consult(drafter, node, chance, forecast.candidates)):
                offers = {drafter.name: guesses, **offers}
                forecast.candidates = merge(offers)
                forecast.consulted.append(drafter.name)
        for candidate in forecast.candidates:
            if chance * candidate.chance > LEAST_PRICE:
                heapq.heappush(self._frontier, (-chance * candidate.chance, next(self._order), node, candidate))

    def _consult(self, drafter: Drafter, node: Node, chance: float, known: list[Candidate]) -> Guesses | None:
        """A costly drafter's guesses, if they are expected to be worth their time."""
        costs = self._experience.costs[drafter.name]
        curve = costs.curve(len(self._text))
        # Until it has been timed, a drafter costs what the target would at its size.
        curve, scale = (curve, 1.0) if curve else (self._curve, drafter.size)
        step = scale * curve.seconds(1)
        catch = self._experience.catches[drafter.name].value
        gain = self._gain(chance, known[0].chance if known else 0, catch, step)
        if gain <= self._rate * step or (unread := drafter.unread(self._text, node.path)) is None:
            return None
        # Falling a few tokens behind happens again and again. A longer backlog is read once, for the rest of the reply.
        usual = scale * curve.seconds(min(unread, USUAL_BACKLOG))
        backlog = scale * curve.seconds(unread) - usual
        good_guesses_to_come = catch * min(self._room, EXPECTED_REPLY + self._brief.generated)
        if gain <= self._rate * (usual + backlog / max(1, good_guesses_to_come)):
            return None

        started = self._brief.clock()
        guesses = drafter.propose(self._text, node.path, self._sampler)
        seconds = self._brief.clock() - started
        costs.record(unread, len(self._text), seconds)
        self.drafting += seconds if unread <= MAX_WIDTH else step
        return guesses

    def _gain(self, chance: float, known: float, catch: float, step: float) -> float:
        """The tokens that a better guess adds, where the best guess so far is right with chance `known`."""
        price, step_price = self._price(), self._rate * step

        def surplus(reached: float) -> float:
            """Of a node reached with this chance, and of the chain that would be drafted after it."""
            total = max(0.0, reached - price)
            while total and (following := reached * min(catch, 0.8)) > price + step_price:
                total, reached = total + following - price - step_price, following
            return total

        # A drafter knows when it is sure, so its guesses are worth more than guesses of the average chance.
        right = known + (1 - known) * catch
        spread = SPREAD * math.sqrt(right * (1 - right) * catch)
        better = (surplus(chance * min(1, right + spread)) + surplus(chance * (right - spread))) / 2
        return better - surplus(chance * known)

    def _prune(self) -> None:
        """Cuts back to the best width, where nodes ran out before a step of the staircase had paid for itself."""
        worths = itertools.accumulate((worth for _, _, worth in self._added), initial=0.0)
        profits = [worth - self._rate * self.table[self._unread + n] for n, worth in enumerate(worths)]
        for _ in range(len(self._added) - profits.index(max(profits))):
            node, parent, _ = self._added.pop()
            parent.children.remove(node)

    def _carry_riders(self, drafter: Drafter) -> None:
        paths = drafter.riders(self._text) if self._brief.limits.trees else ()
        if not paths or (wider := self._width + len(paths)) > self._max_width:
            return
        price = self._rate * (self.table[wider] - self.table[self._width]) + LEAST_PRICE * len(paths)
        if price >= self._experience.rides[drafter.name].value:
            return
        self.carried.append(drafter.name)
        nodes = {node.path: node for node in self._root.walk()}
        for path in paths:
            if path not in nodes:
                nodes[path] = nodes[path[:-1]].add(path[-1], drafter.name)
                self._added.append((nodes[path], nodes[path[:-1]], 0.0))
