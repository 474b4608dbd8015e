"""The fields that every route that generates has, and the settings that they make."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from edgespec import ChatOptions, Sampling, Speculation
from edgespec.chat.messages import parse_content
from edgespec.chat.options import NO_OPTIONS
from edgespec.chat.prompt import Prompt
from edgespec.engine.engine_request import EngineRequest
from edgespec.engine.prompt_encoder import Promptable
from edgespec.sampling.grammar import enforceable
from edgespec.server.apis.fields import Fields, check_text_parts
from edgespec.server.apis.openai_shapes import CompletionShape
from edgespec.server.apis.other_fields import is_idle
from edgespec.server.apis.sampling_fields import (
    MAX_STOPS,
    biases_of,
    grammar_of_choices,
    names_of_samplers,
    settings_of_samplers,
    stops_of,
    stops_of_tokens,
)
from edgespec.server.apis.shape import Shape
from edgespec.server.errors import ApiError
from edgespec.server.service import Service
from edgespec.settings import CodeCompletion

MAX_CHOICES = 128
RANDOM_SEEDS = (-1, 0xFFFFFFFF)  # llama.cpp's, with a sign and without
LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict")

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Limit = Annotated[int, Field(ge=-2)]  # of tokens. llama-server and Ollama say with -1 and -2 that there is none
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES, strict=False)]


class StreamOptions(Fields):
    include_usage: bool | None = None

    def takes(self, name: str, value: object) -> bool:
        return True  # how a reply is sent cannot change it


class Usage(Fields):
    include: bool | None = None


class Schema(Fields):
    harmless = ("name", "description")

    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")  # as llama-server takes it

    def to_schema(self) -> dict[str, Any] | None:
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


class StructuredOutputs(Fields):
    """vLLM's."""

    definition: dict[str, Any] | None = Field(None, alias="json")
    json_object: bool | None = None
    grammar: str | None = None
    choice: list[Any] | None = None


NO_OUTPUTS = StructuredOutputs(json=None)


class Body(Fields):
    """What all routes that generate have in common. Each API's subclass translates the rest."""

    shape_type: ClassVar[type[Shape]] = CompletionShape  # for a failure before the shape is made
    streams_by_default: ClassVar[bool] = False
    most_stops: ClassVar[int] = MAX_STOPS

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
    n_indent: Annotated[int, Field(ge=0)] | None = None
    t_max_predict_ms: float | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    # As vLLM, OpenRouter and others have them.
    max_output_tokens: Limit | None = None
    max_new_tokens: Limit | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_token_ids: Annotated[list[Any], Field(max_length=MAX_STOPS)] | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_choice: list[Any] | None = None
    cache_salt: str | None = None
    usage: Usage | None = None

    def takes(self, name: str, value: object) -> bool:
        return is_idle(name, value) or (name == "best_of" and value == self.choices)

    @property
    def choices(self) -> int:
        """For each prompt."""
        return 1

    @property
    def only_reads(self) -> bool:
        """Whether it asks for no token, but only to fill the cache or to score its prompt."""
        return False

    @property
    def streams_usage(self) -> bool:
        return bool((self.stream_options and self.stream_options.include_usage) or (self.usage and self.usage.include))

    def prompts(self, service: Service) -> Sequence[Promptable]:
        raise NotImplementedError

    def chat_options(self, service: Service) -> ChatOptions:
        return NO_OPTIONS

    def prepare(self, given: Promptable, options: ChatOptions, service: Service) -> Prompt:
        return service.engine.prepare(given, options)

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> Shape:
        raise NotImplementedError

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        """Fields of Sampling that the API has its own names or defaults for."""
        return {}

    def limits(self) -> dict[str, int]:
        return {name: limit for name, limit in vars(self).items() if name in LIMITS and limit is not None}

    def schemas(self) -> dict[str, dict[str, Any] | None]:
        """By each field that may give one."""
        outputs, any_object = self.structured_outputs or NO_OUTPUTS, {"type": "object"}
        return {
            "structured_outputs": any_object if outputs.json_object and not outputs.definition else outputs.definition,
            "response_format": self.response_format.to_schema() if self.response_format else None,
            "json_schema": self.json_schema,
            "format": self.format if isinstance(self.format, dict) else any_object if self.format else None,
        }

    def sampling(self, service: Service) -> Sampling:
        # Where a field has the name of a setting, it has its meaning, unless it is read below.
        given = {name: value for name, value in vars(self).items() if name in vars(service.sampling)}
        given |= {"seed": None, "logprobs": None}
        if not self.dry_multiplier and not service.sampling.dry_multiplier:  # idle values vary
            given = {name: value for name, value in given.items() if not name.startswith("dry_")}
        given |= {"top_k": self.top_k and max(0, self.top_k), "stop": stops_of(self.stop, "stop", self.most_stops)}
        given |= {"max_tokens": self._limit(), "grammar": self._grammar(), "json_schema": self._schema()}
        given["logit_bias"] = None if self.logit_bias is None else biases_of(self.logit_bias, service)
        given |= self.own_settings(service.sampling) | settings_of_samplers(self.samplers)
        settings = vars(service.sampling) | {name: value for name, value in given.items() if value is not None}
        if given["grammar"] or given["json_schema"] is not None:  # either replaces both of the server's
            settings |= {"grammar": given["grammar"], "json_schema": given["json_schema"]}
        if self.seed is not None:
            settings["seed"] = None if self.seed in RANDOM_SEEDS else self.seed % 2**64
        if self.stop_token_ids:
            settings["stop"] = (*settings["stop"], *stops_of_tokens(self.stop_token_ids, service))
        if self.only_reads:
            settings |= {"max_tokens": 1, "min_tokens": 0}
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
        check_text_parts(self.prediction.content, "prediction.content")
        return dataclasses.replace(defaults, prediction=parse_content(self.prediction.content, "prediction.content"))

    def _limit(self) -> int | None:
        for name in (name for name, limit in self.limits().items() if limit == 0 and not self.only_reads):
            raise ApiError(400, f"{name} must be at least 1, or -1 for no limit.", name)
        return min((limit for limit in self.limits().values() if limit > 0), default=None)

    def _grammar(self) -> str | None:
        outputs = self.structured_outputs or NO_OUTPUTS
        given = {
            "grammar": self.grammar,
            "guided_choice": grammar_of_choices(self.guided_choice, "guided_choice"),
            "structured_outputs.grammar": outputs.grammar,
            "structured_outputs.choice": grammar_of_choices(outputs.choice, "structured_outputs.choice"),
        }
        grammars = {name: grammar for name, grammar in given.items() if grammar}
        if len(set(grammars.values())) > 1:
            raise ApiError(400, f"{' and '.join(grammars)} give different grammars. Keep one.", "grammar")
        return next(iter(grammars.values()), None)

    def _schema(self) -> dict[str, Any] | None:
        given = {name: schema for name, schema in self.schemas().items() if schema is not None}
        exact = {name: schema for name, schema in given.items() if schema != {"type": "object"}} or given
        if len(set(map(json.dumps, exact.values()))) > 1:
            raise ApiError(400, f"{' and '.join(exact)} give different schemas. Keep one.", next(iter(exact)))
        return next(iter(exact.values()), None)
