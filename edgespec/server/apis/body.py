"""Reads a request's body into a prompt and settings. A field that could change the answer is honoured or refused.

Fields that can hold a long list are checked by hand, because pydantic would build an error for every bad item.
"""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from edgespec import ChatOptions, Sampling, Speculation
from edgespec.chat.messages import parse_content, parse_text
from edgespec.chat.options import NO_OPTIONS
from edgespec.chat.prompt import Prompt
from edgespec.engine.engine_request import EngineRequest
from edgespec.engine.prompt_encoder import Promptable
from edgespec.sampling.grammar import enforceable
from edgespec.server.apis.idle_fields import is_idle
from edgespec.server.apis.shape import Shape
from edgespec.server.errors import ApiError
from edgespec.server.service import Service
from edgespec.settings import SAMPLERS, CodeCompletion

MAX_BODY_BYTES = 4 << 20
MAX_CHOICES, MAX_STOPS = 128, 16

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Limit = Annotated[int, Field(ge=-2)]  # of tokens. llama-server and Ollama say with -1 and -2 that there is none
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES, strict=False)]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(Fields):
    include_usage: bool | None = None


class Schema(Fields):
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Fields):
    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")  # as llama-server takes it

    def to_schema(self) -> dict[str, Any] | None:
        for name in self.model_extra or ():
            raise ApiError(400, f"response_format.{name} is not supported. Leave it out.", "response_format")
        schema = self.json_schema.definition if self.json_schema else self.definition
        if (self.json_schema and self.type != "json_schema") or (self.type, schema is None) in (
            ("text", False),
            ("json_schema", True),
        ):
            message = "response_format has a json_schema if, and only if, that is its type."
            raise ApiError(400, message, "response_format")
        if self.json_schema and self.json_schema.strict:
            enforceable(self.json_schema.definition, "schema in `response_format`", is_strict=True)
        return {"type": "object"} if schema is None and self.type != "text" else schema


class Prediction(Fields):
    type: Literal["content"]
    content: Any


