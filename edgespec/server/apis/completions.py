"""OpenAI's text completions."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from edgespec import Sampling
from edgespec.chat.prompt import Prompt
from edgespec.server.apis.body import MAX_CHOICES, Body, Choices
from edgespec.server.apis.fields import with_whole_numbers
from edgespec.server.apis.infill import can_infill, infill_prompt
from edgespec.server.apis.openai_shapes import CompletionShape
from edgespec.server.apis.shape import Shape
from edgespec.server.errors import ApiError
from edgespec.server.service import Service

COMPLETION_TOKENS = 16  # OpenAI's default


class CompletionBody(Body):
    prompt: Any
    suffix: str | None = None
    n: Choices | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def choices(self) -> int:
        return self.n or 1

    def prompts(self, service: Service) -> list[str | list[int]]:
        given = with_whole_numbers(self.prompt)
        prompts = given if isinstance(given, list) and given and set(map(type, given)) <= {str, list} else [given]
        if len(prompts) * self.choices > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts may be at most {MAX_CHOICES}. Ask for fewer.", "n")
        if self.suffix:
            return [self._before_suffix(prompt, service) for prompt in prompts]
        return [prompt_of(with_whole_numbers(prompt), service) for prompt in prompts]

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        limit = (
            {} if self.limits() else {"max_tokens": defaults.max_tokens or max(COMPLETION_TOKENS, self.min_tokens or 0)}
        )
        return limit | {"logprobs": self.logprobs}

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> Shape:
        return CompletionShape(service.name, self.choices, sampling.logprobs is not None, self.streams_usage)

    def _before_suffix(self, prompt: object, service: Service) -> list[int]:
        engine = service.engine
        if not can_infill(engine):
            message = f"suffix needs a model with tokens for filling in the middle, and {service.name} has none."
            raise ApiError(400, f"{message} Leave it out, or serve a model for code.", "suffix")
        prefix, suffix = engine.tokenize(with_whole_numbers(prompt), "prompt"), engine.tokenize(self.suffix, "suffix")
        tokens, is_truncated = infill_prompt(engine, prefix, suffix)
        if is_truncated:
            engine.notify("Of a long prompt and suffix, only the text near the gap is read, as in /infill.")
        return tokens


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
