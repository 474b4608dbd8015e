"""An index of every substring of a growing sequence, built in constant amortised time a token.

A state stands for substrings that end at the same places. Its link leads to the state of their shorter suffixes.
"""

from typing import NamedTuple

RECENCY_DEPTH = 4  # states on a chain of links whose order of followers an append refreshes


class Match(NamedTuple):
    state: int
    length: int


class SuffixAutomaton:
    def __init__(self) -> None:
        self.size = 0  # tokens indexed
        self._followers: list[dict[int, int]] = [{}]  # of each state: token to state, the latest seen last
        self._link = [-1]
        self._length = [0]  # of each state's longest substring
        self._last = 0

    def append(self, token: int) -> None:
        followers, link, length = self._followers, self._link, self._length
        state, new = self._last, self._add_state({}, 0, length[self._last] + 1)
        self._last = new
        self.size += 1
        while state >= 0 and token not in followers[state]:
            followers[state][token] = new
            state = link[state]
        if state < 0:
            return

        shorter, reached = state, followers[state][token]
        for _ in range(RECENCY_DEPTH):
            if shorter > 0:
                followers[shorter][token] = followers[shorter].pop(token)
                shorter = link[shorter]
        if length[reached] == length[state] + 1:
            link[new] = reached
            return
        # Only the shorter substrings of `reached` also end here, so they get a state of their own.
        link[new] = link[reached] = split = self._add_state(followers[reached].copy(), link[reached], length[state] + 1)
        while state >= 0 and followers[state][token] == reached:
            followers[state][token] = split
            state = link[state]

    def longest_match(self, more: tuple[int, ...], follows_sequence: bool = True) -> Match:
        """The longest suffix of a text that the sequence holds with a token after it.

        The text is `more`, after the sequence itself if it `follows_sequence`.
        """
        state = self._last if follows_sequence else 0
        length = self._length[state]
        for token in more:
            while state > 0 and token not in self._followers[state]:
                state, length = self.shorten(state)
            if token in self._followers[state]:
                state, length = self._followers[state][token], length + 1
        while state > 0 and not self._followers[state]:
            state, length = self.shorten(state)
        return Match(state, length)

    def shorten(self, state: int) -> Match:
        """The longest suffix of a state's substrings that occurs in more places."""
        return Match(self._link[state], self._length[self._link[state]])

    def followers(self, state: int) -> dict[int, int]:
        return self._followers[state]

    def _add_state(self, followers: dict[int, int], link: int, length: int) -> int:
        self._followers.append(followers)
        self._link.append(link)
        self._length.append(length)
        return len(self._link) - 1
