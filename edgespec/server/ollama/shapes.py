"""Replies in Ollama's shapes: one object, or a line of JSON for each piece."""

import json
import time
from collections.abc import Sequence
from datetime import datetime, timezone

from edgespec import Chunk, Logprob, Reply
from edgespec.chat.unfinished import arguments_in
from edgespec.server.apis.arrival import Arrival
from edgespec.server.apis.openai_shapes import LEAST_LOGPROB, text_of
from edgespec.server.apis.shape import Json, Shape
from edgespec.server.errors import ApiError


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def nanoseconds(seconds: float) -> int:
    return max(1, round(1e9 * seconds))  # apps divide by it


def durations(arrival: Arrival) -> Json:
    return {"total_duration": nanoseconds(arrival.seconds_since), "load_duration": nanoseconds(arrival.loading)}


def logprob_of(entry: Logprob) -> Json:
    fields = {"token": text_of(entry), "logprob": max(entry.logprob, LEAST_LOGPROB)}
    return fields | stated(bytes=list(entry.piece), top_logprobs=list(map(logprob_of, entry.top)))


def stated(**fields: object) -> Json:
    """Ollama leaves out most fields that are empty."""
    return {name: value for name, value in fields.items() if value}


class LinesShape(Shape):
    media_type, separator, comment = "application/x-ndjson", b"\n", b""

    def __init__(self, model: str) -> None:
        self._model = model
        self._calls_sent = 0

    def whole(self, replies: Sequence[Reply]) -> Json:
        if not replies:
            return self.without_reply("load")
        return self._line(replies, self._new_calls(replies[0]), replies[0].logprobs) | self._end(replies[0])

    def without_reply(self, reason: str) -> Json:
        return self._line((), [], ()) | {"done": True, "done_reason": reason}

    def pieces(self, index: int, chunks: Sequence[Chunk], reply: Reply, has_ended: bool) -> list[Json]:
        """A call is sent once it is whole."""
        calls, logprobs = self._new_calls(reply), [chunk.logprob for chunk in chunks if chunk.logprob]
        has_news = calls or logprobs or any(chunk.content or chunk.reasoning_content for chunk in chunks)
        lines = [self._line(chunks, calls, logprobs)] if has_news else []
        return lines + ([self._line((), [], ()) | self._end(reply)] if has_ended else [])

    @staticmethod
    def refusal(error: ApiError) -> Json:
        return error.ollama_body()

    @staticmethod
    def encode(events: Sequence[Json]) -> bytes:
        return "".join(f"{json.dumps(event)}\n" for event in events).encode()

    def _said(self, content: str, thinking: str, calls: list[Json]) -> Json:
        raise NotImplementedError

    def _line(self, sources: Sequence[Reply | Chunk], calls: list[Json], logprobs: Sequence[Logprob]) -> Json:
        content, thinking = "".join(one.content for one in sources), "".join(one.reasoning_content for one in sources)
        head = {"model": self._model, "created_at": timestamp(time.time())}
        tail = {"done": False} | stated(logprobs=list(map(logprob_of, logprobs)))
        return head | self._said(content, thinking, calls) | tail

    def _new_calls(self, reply: Reply) -> list[Json]:
        numbered = list(enumerate(reply.tool_calls[self._calls_sent :], self._calls_sent))
        self._calls_sent += len(numbered)
        return [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments_in(call.arguments)}}
            for index, call in numbered
        ]

    def _end(self, reply: Reply) -> Json:
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            **durations(self.arrival),
            "prompt_eval_count": reply.prompt_tokens,
            "prompt_eval_duration": nanoseconds(reply.stats.prompt_seconds),
            "eval_count": len(reply.tokens),
            "eval_duration": nanoseconds(reply.stats.seconds),
        }


class ChatShape(LinesShape):
    def _said(self, content: str, thinking: str, calls: list[Json]) -> Json:
        return {"message": {"role": "assistant", "content": content} | stated(thinking=thinking, tool_calls=calls)}


class GenerateShape(LinesShape):
    def __init__(self, model: str, prompt: Sequence[int] | None = None) -> None:
        """With the `prompt`'s tokens, its end has a context to go on from."""
        super().__init__(model)
        self._prompt = prompt

    def _said(self, content: str, thinking: str, calls: list[Json]) -> Json:
        return {"response": content} | stated(thinking=thinking)

    def _end(self, reply: Reply) -> Json:
        return super()._end(reply) | stated(context=self._prompt and [*self._prompt, *reply.tokens])
