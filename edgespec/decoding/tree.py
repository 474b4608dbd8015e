"""A round's draft: a tree of tokens under the last committed one. A chain is a tree without branches."""

from dataclasses import dataclass, field

import numpy as np

from edgespec.drafters.base import Path
from edgespec.sampling.sampler import Distribution


@dataclass(eq=False)
class Node:
    path: Path = ()  # empty for the root, which stands for the last committed token
    source: str = ""  # the drafter
    draft_probs: Distribution | None = None  # what the token was drawn from; None if it was simply chosen
    children: list["Node"] = field(default_factory=list)  # in the order proposed, which is the order of verification
    row: int = 0  # of the target's logits after this node; set when the draft is scored

    @property
    def token(self) -> int:
        return self.path[-1]

    def child(self, token: int) -> "Node | None":
        return next((child for child in self.children if child.token == token), None)

    def add(self, token: int, source: str, draft_probs: Distribution | None = None) -> "Node":
        child = Node((*self.path, token), source, draft_probs)
        self.children.append(child)
        return child

    def draw(self, draft_probs: Distribution, source: str, rng: np.random.Generator) -> "Node | None":
        """Adds a child drawn from among the tokens that are not children yet, if there are any.

        It must then stay in the draft: dropping tokens after seeing them would bias the rejection rule.
        """
        left = draft_probs.without([child.token for child in self.children])
        return self.add(left.draw(rng), source, left) if left else None

    def walk(self) -> list["Node"]:
        """This node and all below it, parents first. The trunk, which is the line of first children, leads."""
        return [self, *(node for child in self.children for node in child.walk())]
