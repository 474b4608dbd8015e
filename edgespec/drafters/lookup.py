"""Guesses what followed the longest earlier match of the text's end, as SAM-Decoding does."""

import itertools

from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.drafters.suffix_automaton import SuffixAutomaton
from edgespec.model import Slot, shared_length
from edgespec.sampling.sampler import Sampler

MAX_TOKENS = 32_768  # in one index, at about 500 bytes each
# It stands between texts, so that no match runs from one into the next. Like an image's cell, it is never guessed.
BREAK = -1
OVERLAP = 16  # tokens indexed again where a text leaves the last one, so that matches can span the place
CANDIDATES = 2
# The odds that a match goes on as before grow with its length, and are shared among its different followers.
ODDS_PER_TOKEN, LONGEST_THAT_COUNTS = 0.42, 32


class Index:
    """Of some texts, one after the other."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self.clear()

    def clear(self) -> None:
        self.automaton = SuffixAutomaton()
        self.text: list[int] = []  # the latest, with whose end the automaton ends

    def add(self, text: list[int]) -> None:
        shared = shared_length(self.text, text)
        new = text[shared:] if shared == len(self.text) else [BREAK, *text[max(0, shared - OVERLAP) :]]
        automaton = self.automaton
        if automaton.size + len(new) > self._max_tokens:
            # An automaton cannot drop its start. Beginning again at half the limit keeps the cost a token constant.
            automaton, new = SuffixAutomaton(), text[-(self._max_tokens // 2) :]
        self.clear()  # if this is interrupted, the automaton is half changed and must not be used
        for token in new:
            automaton.append(token)
        self.automaton, self.text = automaton, text.copy()


class Lookup(Drafter):
    """Looks in its request's own text, and in those of the requests that have left."""

    name = "lookup"

    def __init__(self, max_tokens: int = MAX_TOKENS, earlier: Index | None = None) -> None:
        self._max_tokens = max_tokens
        self._own, self._earlier = Index(max_tokens), earlier or Index(max_tokens)
        self._by_slot: dict[Slot, Lookup] = {}  # a conversation's next turn mostly gets the same slot
        self._is_new = True  # to its request

    def for_slot(self, slot: Slot) -> Drafter:
        return self._by_slot.setdefault(slot, Lookup(self._max_tokens, self._earlier))

    def release(self, text: list[int]) -> None:
        if not self._is_new:
            self._earlier.add(text)
        self._is_new = True

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if self._is_new and shared_length(self._own.text, text) < len(self._own.text):
            self._own.clear()
        if self._is_new or not path or len(text) != len(self._own.text):
            self._own.add(text)
        self._is_new = False

        automaton, earlier = self._own.automaton, self._earlier.automaton
        match = automaton.longest_match(path)
        if earlier.size and match.length < LONGEST_THAT_COUNTS:
            other = earlier.longest_match((*text[-LONGEST_THAT_COUNTS:], *path), follows_sequence=False)
            if other.length > match.length:
                automaton, match = earlier, other
        if not match.length:
            return Guesses()
        followers = automaton.followers(match.state)
        tokens = tuple(itertools.islice((token for token in reversed(followers) if token >= 0), CANDIDATES))
        odds = ODDS_PER_TOKEN * min(match.length, LONGEST_THAT_COUNTS)
        return Guesses(tokens, (odds / (1 + odds) / len(followers),) * len(tokens))

    def forget(self) -> None:
        self._earlier.clear()
        self._own.clear()
        self._by_slot.clear()
