"""Looks the reply up in a text that it is expected to resemble, such as the file that is being edited.

Where several places match equally, `lookup` takes the latest. Here the reply walks through the text, so the next one
is taken.
"""

from collections import defaultdict
from typing import NamedTuple

from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.sampling.sampler import Sampler

ODDS_PER_TOKEN, LONGEST_THAT_COUNTS = 1.0, 32
ODDS_WITHOUT_MATCH = 0.4  # that the reply takes the text up again where it left it
SURE = 3  # matching tokens, after which the reply is taken to have reached a place


class Alignment(NamedTuple):
    matches: dict[int, int]  # for places in the prediction, how many tokens before them equal the reply's last
    reached: int  # the last place that it was sure of

    def best(self) -> int:
        return min(
            self.matches,
            key=lambda at: (-self.matches[at], at < self.reached, abs(at - self.reached)),
            default=self.reached,
        )


class Prediction(Drafter):
    """Serves one reply."""

    name = "prediction"

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        for place, token in enumerate(tokens):
            self._places[token].append(place)
        self._read = 0  # tokens of the reply
        self._after: dict[Path, Alignment] = {(): Alignment({0: 1}, 0)}  # those tokens, and then each path

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        if new := text[sampler.prompt_length + self._read :]:
            for token in new:
                self._after = {(): self._step(self._after[()], token)}
            self._read += len(new)
        alignment = self._align(path)
        if (place := alignment.best()) >= len(self._tokens):
            return Guesses()
        odds = ODDS_PER_TOKEN * min(alignment.matches.get(place, 0), LONGEST_THAT_COUNTS) or ODDS_WITHOUT_MATCH
        return Guesses((self._tokens[place],), (odds / (1 + odds),))

    def _align(self, path: Path) -> Alignment:
        if path not in self._after:
            self._after[path] = self._step(self._align(path[:-1]), path[-1])
        return self._after[path]

    def _step(self, before: Alignment, token: int) -> Alignment:
        matches = {place + 1: before.matches.get(place, 0) + 1 for place in self._places[token]}
        after = Alignment(matches, before.reached)
        return Alignment(matches, best) if matches.get(best := after.best(), 0) >= SURE else after


def count_kept(prediction: list[int], reply: list[int]) -> int:
    """The length of their longest common subsequence, with a bit for each place in the prediction."""
    places = dict.fromkeys(reply, 0)
    for place, token in enumerate(prediction):
        if token in places:
            places[token] |= 1 << place
    unmatched = everywhere = (1 << len(prediction)) - 1
    for token in reply:
        matches = unmatched & places[token]
        unmatched = ((unmatched + matches) | (unmatched - matches)) & everywhere
    return len(prediction) - unmatched.bit_count()
