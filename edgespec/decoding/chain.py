"""Drafts one chain of tokens."""

from collections.abc import Callable, Sequence

from edgespec.decoding.tree import Node
from edgespec.drafters.base import Drafter
from edgespec.sampling import Sampler

MAX_AUTO_LENGTH = 8
UNSURE = 0.4  # an automatic chain ends once the chance that all of it stands is below this


class ChainPlanner:
    """With no drafters, or a length of 0, this is plain decoding."""

    def __init__(self, drafters: Sequence[Drafter], length: int | None, is_end: Callable[[int], bool]) -> None:
        self._drafters = drafters
        self._length = length
        self._is_end = is_end

    def plan(self, text: list[int], sampler: Sampler, room: int) -> Node:
        """A draft of at most `room` tokens."""
        root = node = Node()
        chance = 1.0
        for _ in range(min(room, MAX_AUTO_LENGTH if self._length is None else self._length)):
            offers = [(drafter.guess(text, node.path, sampler), drafter.name) for drafter in self._drafters]
            if not (offers := [offer for offer in offers if offer[0].tokens]):
                break
            guesses, source = max(offers, key=lambda offer: offer[0].chances[0])
            draft_probs = guesses.draft_probs
            node = node.add(
                draft_probs.draw(sampler.draft_rng) if draft_probs else guesses.tokens[0], source, draft_probs
            )
            chance *= guesses.chances[0]
            if self._is_end(node.token) or (self._length is None and chance < UNSURE):
                break
        return root
