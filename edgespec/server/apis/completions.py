"""OpenAI's text completions."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from edgespec import Sampling
from edgespec.chat.prompt import Prompt
from edgespec.server.apis.body import Body, Choices
from edgespec.server.apis.openai_shapes import CompletionShape
from edgespec.server.apis.shape import Shape
from edgespec.server.errors import ApiError
from edgespec.server.service import Service

COMPLETION_TOKENS = 16  # OpenAI's default


class CompletionBody(Body):
    prompt: Any
    n: Choices | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def choices(self) -> int:
        return self.n or 1

    def prompts(self, service: Service) -> list[str | list[int]]:
        is_one = not isinstance(self.prompt, list) or not self.prompt or int in map(type, self.prompt)
        return [prompt_of(given, service) for given in ([self.prompt] if is_one else self.prompt)]

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        limit = {} if self.limits() else {"max_tokens": defaults.max_tokens or COMPLETION_TOKENS}
        return limit | {"logprobs": self.logprobs}

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> Shape:
        with_usage = bool(self.stream_options and self.stream_options.include_usage)
        return CompletionShape(service.name, self.choices, sampling.logprobs is not None, with_usage)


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
