"""Drafts one chain of a fixed length, whatever it costs."""

from collections.abc import Callable, Sequence

from edgespec.decoding.round import Outcome
from edgespec.decoding.tree import Node
from edgespec.drafters.base import Drafter
from edgespec.sampling.sampler import Sampler


class ChainPlanner:
    """With no drafters, or a length of 0, this is plain decoding."""

    def __init__(self, drafters: Sequence[Drafter], length: int, is_end: Callable[[int], bool]) -> None:
        self.drafters = drafters
        self._length = length
        self._is_end = is_end

    def plan(self, text: list[int], sampler: Sampler, room: int, unread: int) -> Node:
        root = node = Node()
        for _ in range(min(room, self._length)):
            offers = [(drafter.propose(text, node.path, sampler), drafter.name) for drafter in self.drafters]
            if not (offers := [offer for offer in offers if offer[0].tokens]):
                break
            guesses, source = max(offers, key=lambda offer: offer[0].chances[0])
            draft_probs = guesses.draft_probs
            token = draft_probs.draw(sampler.draft_rng) if draft_probs else guesses.tokens[0]
            node = node.add(token, source, draft_probs)
            if self._is_end(token):
                break
        return root

    def review(self, outcome: Outcome) -> None:
        """It learns nothing."""
