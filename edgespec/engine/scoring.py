"""The log-probabilities of a prompt's own tokens.

Each pass gives a few rows of logits, which are reduced at once to a few numbers. The prefix cache has no logits, so a
cached token could not be scored. The scores of recent prompts are therefore kept too: choices that share a question
take its scores from there, and its cells from the prefix cache.
"""

import numbers
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgespec.model import CacheScope, Logits, shared_length
from edgespec.replies import Logprob, Piece
from edgespec.sampling.sampler import top_ids
from edgespec.settings import MAX_LOGPROBS, MAX_PARALLEL, check_range, check_type


@dataclass(frozen=True)
class Scoring:
    top: int = 0  # of the likeliest tokens, to give at each position
    start: int = 1  # the first token to score. Nothing comes before token 0, so that has no probability

    def __post_init__(self) -> None:
        check_type("top", self.top, numbers.Integral, "a whole number")
        check_range("`top`", self.top, 0, MAX_LOGPROBS)


def log_total(logits: Logits) -> float:
    """A logit less this is a log-probability."""
    peak = logits.max()
    return float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))


class Table:
    """A row for each token of a prompt: first the token itself, and then the likeliest."""

    def __init__(self, tokens: list[int], top: int, scope: CacheScope) -> None:
        self.tokens, self.top, self.scope = tokens, top, scope
        self.ids, self.ranks = np.zeros((len(tokens), 1 + top), np.int32), np.zeros(len(tokens), np.int32)
        self.logprobs = np.zeros((len(tokens), 1 + top), np.float64)
        self.filled = 1  # rows from the first on


class ScoreCache:
    """Of one engine, for the thread that runs its scheduler. A table serves while it is still being filled."""

    def __init__(self) -> None:
        self.tables: deque[Table] = deque(maxlen=MAX_PARALLEL)

    def fill(self, table: Table) -> None:
        """With as many rows as any other has for it."""
        fitting = (other for other in self.tables if other.top >= table.top and table.scope.may_use(other.scope))
        lengths = {other: min(other.filled, shared_length(other.tokens, table.tokens)) for other in fitting}
        if lengths and (count := lengths[source := max(lengths, key=lengths.__getitem__)]) > table.filled:
            table.ids[:count] = source.ids[:count, : 1 + table.top]
            table.logprobs[:count] = source.logprobs[:count, : 1 + table.top]
            table.ranks[:count], table.filled = source.ranks[:count], count


class PromptScores:
    """Of one request. Once all are known, they are appended to `found`."""

    def __init__(
        self, scoring: Scoring, table: Table, cache: ScoreCache, spell: Callable[[int], bytes], found: list[Logprob]
    ) -> None:
        self._start, self._table, self._cache, self._spell, self._found = scoring.start, table, cache, spell, found
        table.filled = scoring.start

    @property
    def next(self) -> int:
        """The first token that has no score yet."""
        return self._table.filled

    def recall(self) -> None:
        """Takes what other requests have scored, and lets later ones take from it."""
        if self._start == 1:
            self._cache.fill(self._table)
            if self._table not in self._cache.tables:
                self._cache.tables.append(self._table)

    def add(self, logits: Logits) -> None:
        """A row before each of the next tokens."""
        table = self._table
        for row in logits:
            token = table.tokens[index := table.filled]
            table.ids[index] = [token, *np.resize(top_ids(row, table.top) if table.top else (), table.top)]
            table.logprobs[index] = row[table.ids[index]].astype(np.float64) - log_total(row)
            table.ranks[index] = 1 + np.count_nonzero(row > row[token])
            table.filled += 1

    def finish(self) -> None:
        table, rows = self._table, slice(self._start, None)
        pieces = {token: Piece(self._spell(token)) for token in np.unique(table.ids[rows]).tolist()}
        columns = table.ids[rows].tolist(), table.logprobs[rows].tolist(), table.ranks[rows].tolist()
        for (token, *others), (own, *theirs), rank in zip(*columns, strict=True):
            likeliest = enumerate(zip(others, theirs, strict=True), 1)
            top = tuple(Logprob(other, pieces[other], logprob, rank=place) for place, (other, logprob) in likeliest)
            self._found.append(Logprob(token, pieces[token], own, top, rank))
