"""Replies in the shapes of OpenAI's two routes, whole and streamed."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

from edgespec import Chunk, Logprob, Reply

Json = dict[str, object]
LEAST_LOGPROB = -9999.0  # OpenAI's figure for a token that cannot come; JSON has no infinity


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
            "accepted_prediction_tokens": sum(reply.stats.accepted_prediction_tokens for reply in replies),
            "rejected_prediction_tokens": sum(reply.stats.rejected_prediction_tokens for reply in replies),
        },
    }


def text_of(entry: Logprob) -> str:
    return entry.piece.decode(errors="backslashreplace")


class Shape(ABC):
    """Serves one response, with all its choices."""

    prefix: str
    whole_object: str
    piece_object: str

    def __init__(self, model: str, n: int, with_logprobs: bool, with_usage: bool) -> None:
        """`with_usage` is for a stream; a whole reply always has it."""
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._n, self._with_logprobs, self._with_usage = n, with_logprobs, with_usage
        self._offsets: Counter[int] = Counter()  # characters of each choice that log-probabilities have covered

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(index, self._content(reply.text), reply.logprobs, reply.finish_reason)
            for index, reply in enumerate(replies)
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage(replies, self._n)}

    def opening(self, choices: int) -> list[Json]:
        return []

    def pieces(self, index: int, chunks: Sequence[Chunk], finished: Reply | None) -> list[Json]:
        """The events for a choice's new chunks, and for its end if it has `finished`."""
        text, logprobs = "".join(chunk.text for chunk in chunks), [chunk.logprob for chunk in chunks if chunk.logprob]
        choices = [self._choice(index, self._delta(text), logprobs, None)] if text or logprobs else []
        choices += [self._choice(index, self._delta(""), (), finished.finish_reason)] if finished else []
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

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    @abstractmethod
    def _delta(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json: ...


class ChatShape(Shape):
    prefix, whole_object, piece_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, choices: int) -> list[Json]:
        role: Json = {"delta": {"role": "assistant", "content": ""}}
        return [self._event([self._choice(index, role, (), None)]) for index in range(choices)]

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _delta(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        def fields(entry: Logprob) -> Json:
            return {"token": text_of(entry), "logprob": max(entry.logprob, LEAST_LOGPROB), "bytes": list(entry.piece)}

        return {"content": [fields(e) | {"top_logprobs": list(map(fields, e.top))} for e in entries], "refusal": None}


class CompletionShape(Shape):
    prefix, whole_object, piece_object = "cmpl", "text_completion", "text_completion"

    def _content(self, text: str) -> Json:
        return {"text": text}

    _delta = _content

    def _logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry.piece)  # the characters that begin in it
        return {
            "tokens": list(map(text_of, entries)),
            "token_logprobs": [max(entry.logprob, LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [
                {text_of(e): max(e.logprob, LEAST_LOGPROB) for e in (*entry.top, entry)} for entry in entries
            ],
            "text_offset": offsets,
        }
