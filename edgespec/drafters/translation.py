"""Turns a draft's opinion of the next text into an opinion of the target's next token.

The two cut a text in different places. So each of the draft's likely tokens is followed, as far as the draft has scored
it, until it is clear which token of the target the text begins with.
"""

import functools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from edgespec.drafters.base import Path
from edgespec.drafters.draft_runner import Row
from edgespec.llama.tokens.token_table import TokenTable
from edgespec.sampling.sampler import Mask, NoChoiceError, Ranking, favourites

UNUSUAL_SPLIT = 0.03  # the weight of a text that the target's tokenizer would not have cut where the target did
LONGEST_READING = 4  # of the draft's tokens, for one of the target's


class Vocabularies:
    """A draft's and its target's."""

    def __init__(self, draft: TokenTable, target: TokenTable) -> None:
        self.draft, self.target, self.draft_ends = draft, target, frozenset(draft.vocabulary.ends)

    @functools.cached_property
    def first_tokens(self) -> NDArray[np.intp]:
        """For each of the draft's tokens, roughly the first of the target's that spell it. -1 if there is none."""
        firsts = (self.target.longest_prefix(piece) for piece in self.draft.pieces)
        tokens = np.array([-1 if first is None else first for first in firsts], np.intp)
        tokens[list(self.draft_ends)] = self.target.vocabulary.end_of_turn
        return tokens


@dataclass
class Translation:
    """For one position. It starts from the draft's last two rows, since the text may end inside its last token."""

    vocabularies: Vocabularies
    count: int  # of the draft's tokens that are followed from each row
    last: int | None  # the target's token before the position; None where a reply begins
    end: int  # the target's token for the end of a reply
    allowed: Mask | None  # of the target's tokens
    weights: dict[int, float] = field(default_factory=dict)  # of the target's tokens
    # For a token that may yet turn out longer: its likeliest reading's weight, the draft's tokens that take the place
    # of its last one there, and the text so far.
    unfinished: dict[int, tuple[float, Path, bytes]] = field(default_factory=dict)

    def read(self, rows: list[Row], token: int) -> None:
        """`token` is the draft's last."""
        pieces, weight = self.vocabularies.draft.pieces, 1.0
        if self.last is not None and len(rows) > 1 and (pending := pieces[token]):
            tokens, probs = self._ranking(rows[0])
            weight = probs[tokens.index(token)] if token in tokens else probs[-1]
            for other, prob in zip(tokens, probs, strict=True):
                if len(pieces[other]) > len(pending) and pieces[other].startswith(pending):
                    self._begin(rows[0].children.get(other), (other,), pieces[other][len(pending) :], prob)
        for following, prob in zip(*self._allowed_ranking(rows[-1]), strict=True):
            if following in self.vocabularies.draft_ends:
                self.weights[self.end] = self.weights.get(self.end, 0) + weight * prob
            elif pieces[following]:
                self._begin(rows[-1].children.get(following), (token, following), pieces[following], weight * prob)

    def _begin(self, row: Row | None, tokens: Path, text: bytes, weight: float) -> None:
        is_usual = self.last is None or self.vocabularies.target.splits(self.last, text)
        self._follow(row, tokens, text, weight if is_usual else UNUSUAL_SPLIT * weight)

    def _follow(self, row: Row | None, tokens: Path, text: bytes, weight: float) -> None:
        """`row` is the draft's after these tokens, if it is known."""
        target = self.vocabularies.target
        if not (spelled := target.encode_open(text)):
            return
        first = spelled[0]
        if len(tokens) <= LONGEST_READING and row and (followers := target.followers(text)):
            whole = weight
            for token, prob in zip(*self._ranking(row), strict=True):
                if (piece := self.vocabularies.draft.pieces[token]) and piece[0] in followers:
                    self._follow(row.children.get(token), (*tokens, token), text + piece, whole * prob)
                    weight -= whole * prob
        elif len(tokens) <= LONGEST_READING and weight > self.unfinished.get(first, (0,))[0]:
            self.unfinished[first] = weight, tokens, text
        if weight > 0:
            self.weights[first] = self.weights.get(first, 0) + weight

    def _ranking(self, row: Row) -> Ranking:
        row.ranking = row.ranking or favourites(row.logits, self.count)
        return row.ranking

    def _allowed_ranking(self, row: Row) -> Ranking:
        if self.allowed is None:
            return self._ranking(row)
        firsts = self.vocabularies.first_tokens
        try:
            return favourites(np.where(self.allowed[firsts] & (firsts >= 0), row.logits, -np.inf), self.count)
        except NoChoiceError:
            return [], []
