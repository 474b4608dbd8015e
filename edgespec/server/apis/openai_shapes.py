"""Replies in the shapes of OpenAI's two completions routes, whole and streamed."""

import time
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from edgespec import Chunk, Logprob, Reply, ToolCall
from edgespec.chat.messages import call_as_json
from edgespec.server.apis.shape import Json, Reading, Shape, new_id
from edgespec.server.apis.timings import prompt_progress, timings

LEAST_LOGPROB = -9999.0  # OpenAI's figure for a token that cannot come; JSON has no infinity
ReasoningPlace = Literal["inline", "apart", "hidden"]


def usage(replies: Sequence[Reply], n: int) -> Json:
    """Each prompt has `n` replies in a row, and counts once."""
    prompt_tokens = sum(reply.prompt_tokens for reply in replies[::n])
    completion_tokens = sum(len(reply.tokens) for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": prompt_tokens - sum(reply.stats.prompt_tokens_read for reply in replies[::n])
        },
        "completion_tokens_details": {
            "reasoning_tokens": sum(reply.stats.reasoning_tokens for reply in replies),
            "accepted_prediction_tokens": sum(reply.stats.accepted_prediction_tokens for reply in replies),
            "rejected_prediction_tokens": sum(reply.stats.rejected_prediction_tokens for reply in replies),
        },
    }


def text_of(entry: Logprob) -> str:
    return entry.piece.decode(errors="backslashreplace")


def characters_in(entry: Logprob) -> int:
    """Those that begin in its piece."""
    return sum(byte & 0xC0 != 0x80 for byte in entry.piece)


class ChoicesShape(Shape):
    last_line = b"data: [DONE]\n\n"
    prefix: str
    whole_object: str
    piece_object: str

    def __init__(self, model: str, n: int, with_logprobs: bool, with_usage: bool) -> None:
        """`with_usage` is for a stream; a whole reply always has it."""
        self._head = {"id": f"{self.prefix}-{new_id()}", "created": int(time.time()), "model": model}
        self._n, self._with_logprobs, self._with_usage = n, with_logprobs, with_usage
        self._offsets: Counter[int] = Counter()  # characters of each choice that log-probabilities have covered

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(index, self._content(reply), self._entries(reply), reply.finish_reason)
            for index, reply in enumerate(replies)
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage(replies, self._n)}

    def pieces(self, index: int, chunks: Sequence[Chunk], reply: Reply, has_ended: bool) -> list[Json]:
        delta, nothing = self._delta(index, chunks), self._delta(index, ())
        logprobs = [entry for chunk in chunks for entry in self._entries(chunk)]
        choices = [self._choice(index, delta, logprobs, None)] if delta != nothing or logprobs else []
        choices += [self._choice(index, nothing, (), reply.finish_reason)] if has_ended else []
        return [self._event([choice]) for choice in choices]

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        return [self._event([]) | {"usage": usage(replies, self._n)}] if self._with_usage else []

    def _event(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.piece_object, "choices": choices} | (
            {"usage": None} if self._with_usage else {}
        )

    def _choice(self, index: int, content: Json, logprobs: Sequence[Logprob], finish_reason: str | None) -> Json:
        listed = self._logprobs(index, logprobs) if self._with_logprobs else None
        return {"index": index, **content, "logprobs": listed, "finish_reason": finish_reason}

    def _entries(self, source: Reply | Chunk) -> Sequence[Logprob]:
        if isinstance(source, Reply):
            return source.logprobs
        return [source.logprob] if source.logprob else []

    @abstractmethod
    def _content(self, reply: Reply) -> Json: ...

    @abstractmethod
    def _delta(self, index: int, chunks: Sequence[Chunk]) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json: ...


class Reports(NamedTuple):
    """What a chat's stream tells beside its text."""

    progress: bool  # of reading the prompt
    timings: bool  # in every event, and not only at the end
    sources: bool  # of its tokens


