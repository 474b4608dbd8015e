"""How replies look in an API's response, whole and as a stream of events."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from edgespec import Chunk, Reply, ToolCall
from edgespec.server.apis.arrival import Arrival
from edgespec.server.errors import ApiError

Json = dict[str, Any]


def new_id() -> str:
    return secrets.token_hex(12)


def cached_tokens(reply: Reply) -> int:
    return reply.prompt_tokens - reply.stats.prompt_tokens_read


class Reading(NamedTuple):
    """How far a prompt has been read."""

    done: int
    total: int  # without the tokens that were in the cache
    seconds: float


class Shape(ABC):
    """Serves one response, with all its choices."""

    media_type = "text/event-stream; charset=utf-8"  # of a stream
    separator = b"\n\n"  # that ends each of its events
    comment = b": ping\n\n"  # which clients pass over. Empty if its format has none
    last_line = b""  # of a stream that did not fail
    shows_reading = False  # whether its stream tells how far a prompt has been read
    arrival: Arrival  # of its request. The web layer sets it

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json | list[Json]: ...

    def opening(self, choices: int, first: Reply) -> list[Json]:
        return []

    def reading(self, index: int, reading: Reading, reply: Reply) -> list[Json]:
        return []

    @abstractmethod
    def pieces(self, index: int, chunks: Sequence[Chunk], reply: Reply, has_ended: bool) -> list[Json]:
        """The events for a choice's new chunks, and for its end."""

    def ping(self) -> list[Json]:
        """Events that say nothing new, for clients that do not count a comment as a sign of life."""
        return []

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        return []

    def failure(self, error: ApiError) -> list[Json]:
        return [self.refusal(error)]

    @staticmethod
    def refusal(error: ApiError) -> Json:
        """The event that ends a stream before it has had any other."""
        return error.body()

    @staticmethod
    def encode(events: Sequence[Json]) -> bytes:
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


@dataclass
class Block:
    kind: str  # reasoning, text or call
    text: str = ""  # of a call, its arguments
    call: ToolCall = ToolCall("", "", "")  # noqa: RUF009 - it is frozen
    is_whole: bool = True  # or else a limit cut it off
    id: str = field(default_factory=new_id)


def blocks_of(source: Reply | Chunk) -> Iterator[Block]:
    if source.reasoning_content:
        yield Block("reasoning", source.reasoning_content)
    if source.content:
        yield Block("text", source.content)
    yield from (Block("call", call.arguments, call) for call in source.tool_calls)


class BlockShape(Shape):
    """For an API whose one reply is a list of blocks. In a stream each is begun, continued and ended in turn."""

    def __init__(self, only_reads: bool) -> None:
        self.blocks: list[Block] = []
        self.only_reads = only_reads

    def whole(self, replies: Sequence[Reply]) -> Json:
        if not self.only_reads:
            self.blocks = list(blocks_of(replies[0])) or [Block("text")]
            self._judge_last(replies[0])
        return self.response(replies[0])

    def pieces(self, index: int, chunks: Sequence[Chunk], reply: Reply, has_ended: bool) -> list[Json]:
        if self.only_reads:
            return []
        events: list[Json] = []
        for piece in (piece for chunk in chunks for piece in blocks_of(chunk)):
            if not self.blocks or (self.blocks[-1].kind, self.blocks[-1].call.id) != (piece.kind, piece.call.id):
                events += self._begin(Block(piece.kind, call=piece.call))
            self.blocks[-1].text += piece.text
            events += self.continued(self.blocks[-1], piece.text) if piece.text else []
        if has_ended:
            events += [] if self.blocks else self._begin(Block("text"))
            self._judge_last(reply)
            events += self.ended(self.blocks[-1])
        return events

    def output_tokens(self, reply: Reply) -> int:
        return 0 if self.only_reads else len(reply.tokens)

    @staticmethod
    def encode(events: Sequence[Json]) -> bytes:
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()

    @abstractmethod
    def response(self, reply: Reply) -> Json:
        """With all its blocks."""

    @abstractmethod
    def begun(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def continued(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def ended(self, block: Block) -> list[Json]: ...

    def _judge_last(self, reply: Reply) -> None:
        last, finished = self.blocks[-1], [call.id for call in reply.tool_calls]
        if last.kind == "call":
            last.is_whole = last.call.id in finished
        else:  # a text is whole once a call has begun after it
            last.is_whole = reply.finish_reason != "length" or (reply.has_cut_call and bool(last.text))

    def _begin(self, block: Block) -> list[Json]:
        events = self.ended(self.blocks[-1]) if self.blocks else []
        self.blocks.append(block)
        return events + self.begun(block)
