"""One request's tree while the allocator grows it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from edgespec.decoding.round import Round
from edgespec.decoding.tree import Node
from edgespec.drafters.base import Guesses
from edgespec.planner.acceptance import Candidate

MAX_TREE = 16  # tokens of one request in a pass, its unread ones included


@dataclass
class Forecast:
    """For the position after a node."""

    offers: dict[str, Guesses]  # by drafter, the most reliable first
    candidates: list[Candidate]
    free: list[Candidate]  # what the free drafters alone would have said
    consulted: list[str] = field(default_factory=list)  # the costly drafters that were asked


class TreeBuilder:
    def __init__(self, round: Round) -> None:
        cache = round.slot.model.cache
        self.round, self.takes_branches = round, cache.can_fork
        self.keeps_branches = round.slot.model.batch_invariant
        self.places = min(round.room, cache.max_rollback or MAX_TREE - len(round.unread))  # that it may still fill
        self.trunk_end = round.root
        self.forecasts: dict[Node, Forecast] = {}
        self.carried: list[str] = []  # drafters whose riders are in the tree

    def add(self, parent: Node, candidate: Candidate) -> Node | None:
        if candidate.draft_probs:
            node = parent.draw(candidate.draft_probs, candidate.source, self.round.sampler.draft_rng)
        else:
            node = None if parent.child(candidate.token) else parent.add(candidate.token, candidate.source)
        if node:
            self.places -= 1
            if parent is self.trunk_end:
                self.trunk_end = node
        return node

    def remove(self, parent: Node, node: Node) -> None:
        parent.children.remove(node)
        self.places += 1

    def can_grow_after(self, node: Node) -> bool:
        return self.places > 0 and not (node.path and self.round.drafting.is_end(node.token))


class Tip(NamedTuple):
    """A node whose followers have not been guessed yet."""

    tree: TreeBuilder
    node: Node
    chance: float  # that the target reaches it
    worth: float  # in tokens; never more than its parent's
