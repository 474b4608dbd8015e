"""OpenAI's text completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from edgespec import Logprob, Sampling
from edgespec.chat.prompt import Prompt
from edgespec.engine.engine_request import EngineRequest
from edgespec.engine.scoring import Scoring
from edgespec.server.apis.body import MAX_CHOICES, Body, Choices
from edgespec.server.apis.echo import Echo, EchoShape
from edgespec.server.apis.fields import with_whole_numbers
from edgespec.server.apis.infill import around_gap
from edgespec.server.apis.openai_shapes import CompletionShape
from edgespec.server.apis.shape import Shape
from edgespec.server.errors import ApiError
from edgespec.server.service import Service

COMPLETION_TOKENS = 16  # OpenAI's default
MAX_SCORED_ENTRIES = 1_000_000  # in the prompts of a response with several choices; each takes about 300 bytes
Alternatives = Annotated[int, Field(ge=0, le=20)]


class CompletionBody(Body):
    prompt: Any
    suffix: str | None = None
    n: Choices | None = None
    logprobs: Alternatives | None = None
    echo: bool | None = None
    prompt_logprobs: Alternatives | None = None  # vLLM's

    @property
    def choices(self) -> int:
        return self.n or 1

    @property
    def only_reads(self) -> bool:
        return 0 in self.limits().values()

    def prompts(self, service: Service) -> list[str | list[int]]:
        prompts = self._listed()
        if self.suffix and (self.echo or self.prompt_logprobs is not None):
            raise ApiError(400, "A prompt with a suffix cannot be echoed or scored. Leave one out.", "suffix")
        if len(prompts) * self.choices > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts may be at most {MAX_CHOICES}. Ask for fewer.", "n")
        if self.suffix:
            return [around_gap(service, with_whole_numbers(prompt), self.suffix) for prompt in prompts]
        return [prompt_of(with_whole_numbers(prompt), service) for prompt in prompts]

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        limit = (
            {} if self.limits() else {"max_tokens": defaults.max_tokens or max(COMPLETION_TOKENS, self.min_tokens or 0)}
        )
        return limit | {"logprobs": self.logprobs}

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> Shape:
        if not self.echo and self.prompt_logprobs is None:
            return CompletionShape(service.name, self.choices, sampling.logprobs is not None, self.streams_usage)
        if (scoring := self._scoring()) and self.choices * len(prompts) > 1:
            entries = self.choices * (scoring.top + 1) * sum(len(prompt.tokens) for prompt in prompts)
            if entries > MAX_SCORED_ENTRIES:
                message = (
                    f"The prompts would have {entries:,} log-probabilities, and the limit is {MAX_SCORED_ENTRIES:,}."
                )
                raise ApiError(400, f"{message} Send fewer at once.", "prompt")
        given = zip(self._listed(), prompts, strict=True) if self.echo else ()
        echoes = [echo_of(text, prompt, service) for text, prompt in given]
        return EchoShape(service.name, self.choices, self.logprobs, self.streams_usage, echoes, self.prompt_logprobs)

    def request(self, prompt: Prompt, sampling: Sampling, service: Service) -> EngineRequest:
        return replace(super().request(prompt, sampling, service), scoring=self._scoring(), only_reads=self.only_reads)

    def _listed(self) -> list[object]:
        given = with_whole_numbers(self.prompt)
        return given if isinstance(given, list) and given and set(map(type, given)) <= {str, list} else [given]

    def _scoring(self) -> Scoring | None:
        counts = [count for count in (self.logprobs if self.echo else None, self.prompt_logprobs) if count is not None]
        return Scoring(max(counts)) if counts else None


def echo_of(given: object, prompt: Prompt, service: Service) -> Echo:
    first = prompt.tokens[0]
    text = given if isinstance(given, str) else service.engine.decode(prompt.tokens, with_controls=True)
    return Echo(text, Logprob(first, service.engine.pieces([first], with_controls=True)[0], 0))


def prompt_of(given: object, service: Service) -> str | list[int]:
    """llama-server also takes texts among the ids."""
    kinds = set(map(type, given)) if isinstance(given, list) else {object}
    if isinstance(given, str) or (isinstance(given, list) and kinds <= {int}):
        return given
    if not isinstance(given, list) or kinds != {int, str}:
        raise ApiError(
            400, "prompt must be a text, a list of whole numbers as token ids, or a list of those.", "prompt"
        )
    start = service.engine.special_tokens.start * isinstance(given[0], str)
    return start + service.engine.tokenize(given, "prompt", parse_controls=True)
