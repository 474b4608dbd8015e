"""A reply, and the pieces in which it arrives."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from edgespec.decoding.rounds import Counts


class Chunk(NamedTuple):
    """What one token adds to the text. That is nothing while half a character or a possible stop string is held."""

    text: str
    source: str  # the drafter that guessed the token, or "recovered", "bonus" or "plain"


@dataclass
class Reply:
    """Filled in while it is generated."""

    prompt_tokens: int
    kernels: str
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # without the end token
    finish_reason: str | None = None  # "stop" or "length"; None if it was cut short
    counts: Counts = field(default_factory=Counts)
    sources: Counter[str] = field(default_factory=Counter)  # of its tokens
    batch_invariant: bool = False
    prompt_tokens_read: int = 0  # the rest were in the cache
    prompt_seconds: float = 0.0  # until the first token
    seconds: float = 0.0  # from the first token to the last

    @property
    def tokens_per_second(self) -> float:
        return (len(self.tokens) - 1) / self.seconds if self.seconds else 0.0

    @property
    def prompt_tokens_per_second(self) -> float:
        return self.prompt_tokens_read / self.prompt_seconds if self.prompt_seconds else 0.0