class ChatShape(ChoicesShape):
    prefix, whole_object, piece_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, model: str, n: int, with_logprobs: bool, with_usage: bool, reasoning: ReasoningPlace, reports: Reports
    ) -> None:
        super().__init__(model, n, with_logprobs, with_usage)
        self._reports, self.shows_reading = reports, reports.progress
        self._begun: set[int] = set()  # the choices whose prompts have been read
        self._is_inline, self._is_apart = reasoning == "inline", reasoning == "apart"
        self._call_ids: defaultdict[int, list[str]] = defaultdict(list)  # of each choice

    def opening(self, choices: int, first: Reply) -> list[Json]:
        role: Json = {"delta": {"role": "assistant", "content": ""}}
        return [self._event([self._choice(index, role, (), None)]) for index in range(choices)]

    def whole(self, replies: Sequence[Reply]) -> Json:
        return super().whole(replies) | {"timings": timings(replies[0])}

    def reading(self, index: int, reading: Reading, reply: Reply) -> list[Json]:
        if index in self._begun:  # a reply that was set aside is read again
            return []
        event = self._event([self._choice(index, {"delta": {}}, (), None)])
        return [event | {"prompt_progress": prompt_progress(reading, reply)}]

    def pieces(self, index: int, chunks: Sequence[Chunk], reply: Reply, has_ended: bool) -> list[Json]:
        events, read = super().pieces(index, chunks, reply, has_ended), reply.stats.prompt_tokens_read
        for event in events:
            (choice,) = event["choices"]
            if choice["finish_reason"] or self._reports.timings:
                event["timings"] = timings(reply)
            if self._reports.sources and not choice["finish_reason"]:
                parts = ((chunk.source, self._parts([chunk], [])) for chunk in chunks)
                choice["sources"] = [{"source": source, **texts} for source, texts in parts if texts]
        if self.shows_reading:
            events[:0] = self.reading(index, Reading(read, read, reply.stats.prompt_seconds), reply)
            self._begun.add(index)
        return events

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        return [event | {"timings": timings(replies[0])} for event in super().closing(replies)]

    def _entries(self, source: Reply | Chunk) -> Sequence[Logprob]:
        return super()._entries(source) if self._is_inline else source.content_logprobs

    def _content(self, reply: Reply) -> Json:
        message = {"role": "assistant", "content": None if reply.tool_calls else "", "refusal": None}
        return {"message": message | self._parts([reply], list(map(call_as_json, reply.tool_calls)))}

    def _delta(self, index: int, chunks: Sequence[Chunk]) -> Json:
        calls: list[Json] = []
        for piece in (piece for chunk in chunks for piece in chunk.tool_calls):
            if calls and piece.id == self._call_ids[index][-1]:
                calls[-1]["function"]["arguments"] += piece.arguments
            else:
                calls.append(self._call_delta(self._call_ids[index], piece))
        return {"delta": self._parts(chunks, calls)}

    def _call_delta(self, ids: list[str], piece: ToolCall) -> Json:
        """Clients join all that they are sent, so only a call's first piece has its id and name."""
        if piece.id in ids[-1:]:
            return {"index": len(ids) - 1, "function": {"arguments": piece.arguments}}
        ids.append(piece.id)
        return {"index": len(ids) - 1} | call_as_json(piece)

    def _parts(self, sources: Sequence[Reply | Chunk], calls: list[Json]) -> Json:
        parts = {
            "content": "".join(source.text if self._is_inline else source.content for source in sources),
            "reasoning_content": "".join(source.reasoning_content for source in sources) if self._is_apart else "",
            "tool_calls": calls,
        }
        return {name: part for name, part in parts.items() if part}

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        def fields(entry: Logprob) -> Json:
            return {"token": text_of(entry), "logprob": max(entry.logprob, LEAST_LOGPROB), "bytes": list(entry.piece)}

        return {"content": [fields(e) | {"top_logprobs": list(map(fields, e.top))} for e in entries], "refusal": None}


class CompletionShape(ChoicesShape):
    prefix, whole_object, piece_object = "cmpl", "text_completion", "text_completion"

    def _content(self, reply: Reply) -> Json:
        return {"text": reply.text}

    def _delta(self, index: int, chunks: Sequence[Chunk]) -> Json:
        return {"text": "".join(chunk.text for chunk in chunks)}

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += characters_in(entry)
        return {
            "tokens": list(map(text_of, entries)),
            "token_logprobs": [max(entry.logprob, LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [
                {text_of(e): max(e.logprob, LEAST_LOGPROB) for e in (*entry.top, entry)} for entry in entries
            ],
            "text_offset": offsets,
        }
