"""What the round and the drafters need from a language model. llama/ implements it, and so does the tests' fake."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Model(Protocol):
    vocab_size: int
    context_size: int
    tokens: list[int]  # what the cache holds

    def feed(self, tokens: Sequence[int], outputs: int) -> Logits:
        """Appends `tokens` to the cache, and returns the logits after each of the last `outputs` of them.

        The result, of shape [outputs, vocab_size], is valid until the next call.
        """

    def truncate(self, length: int) -> None:
        """Cuts the cache to at most `length` tokens. A cache that cannot be cut there is emptied."""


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
