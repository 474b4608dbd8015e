"""llama-server's own routes that generate: /completion, and /infill for the middle of a file."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from edgespec import Chunk, Logprob, Reply, Sampling
from edgespec.chat.prompt import Prompt
from edgespec.server.apis.body import Choices
from edgespec.server.apis.completions import CompletionBody
from edgespec.server.apis.fields import check_keys, with_whole_numbers
from edgespec.server.apis.infill import can_infill, infill_prompt
from edgespec.server.apis.openai_shapes import LEAST_LOGPROB, text_of
from edgespec.server.apis.shape import Json, Shape
from edgespec.server.apis.timings import timings
from edgespec.server.errors import ApiError
from edgespec.server.service import Service

MAX_FIELDS = 64


def settings_of(sampling: Sampling, context_size: int) -> Json:
    """Under llama-server's names."""
    names = "temperature", "top_k", "top_p", "min_p", "repeat_last_n", "ignore_eos", "stop"
    names += ("repeat_penalty", "presence_penalty", "frequency_penalty")  # type: ignore[assignment]
    limit, seed = sampling.max_tokens or -1, -1 if sampling.seed is None else sampling.seed
    own = {"n_ctx": context_size, "n_predict": limit, "max_tokens": limit, "seed": seed}
    return own | {name: getattr(sampling, name) for name in names}


class LlamaBody(CompletionBody):
    n_cmpl: Choices | None = None
    n_probs: Annotated[int, Field(ge=0, le=20)] | None = None
    return_tokens: bool | None = None
    response_fields: Annotated[list[Any], Field(max_length=MAX_FIELDS)] | None = None

    @property
    def choices(self) -> int:
        return self.n_cmpl or self.n or 1

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        return {"logprobs": self.n_probs or self.logprobs or None}

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> Shape:
        if self.echo or self.prompt_logprobs is not None:
            name = "echo" if self.echo else "prompt_logprobs"
            raise ApiError(400, f"{name} is not supported here. Use /v1/completions.", name, "unsupported_parameter")
        return LlamaShape(self, service, sampling, prompts)

    @property
    def is_truncated(self) -> bool:
        return False


class EitherBody(LlamaBody):
    """/completions is llama-server's route, and also OpenAI's under an address without /v1. OpenAI's names a model."""

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        return (CompletionBody if self.model else LlamaBody).own_settings(self, defaults)

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> Shape:
        return (CompletionBody if self.model else LlamaBody).shape(self, service, sampling, prompts)


class InfillBody(LlamaBody):
    prompt: Any = ""  # what the line has before the cursor
    input_prefix: Any
    input_suffix: Any
    input_extra: list[Any] | None = None
    _is_truncated: bool = False

    @property
    def is_truncated(self) -> bool:
        return self._is_truncated

    def prompts(self, service: Service) -> list[str | list[int]]:
        engine = service.engine
        if not can_infill(engine):
            message = f"{service.name} has no tokens for filling in the middle. Serve a model for code that has."
            raise ApiError(501, message, code="not_supported")
        if self.suffix:
            raise ApiError(400, "suffix is not supported here. Give input_suffix.", "suffix")
        line = engine.tokenize(with_whole_numbers(self.prompt or ""), "prompt")
        prefix = engine.tokenize(with_whole_numbers(self.input_prefix), "input_prefix")
        suffix = engine.tokenize(with_whole_numbers(self.input_suffix), "input_suffix")
        files = [file_of(file, f"input_extra[{index}]") for index, file in enumerate(self.input_extra or ())]
        tokens, self._is_truncated = infill_prompt(engine, prefix, suffix, line, files, self._limit() or 1)
        return [tokens]


def file_of(given: object, place: str) -> tuple[str, str]:
    """Its name and its text."""
    if not isinstance(given, dict) or not {type(given.get("text")), type(given.get("filename", ""))} <= {str}:
        raise ApiError(400, f"{place} must have a text, and may have a filename.", "input_extra")
    check_keys(given, place, ("text", "filename", "time"))  # llama.vim says when it took the text
    return given.get("filename", "tmp"), given["text"]


class LlamaShape(Shape):
    def __init__(self, body: LlamaBody, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> None:
        self._body, self._service, self._sampling, self._prompts = body, service, sampling, prompts
        self._counts: Counter[int] = Counter()  # of each choice's tokens that were sent

    def whole(self, replies: Sequence[Reply]) -> Json | list[Json]:
        results = [self._result(index, reply, is_whole=True) for index, reply in enumerate(replies)]
        return results if len(results) > 1 else results[0]

    def pieces(self, index: int, chunks: Sequence[Chunk], reply: Reply, has_ended: bool) -> list[Json]:
        tokens = reply.tokens[self._counts[index] : self._counts[index] + len(chunks)]  # the reply may be ahead
        self._counts[index] += len(tokens)
        event = {"index": index, "content": "".join(chunk.text for chunk in chunks), "tokens": tokens, "stop": False}
        event |= {"tokens_predicted": self._counts[index], "tokens_evaluated": len(self._prompt(index))}
        event |= self._probabilities([chunk.logprob for chunk in chunks if chunk.logprob])
        events = [event] if chunks else []
        return events + ([self._result(index, reply, is_whole=False)] if has_ended else [])

    def _prompt(self, index: int) -> Sequence[int]:
        return self._prompts[index // self._body.choices].tokens

    def _result(self, index: int, reply: Reply, is_whole: bool) -> Json:
        body, engine, count = self._body, self._service.engine, len(reply.tokens)
        ending = "word" if reply.stop_string else "limit" if reply.finish_reason == "length" else "eos"
        result = {
            "index": index,
            "model": self._service.name,
            "content": reply.text if is_whole else "",
            "tokens": reply.tokens if is_whole and body.return_tokens else [],
            "stop": True,
            "stop_type": ending,
            "stopping_word": reply.stop_string or "",
            "has_new_line": "\n" in reply.text,
            "truncated": body.is_truncated,
            "tokens_predicted": count,
            "tokens_evaluated": reply.prompt_tokens,
            "tokens_cached": reply.prompt_tokens + count,
            "prompt": engine.decode(self._prompt(index)),
            "generation_settings": settings_of(self._sampling, engine.context_size),
            "timings": timings(reply),
        } | self._probabilities(reply.logprobs if is_whole else [])
        if not body.response_fields:
            return result
        inner = {f"{key}/{k}": v for key, part in result.items() if isinstance(part, dict) for k, v in part.items()}
        return {path: value for path, value in (result | inner).items() if path in body.response_fields}

    def _probabilities(self, entries: Sequence[Logprob]) -> Json:
        def fields(entry: Logprob) -> Json:
            logprob = max(entry.logprob, LEAST_LOGPROB)
            return {"id": entry.token, "token": text_of(entry), "bytes": list(entry.piece), "logprob": logprob}

        listed = [fields(entry) | {"top_logprobs": list(map(fields, entry.top))} for entry in entries]
        return {"completion_probabilities": listed} if listed else {}
