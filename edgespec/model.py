"""What the round and the drafters need from a language model. llama/ implements it, and so does the tests' fake."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
States = NDArray[np.float32]  # hidden ones


class Branch(NamedTuple):
    """A token that is scored beside a chain, and not kept."""

    token: int
    parent: int  # the row of logits of the token that it follows


class Model(Protocol):
    vocab_size: int
    context_size: int
    tokens: list[int]  # what the cache holds
    # None if the cache can be cut anywhere. A recurrent one takes no branches, and can take back only this many
    # tokens of its last pass, or return to its checkpoint.
    max_rollback: int | None

    def feed(self, tokens: Sequence[int], outputs: int, branches: Sequence[Branch] = ()) -> Logits:
        """Appends `tokens` to the cache. Returns the logits after the last `outputs` of them, then after each branch.

        The result, one row for each, is valid until the next call.
        """

    def truncate(self, length: int) -> None:
        """Cuts the cache to `length` tokens, or to fewer if it cannot be cut there."""

    def checkpoint(self) -> None:
        """Remembers a recurrent cache as it is now, in place of its last checkpoint."""

    def expect(self, tokens: Sequence[int]) -> None:
        """Has a model that scores only part of its vocabulary score these too, until its cache is emptied."""


class Traced(Protocol):
    """A target that keeps its hidden states."""

    vocab_size: int

    def states_before_last(self, text: list[int]) -> States | None:
        """A row for each token but the last; None if it has not computed them all."""


class Head(Protocol):
    """A layer with a cache of pairs: the state at token i with token i + 1. Both calls first cut that cache."""

    def read(self, text: list[int], start: int, states: States) -> tuple[Logits, States]:
        """Reads the pairs from `start` on. Returns the logits after the text, and its own guess of the last state."""

    def step(self, pair: int, token: int, state: States) -> tuple[Logits, States]:
        """The same for one pair, with a state that it guessed."""


class ParallelHeads(Protocol):
    count: int

    def predict(self, state: States, token: int) -> Logits:
        """A row for each of the next positions, from the last token and the state before it."""


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of the longest common prefix."""
    # Comparing slices runs at C speed, and the lists mostly differ only near their ends.
    length = min(len(first), len(second))
    start = max(0, length - 64)
    if first[:start] != second[:start]:
        start = 0
    return next((index for index in range(start, length) if first[index] != second[index]), length)


def rewind(model: Model, text: list[int]) -> list[int]:
    """Cuts the cache to what it shares with `text`, and returns the rest of `text`: at least its last token."""
    model.truncate(min(shared_length(model.tokens, text), len(text) - 1))
    return text[len(model.tokens) :]
