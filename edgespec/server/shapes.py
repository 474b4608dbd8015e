"""Replies in the shapes of OpenAI's two routes, whole and streamed."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from edgespec import Logprob, Reply

Json = dict[str, object]
LEAST_LOGPROB = -9999.0  # OpenAI's figure for a token that cannot come; JSON has no infinity


def usage(reply: Reply) -> Json:
    stats = reply.stats
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": len(reply.tokens),
        "total_tokens": reply.prompt_tokens + len(reply.tokens),
        "prompt_tokens_details": {"cached_tokens": reply.prompt_tokens - stats.prompt_tokens_read},
        "completion_tokens_details": {
            "accepted_prediction_tokens": stats.accepted_prediction_tokens,
            "rejected_prediction_tokens": stats.rejected_prediction_tokens,
        },
    }


def text_of(entry: Logprob) -> str:
    return entry.piece.decode(errors="backslashreplace")


class Shape(ABC):
    """Serves one reply."""

    prefix: str
    whole_object: str
    piece_object: str

    def __init__(self, model: str, with_logprobs: bool, with_usage: bool) -> None:
        """`with_usage` is for a stream; a whole reply always has it."""
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._with_logprobs, self._with_usage = with_logprobs, with_usage

    def whole(self, reply: Reply) -> Json:
        choice = self._choice(self._content(reply.text), reply.logprobs, reply.finish_reason)
        return {**self._head, "object": self.whole_object, "choices": [choice], "usage": usage(reply)}

    def opening(self) -> list[Json]:
        return []

    def piece(self, text: str, logprobs: Sequence[Logprob]) -> Json:
        return self._event([self._choice(self._delta(text), logprobs, None)])

    def closing(self, reply: Reply) -> list[Json]:
        last = self._event([self._choice(self._delta(""), (), reply.finish_reason)])
        return [last, self._event([]) | {"usage": usage(reply)}] if self._with_usage else [last]

    def _event(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.piece_object, "choices": choices} | (
            {"usage": None} if self._with_usage else {}
        )

    def _choice(self, content: Json, logprobs: Sequence[Logprob], finish_reason: str | None) -> Json:
        listed = self._logprobs(logprobs) if self._with_logprobs else None
        return {"index": 0, **content, "logprobs": listed, "finish_reason": finish_reason}

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    @abstractmethod
    def _delta(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: Sequence[Logprob]) -> Json: ...


class ChatShape(Shape):
    prefix, whole_object, piece_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        return [self._event([self._choice({"delta": {"role": "assistant", "content": ""}}, (), None)])]

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _delta(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        def fields(entry: Logprob) -> Json:
            return {"token": text_of(entry), "logprob": max(entry.logprob, LEAST_LOGPROB), "bytes": list(entry.piece)}

        return {"content": [fields(e) | {"top_logprobs": list(map(fields, e.top))} for e in entries], "refusal": None}


class CompletionShape(Shape):
    prefix, whole_object, piece_object = "cmpl", "text_completion", "text_completion"
    _offset = 0  # in the completion's text

    def _content(self, text: str) -> Json:
        return {"text": text}

    _delta = _content

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry.piece)  # the characters that begin in it
        return {
            "tokens": list(map(text_of, entries)),
            "token_logprobs": [max(entry.logprob, LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [
                {text_of(e): max(e.logprob, LEAST_LOGPROB) for e in (*entry.top, entry)} for entry in entries
            ],
            "text_offset": offsets,
        }
