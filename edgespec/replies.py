"""A reply, its statistics, and the pieces in which it arrives."""

import math
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from edgespec.message import Message, ToolCall

# The target's own token closes each round: after a refused draft, after one that was all accepted, or without any.
RECOVERED, BONUS, PLAIN = "recovered", "bonus", "plain"


class Piece(bytes):
    """A token's bytes. `dataclasses.asdict` copies them with deepcopy, and so gets numbers, which JSON can hold."""

    def __deepcopy__(self, _memo: object) -> list[int]:
        return list(self)


class Counts(Counter[str]):
    """`dataclasses.asdict` rebuilds a dictionary from a generator of its items, and a Counter would count those."""

    def __init__(self, given: Any = None, /, **named: int) -> None:  # noqa: ANN401 - whatever a Counter takes
        super().__init__(dict(given) if isinstance(given, Generator) else given, **named)


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability in the target's own eyes: before bias, penalties, constraints and temperature."""

    token: int
    piece: bytes  # its text, which may be part of a character
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at its position, best first
    rank: int | None = None  # of a prompt's token, among all at its position. The likeliest has 1

    def __deepcopy__(self, _memo: object) -> "Logprob":
        return self  # it cannot change, and its piece stays bytes


@dataclass(frozen=True)
class Score:
    """How likely the model finds a text."""

    logprobs: tuple[Logprob, ...]  # of its tokens. The very first of a prompt has none, since nothing precedes it
    tokens_read: int = 0  # the rest were in the cache

    @property
    def logprob(self) -> float:
        """Of the whole text."""
        return math.fsum(entry.logprob for entry in self.logprobs)

    @property
    def perplexity(self) -> float:
        """NaN if no token has a probability."""
        return math.exp(-self.logprob / len(self.logprobs)) if self.logprobs else math.nan


@dataclass(frozen=True)
class Chunk:
    """What one token adds to the text. That is nothing while half a character or a possible stop string is held."""

    text: str
    source: str  # the drafter that guessed the token, or "recovered", "bonus" or "plain"
    logprob: Logprob | None = None  # if Sampling.logprobs is set
    # The same reply, taken apart. These may lag behind the text while a mark could be beginning.
    content: str = ""
    reasoning_content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # each with the next piece of its arguments
    content_logprobs: tuple[Logprob, ...] = ()  # of the tokens that wrote `content`

    @property
    def ends_round(self) -> bool:
        """If not, more chunks follow at once."""
        return self.source in (RECOVERED, BONUS, PLAIN)


@dataclass
class Stats:
    rounds: int = 0  # passes of the target
    drafted: int = 0  # tokens that were guessed and scored
    accepted: int = 0
    sources: Counter[str] = field(default_factory=Counts)  # of the reply's tokens
    kernels: str = "stock"  # or the instruction set of ours
    batch_invariant: bool = False  # whether speculation was sure to leave the text as it is
    prompt_tokens_read: int = 0  # the rest were in the cache
    prompt_seconds: float = 0.0  # until the first token
    seconds: float = 0.0  # from the first token to the last
    accepted_prediction_tokens: int = 0  # of Speculation.prediction, that the finished reply has
    rejected_prediction_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def tokens_per_second(self) -> float:
        return (self.sources.total() - 1) / self.seconds if self.seconds else 0.0

    @property
    def prompt_tokens_per_second(self) -> float:
        return self.prompt_tokens_read / self.prompt_seconds if self.prompt_seconds else 0.0


@dataclass
class Reply:
    """Filled in while it is generated."""

    prompt_tokens: int
    text: str = ""  # with any reasoning between its marks; with tools or a schema, the answer alone
    tokens: list[int] = field(default_factory=list)  # without the end token
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"; None if it was cut short
    logprobs: list[Logprob] = field(default_factory=list)  # one for each token, if Sampling.logprobs is set
    stats: Stats = field(default_factory=Stats)
    content: str = ""  # the answer
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # that are whole
    stop_string: str | None = None  # that ended it
    content_logprobs: list[Logprob] = field(default_factory=list)  # those of `logprobs` whose tokens wrote `content`
    has_cut_call: bool = False  # whether a limit ended it inside a call, which `tool_calls` then lacks
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # if the prompt was to be scored
    end_logprob: Logprob | None = None  # of the end token, if one came and Sampling.logprobs is set

    def __post_init__(self) -> None:
        self.parsed: Any = None  # under a schema, the finished answer as an object. No field, so `asdict` stays JSON

    @property
    def message(self) -> Message:
        """To add to the conversation."""
        calls = tuple(self.tool_calls)
        return Message("assistant", self.content, reasoning_content=self.reasoning_content, tool_calls=calls)
