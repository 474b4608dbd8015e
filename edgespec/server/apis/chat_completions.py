"""OpenAI's Chat Completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from edgespec import ChatOptions, Message, Sampling
from edgespec.chat.messages import parse_messages
from edgespec.chat.prompt import Prompt
from edgespec.server.apis.body import Choices, Fields
from edgespec.server.apis.chat_body import ConversationBody
from edgespec.server.apis.openai_shapes import ChatShape
from edgespec.server.errors import ApiError
from edgespec.server.service import Service


class Reasoning(Fields):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None


class ChatBody(ConversationBody):
    messages: Annotated[list[Any], Field(min_length=1)]
    n: Choices | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    # As llama-server and Ollama have them.
    reasoning_format: Literal["none", "auto", "deepseek"] | None = None
    reasoning: Reasoning | None = None
    think: bool | str | None = None
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None
    add_generation_prompt: bool | None = None

    @property
    def choices(self) -> int:
        return self.n or 1

    def prompts(self, service: Service) -> list[list[Message]]:
        return [service.begun(parse_messages(self.messages))]

    def own_options(self, defaults: ChatOptions) -> dict[str, Any]:
        reasoning = self.reasoning or Reasoning()
        return {
            "reasoning": self.think if isinstance(self.think, bool) else reasoning.enabled,
            "reasoning_effort": self.think if isinstance(self.think, str) else reasoning.effort,
            "reasoning_budget": reasoning.max_tokens,
            "continue_final_message": self._continues,
        }

    def chat_options(self, defaults: ChatOptions) -> ChatOptions:
        options = super().chat_options(defaults)
        if self.add_generation_prompt is not False:
            return options
        return replace(options, chat_template_kwargs={**options.chat_template_kwargs, "add_generation_prompt": False})

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> ChatShape:
        form, is_wanted_inline = prompts[0].form, (self.reasoning_format or service.reasoning_format) == "none"
        is_inline = is_wanted_inline and bool(form and form.keeps_reasoning_inline(sampling))
        with_usage = bool(self.stream_options and self.stream_options.include_usage)
        return ChatShape(service.name, self.choices, sampling.logprobs is not None, with_usage, is_inline)

    @property
    def _continues(self) -> bool:
        given = self.continue_final_message
        return not self.add_generation_prompt if given is None else bool(given)
