"""Reads a request's body into a prompt and settings. A field that could change the answer is honoured or refused.

Fields that can hold a long list are checked by hand, because pydantic would build an error for every bad item.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from edgespec import EdgespecError, Message, Sampling, Speculation
from edgespec.chat.messages import parse_content, parse_messages
from edgespec.server.errors import ApiError

# These are for OpenAI's billing, caches and records.
WITHOUT_EFFECT = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# What is not supported may still be sent with a value that asks for nothing.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **{"best_of": (1,), "echo": (False,), "suffix": ("",), "modalities": (["text"],)},
    **{"tools": ([],), "functions": ([],), "tool_choice": ("none", "auto"), "function_call": ("none", "auto")},
}
MAX_BODY_BYTES = 4 << 20
MAX_CHOICES, MAX_STOPS = 128, 16
COMPLETION_TOKENS = 16  # OpenAI's default for a text completion

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(Fields):
    include_usage: bool | None = None


class Schema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def to_schema(self) -> dict[str, Any] | None:
        for name in self.model_extra or ():
            raise ApiError(400, f"response_format.{name} is not supported. Leave it out.", "response_format")
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ApiError(
                400, "response_format has a json_schema if, and only if, that is its type.", "response_format"
            )
        return self.json_schema.definition if self.json_schema else {"type": "object"} if self.type != "text" else None


class Prediction(Fields):
    type: Literal["content"]
    content: Any


class Body(Fields):
    model_config = ConfigDict(extra="allow")

    model: str | None = None  # any name gets the one model
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = None
    stop: Any = None
    logit_bias: Any = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES, strict=False)] | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    # As llama-server has them.
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Share | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    grammar: str | None = None

    def prompts(self) -> Sequence[str | list[int] | list[Message]]:
        raise NotImplementedError

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        """Those that the two routes name differently."""
        raise NotImplementedError

    def sampling(self, defaults: Sampling) -> Sampling:
        same = "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repeat_penalty"
        given = {name: getattr(self, name) for name in (*same, "grammar")} | self.own_settings(defaults)
        given["seed"] = None if self.seed is None else self.seed % 2**64
        given["stop"], given["logit_bias"] = stops_of(self.stop), biases_of(self.logit_bias)
        given["json_schema"] = self.response_format.to_schema() if self.response_format else None
        return dataclasses.replace(defaults, **{name: value for name, value in given.items() if value is not None})

    def speculation(self, defaults: Speculation) -> Speculation:
        if not self.prediction:
            return defaults
        return dataclasses.replace(defaults, prediction=parse_content(self.prediction.content, "The prediction"))


class ChatBody(Body):
    messages: Annotated[list[Any], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    def prompts(self) -> list[list[Message]]:
        try:
            return [parse_messages(self.messages)]
        except EdgespecError as error:
            raise ApiError(400, str(error), "messages") from error

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        limit = min(filter(None, (self.max_completion_tokens, self.max_tokens)), default=None)
        return {"max_tokens": limit, "logprobs": (self.top_logprobs or 0) if self.logprobs else None}


class CompletionBody(Body):
    prompt: Any
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    def prompts(self) -> list[str | list[int]]:
        def is_prompt(given: object) -> bool:
            return isinstance(given, str) or (isinstance(given, list) and all(type(item) is int for item in given))

        if is_prompt(self.prompt):
            return [self.prompt]
        if not isinstance(self.prompt, list) or not all(map(is_prompt, self.prompt)):
            raise ApiError(
                400, "prompt must be a text, a list of whole numbers as token ids, or a list of those.", "prompt"
            )
        return self.prompt

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens or defaults.max_tokens or COMPLETION_TOKENS, "logprobs": self.logprobs}


def stops_of(given: object) -> tuple[str, ...] | None:
    stops: list[Any] = given if isinstance(given, list) else [given]
    if len(stops) > MAX_STOPS:
        raise ApiError(400, f"stop has {len(stops):,} texts, and the limit is {MAX_STOPS}. Send fewer.", "stop")
    if given is not None and not all(isinstance(stop, str) and stop for stop in stops):
        raise ApiError(400, "stop must be a text that is not empty, or a list of those.", "stop")
    return None if given is None else tuple(stops)


def biases_of(given: object) -> dict[int, float]:
    def is_bias(token: str, bias: object) -> bool:
        is_number = isinstance(bias, int | float) and not isinstance(bias, bool) and -100 <= bias <= 100
        return is_number and bool(re.fullmatch("[0-9]{1,9}", token))

    given = {} if given is None else given
    if not isinstance(given, dict) or not all(is_bias(*entry) for entry in given.items()):
        raise ApiError(400, "logit_bias must map token ids to numbers from -100 to 100.", "logit_bias")
    return {int(token): bias for token, bias in given.items()}


SomeBody = TypeVar("SomeBody", bound=Body)


def parse(kind: type[SomeBody], data: bytes) -> SomeBody:
    try:
        body = kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(word for word in map(str, first["loc"]) if word.isidentifier() and word not in ("str", "int"))
        raise ApiError(400, f"{place or 'The body'}: {first['msg']}.", place.partition(".")[0] or None) from error
    for name, value in (body.model_extra or {}).items():
        asks_nothing = value is None or (name == "best_of" and value == body.n)
        if not asks_nothing and name not in WITHOUT_EFFECT and value not in NEUTRAL.get(name, ()):
            raise ApiError(400, f"{name} is not supported. Leave it out.", name, "unsupported_parameter")
    return body
