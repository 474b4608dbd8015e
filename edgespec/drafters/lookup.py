"""Guesses what followed the longest earlier match of the text's end, as SAM-Decoding does."""

import itertools

from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.drafters.suffix_automaton import SuffixAutomaton
from edgespec.model import shared_length
from edgespec.sampling.sampler import Sampler

MAX_TOKENS = 32_768  # remembered, at about 500 bytes each
BREAK = -1  # stands between texts, so that no match runs from one into the next
OVERLAP = 16  # tokens indexed again where a text leaves the last one, so that matches can span the place
CANDIDATES = 2
# The odds that a match goes on as before grow with its length, and are shared among its different followers.
ODDS_PER_TOKEN, LONGEST_THAT_COUNTS = 0.42, 32


class Lookup(Drafter):
    """Remembers the prompt, the conversation and earlier replies."""

    name = "lookup"

    def __init__(self, max_tokens: int = MAX_TOKENS) -> None:
        self._max_tokens = max_tokens
        self.forget()

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if not path or len(text) != len(self._text):
            self._catch_up(text)
        state, length = self._index.longest_match(path)
        if not length:
            return Guesses()
        followers = self._index.followers(state)
        tokens = tuple(itertools.islice((token for token in reversed(followers) if token != BREAK), CANDIDATES))
        odds = ODDS_PER_TOKEN * min(length, LONGEST_THAT_COUNTS)
        chance = odds / (1 + odds) / len(followers)
        return Guesses(tokens, (chance,) * len(tokens))

    def forget(self) -> None:
        self._index = SuffixAutomaton()
        self._text: list[int] = []  # the latest text, with whose end the index ends

    def _catch_up(self, text: list[int]) -> None:
        shared = shared_length(self._text, text)
        new = text[shared:] if shared == len(self._text) else [BREAK, *text[max(0, shared - OVERLAP) :]]
        if self._index.size + len(new) > self._max_tokens:
            # An automaton cannot drop its start. Beginning again at half the limit keeps the cost a token constant.
            self._index, new = SuffixAutomaton(), text[-(self._max_tokens // 2) :]
        # If this is interrupted, the index is half changed and must not be used.
        index, self._index, self._text = self._index, SuffixAutomaton(), []
        for token in new:
            index.append(token)
        self._index, self._text = index, text.copy()