class Body(Fields):
    """What all routes that generate have in common. Each API's subclass translates the rest."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None  # any name gets the one model
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = None
    stop: Any = None
    logit_bias: Any = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    # As llama-server and Ollama have them.
    n_predict: Limit | None = None
    num_predict: Limit | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_last_n: Annotated[int, Field(ge=-1)] | None = None
    ignore_eos: bool | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Any = None
    samplers: Any = None
    cache_prompt: bool | None = None
    cache_salt: str | None = None  # as in vLLM
    n_indent: Annotated[int, Field(ge=0)] | None = None
    t_max_predict_ms: float | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None

    @property
    def choices(self) -> int:
        """For each prompt."""
        return 1

    def prompts(self, service: Service) -> Sequence[Promptable]:
        raise NotImplementedError

    def chat_options(self, defaults: ChatOptions) -> ChatOptions:
        return NO_OPTIONS

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> Shape:
        raise NotImplementedError

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        """Fields of Sampling that the API has its own names or defaults for."""
        return {}

    def limits(self) -> dict[str, int]:
        names = "max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict", "num_predict"
        return {name: limit for name, limit in vars(self).items() if name in names and limit is not None}

    def schemas(self) -> dict[str, dict[str, Any] | None]:
        """By each field that may give one."""
        return {
            "response_format": self.response_format.to_schema() if self.response_format else None,
            "json_schema": self.json_schema,
            "format": self.format if isinstance(self.format, dict) else {"type": "object"} if self.format else None,
        }

    def sampling(self, service: Service) -> Sampling:
        # Where a field has the name of a setting, it has its meaning, unless it is read below.
        given = {name: value for name, value in vars(self).items() if name in vars(service.sampling)}
        given |= {"seed": None, "logprobs": None}
        if not self.dry_multiplier and not service.sampling.dry_multiplier:  # idle values vary
            given = {name: value for name, value in given.items() if not name.startswith("dry_")}
        given |= {"top_k": self.top_k and max(0, self.top_k), "stop": stops_of(self.stop, "stop")}
        given |= {"max_tokens": self._limit(), "grammar": self.grammar or None, "json_schema": self._schema()}
        given["logit_bias"] = biases_of(self.logit_bias, service)
        given |= self.own_settings(service.sampling) | settings_of_samplers(self.samplers)
        settings = vars(service.sampling) | {name: value for name, value in given.items() if value is not None}
        if self.seed is not None:
            settings["seed"] = None if self.seed == -1 else self.seed % 2**64
        return Sampling(**settings)

    def request(self, prompt: Prompt, sampling: Sampling, service: Service) -> EngineRequest:
        milliseconds = self.t_max_predict_ms or 0
        code = CodeCompletion(
            infill="infill" in (names_of_samplers(self.samplers) or ()),
            least_indent=self.n_indent or 0,
            patience=milliseconds / 1000 if milliseconds > 0 else None,
        )
        return EngineRequest(
            prompt,
            sampling,
            self.speculation(service.speculation),
            code=code,
            cache_salt=self.cache_salt or "",
            reuses_cache=self.cache_prompt is not False,
        )

    def speculation(self, defaults: Speculation) -> Speculation:
        if not self.prediction:
            return defaults
        return dataclasses.replace(defaults, prediction=parse_content(self.prediction.content, "prediction.content"))

    def _limit(self) -> int | None:
        for name in (name for name, limit in self.limits().items() if limit == 0):
            raise ApiError(400, f"{name} must be at least 1, or -1 for no limit.", name)
        return min((limit for limit in self.limits().values() if limit > 0), default=None)

    def _schema(self) -> dict[str, Any] | None:
        given = {name: schema for name, schema in self.schemas().items() if schema is not None}
        exact = {name: schema for name, schema in given.items() if schema != {"type": "object"}} or given
        if len(set(map(json.dumps, exact.values()))) > 1:
            raise ApiError(400, f"{' and '.join(exact)} give different schemas. Keep one.", next(iter(exact)))
        return next(iter(exact.values()), None)


def names_of_samplers(given: object) -> list[str] | None:
    if given is None:
        return None
    names = given.split(";") if isinstance(given, str) else given
    if not isinstance(names, list) or names != [name for name in SAMPLERS if name in names]:
        message = f"samplers must be some of {', '.join(SAMPLERS)}, in that order. No other order is supported."
        raise ApiError(400, message, "samplers")
    return names


def settings_of_samplers(given: object) -> dict[str, Any]:
    if (names := names_of_samplers(given)) is None:
        return {}
    return {field: value for name in SAMPLERS if name not in names for field, value in SAMPLERS[name].items()}


def stops_of(given: object, name: str) -> tuple[str, ...] | None:
    stops: list[Any] = given if isinstance(given, list) else [given]
    if len(stops) > MAX_STOPS:
        raise ApiError(400, f"{name} has {len(stops):,} texts, and the limit is {MAX_STOPS}. Send fewer.", name)
    if given is not None and not all(isinstance(stop, str) and stop for stop in stops):
        raise ApiError(400, f"{name} must be a text that is not empty, or a list of those.", name)
    return None if given is None else tuple(stops)


def biases_of(given: object, service: Service) -> dict[int, float]:
    """llama-server also takes a list of pairs, a text for its tokens, and false for a ban."""
    pairs: Any = list(given.items()) if isinstance(given, dict) else [] if given is None else given
    refusal = ApiError(400, "logit_bias must map token ids to numbers from -100 to 100.", "logit_bias")
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise refusal
    biases: dict[int, float] = {}
    for key, bias in pairs:
        if bias is not False and not (type(bias) in (int, float) and -100 <= bias <= 100):
            raise refusal
        if type(key) is int or (isinstance(given, dict) and re.fullmatch("-?[0-9]{1,18}", key)):
            tokens = [int(key)]
        else:
            tokens = service.engine.tokenize(parse_text(key, "logit_bias"), "logit_bias")
        biases |= dict.fromkeys(tokens, -100 if bias is False else bias)
    return biases


SomeFields = TypeVar("SomeFields", bound=Fields)


def parse(kind: type[SomeFields], data: bytes) -> SomeFields:
    try:
        body = kind.model_validate_json(data := data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(word for word in map(str, first["loc"]) if word.isidentifier() and word not in ("str", "int"))
        raise ApiError(400, f"{place or 'The body'}: {first['msg']}.", place.partition(".")[0] or None) from error
    extra = body.model_extra or {}
    if isinstance(options := extra.get("options"), dict) and "options" not in options:  # where Ollama has its settings
        return parse(kind, json.dumps(options | json.loads(data) | {"options": None}).encode())
    for name, value in extra.items():
        if not is_idle(name, value) and not (name == "best_of" and value == getattr(body, "n", None)):
            raise ApiError(400, f"{name} is not supported. Leave it out.", name, "unsupported_parameter")
    return body
