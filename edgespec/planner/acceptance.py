"""Turns drafters' opinions into chances that come true, and learns from every position that the target decides."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass

from edgespec.drafters.base import Guesses
from edgespec.sampling.sampler import Distribution

LEARNING_RATE = 0.04
LEAST_DOUBT = 0.003  # no drafter is believed to be surer than this allows
# A weight on a drafter's log-odds, and a constant, to start from. Drafters mostly know the same things, so after
# the first one, a new token counts for less and a seconded token gains little.
LEADING, ADDING, SECONDING = (1.0, 0.0), (0.7, -0.8), (0.1, 0.5)

# A drafter, whether it speaks first at this position, whether it seconds the token, and whether that is its favourite.
Voice = tuple[str, bool, bool, bool]


@dataclass(slots=True)
class Candidate:
    token: int
    source: str  # the first drafter to propose it
    draft_probs: Distribution | None
    evidence: list[tuple[Voice, float]]  # with each voice's log-odds
    score: float = 0.0
    chance: float = 0.0


class Calibration:
    """A softmax over a position's candidates and "none of them", whose score is 0.

    A candidate's score adds up the weighted log-odds of the drafters that propose it. With one drafter and fresh
    weights, its own chances come out unchanged.
    """

    def __init__(self) -> None:
        self.weights: dict[Voice, tuple[float, float]] = {}

    def merge(self, offers: Mapping[str, Guesses]) -> list[Candidate]:
        """The candidates of all drafters, likeliest first. The most reliable drafter must come first."""
        candidates: dict[int, Candidate] = {}
        for name, guesses in offers.items():
            if not guesses.tokens:
                continue
            leads, doubt = not candidates, max(1 - sum(guesses.chances), LEAST_DOUBT)
            for token, chance in zip(guesses.tokens, guesses.chances, strict=True):
                if not (seconds := token in candidates):
                    candidates[token] = Candidate(token, name, guesses.draft_probs, [])
                voice, log_odds = (
                    (name, leads, seconds, token == guesses.tokens[0]),
                    math.log(max(chance, 1e-4) / doubt),
                )
                weight, constant = self._weights_of(voice)
                candidates[token].evidence.append((voice, log_odds))
                candidates[token].score += weight * log_odds + constant
        ranked = sorted(candidates.values(), key=operator.attrgetter("score"), reverse=True)
        odds = [math.exp(min(candidate.score, 50)) for candidate in ranked]
        total = 1 + sum(odds)
        for candidate, own in zip(ranked, odds, strict=True):
            candidate.chance = own / total
        return ranked

    def learn(self, candidates: list[Candidate], token: int) -> None:
        """One step of gradient descent on the log-loss, now that the target has chosen `token`."""
        for candidate in candidates:
            step = LEARNING_RATE * ((candidate.token == token) - candidate.chance)
            for voice, log_odds in candidate.evidence:
                weight, constant = self._weights_of(voice)
                self.weights[voice] = min(max(weight + 0.25 * step * log_odds, 0), 3), max(constant + 2 * step, -6)

    def _weights_of(self, voice: Voice) -> tuple[float, float]:
        _, leads, seconds, _ = voice
        return self.weights.get(voice) or (LEADING if leads else SECONDING if seconds else ADDING)


class Yield:
    """How much a costly effort gains for each try, lately.

    Old tries fade as text goes by, and the estimate drifts back toward the long-run one. So an effort that was given
    up is tried again, soon if it used to pay and ever more rarely if it never did.
    """

    FADE, SLOW_FADE = 0.975, 0.998  # for each token
    DOUBT, SLOW_DOUBT = 2.5, 5.0  # tries that the long-run estimate counts for, and that the hope does

    def __init__(self, hope: float) -> None:
        self._hope = hope
        self._gains = self._tries = self._slow_gains = self._slow_tries = 0.0

    @property
    def value(self) -> float:
        long_run = (self._slow_gains + self.SLOW_DOUBT * self._hope) / (self._slow_tries + self.SLOW_DOUBT)
        return max(0.0, (self._gains + self.DOUBT * long_run) / (self._tries + self.DOUBT))

    def add(self, gain: float, tries: float) -> None:
        self._gains += gain
        self._slow_gains += gain
        self._tries += tries
        self._slow_tries += tries

    def age(self, tokens: int) -> None:
        self._gains *= self.FADE**tokens
        self._tries *= self.FADE**tokens
        self._slow_gains *= self.SLOW_FADE**tokens
        self._slow_tries *= self.SLOW_FADE**tokens
