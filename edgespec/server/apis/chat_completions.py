"""OpenAI's Chat Completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from edgespec import ChatOptions, Message, Sampling
from edgespec.chat.messages import parse_messages
from edgespec.chat.prompt import Prompt
from edgespec.server.apis.body import Choices
from edgespec.server.apis.chat_body import ConversationBody, Verbosity
from edgespec.server.apis.fields import Fields, check_keys, check_text_parts, validated
from edgespec.server.apis.openai_shapes import ChatShape, ReasoningPlace, Reports
from edgespec.server.errors import ApiError
from edgespec.server.service import Service

PREFILL_KEYS = ("prefix", "partial")  # with which DeepSeek, Mistral and Moonshot mark a message to be continued
# Where Ollama, OpenRouter and LiteLLM keep a message's reasoning: as a text, or as a list of parts.
REASONING_KEYS = (
    "reasoning_content",
    "reasoning",
    "thinking",
    "reasoning_text",
    "reasoning_details",
    "thinking_blocks",
)
PASSED_KEYS = ("role", "content", "images", "name", "tool_calls", "tool_call_id")
MESSAGE_KEYS = (*PASSED_KEYS, "refusal", *REASONING_KEYS, *PREFILL_KEYS)
# What clients keep of a reply beside its text, or say again of a result.
RECORD_KEYS = (
    *("parsed", "model", "usage", "timings", "finish_reason", "logprobs", "done", "tool_name", "type", "weight"),
    *("response_metadata", "usage_metadata", "uuid", "key", "message_id", "time", "date", "created", "createdAt"),
)
CALL_KEYS = ("type", "function", "name", "arguments", "parsed_arguments")


class Reasoning(Fields):
    """OpenRouter's."""

    harmless = ("summary",)

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    exclude: bool | None = None


class Thinking(Fields):
    """DeepSeek's, which others share."""

    type: Literal["enabled", "adaptive", "auto", "disabled"] = "enabled"
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    clear_thinking: bool | None = None  # a variable of GLM's template


class ChatBody(ConversationBody):
    may_hold_images = ("messages",)

    messages: Annotated[list[Any], Field(min_length=1)]
    n: Choices | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    verbosity: Verbosity | None = None
    # As other servers have them.
    reasoning_format: Literal["none", "raw", "auto", "deepseek", "parsed", "hidden"] | None = None
    include_reasoning: bool | None = None
    separate_reasoning: bool | None = None
    reasoning: Reasoning | None = None
    thinking: Any = None
    think: bool | str | None = None
    add_generation_prompt: bool | None = None
    return_progress: bool | None = None
    timings_per_token: bool | None = None
    # Our own.
    return_sources: bool | None = None

    @property
    def choices(self) -> int:
        return self.n or 1

    def prompts(self, service: Service) -> list[list[Message]]:
        items = [in_openais_form(item, f"messages[{index}]") for index, item in enumerate(self.messages)]
        return [service.begun(parse_messages(items))]

    def own_options(self, defaults: ChatOptions) -> dict[str, Any]:
        reasoning, thinking = self.reasoning or Reasoning(), self._thinking()
        switches = self.think, thinking and thinking.type != "disabled", reasoning.enabled
        budget = thinking.budget_tokens if thinking and reasoning.max_tokens is None else reasoning.max_tokens
        return {
            "reasoning": next((switch for switch in switches if isinstance(switch, bool)), None),
            "reasoning_effort": self.think if isinstance(self.think, str) else reasoning.effort,
            "reasoning_budget": budget,
            "continue_final_message": self._continues(),
        }

    def own_variables(self) -> dict[str, Any]:
        return {"verbosity": self.verbosity, "clear_thinking": (self._thinking() or Thinking()).clear_thinking}

    def chat_options(self, service: Service) -> ChatOptions:
        options = super().chat_options(service)
        if self.add_generation_prompt is not False:
            return options
        return replace(options, chat_template_kwargs={**options.chat_template_kwargs, "add_generation_prompt": False})

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> ChatShape:
        form, place = prompts[0].form, self._reasoning_place(service.reasoning_format)
        if place == "inline" and not (form and form.keeps_reasoning_inline(sampling)):
            place = "apart"
        if self.return_sources and not self.stream:
            raise ApiError(400, "return_sources needs stream to be true.", "return_sources")
        reports = Reports(bool(self.return_progress), bool(self.timings_per_token), bool(self.return_sources))
        return ChatShape(service.name, self.choices, sampling.logprobs is not None, self.streams_usage, place, reports)

    def _reasoning_place(self, default: str) -> ReasoningPlace:
        format, is_excluded = self.reasoning_format, self.reasoning and self.reasoning.exclude
        if format == "hidden" or self.include_reasoning is False or is_excluded:
            return "hidden"
        if not format and (is_apart := self.include_reasoning or self.separate_reasoning) is not None:
            return "apart" if is_apart else "inline"
        return "inline" if (format or default) in ("none", "raw") else "apart"

    def _thinking(self) -> Thinking | None:
        if isinstance(self.thinking, bool):
            return Thinking(type="enabled" if self.thinking else "disabled")
        return validated(Thinking, self.thinking, "thinking.") if self.thinking not in (None, {}) else None

    def _continues(self) -> bool | None:
        """None leaves it to the engine, which continues only an unfinished message."""
        last = self.messages[-1] if isinstance(self.messages[-1], dict) else {}
        if any(last.get(key) is True for key in PREFILL_KEYS):
            return True
        return None if self.add_generation_prompt is None else not self.add_generation_prompt


def in_openais_form(item: object, place: str) -> object:
    """A message with only the keys that parse_message reads. That refuses whatever is malformed."""
    if not isinstance(item, dict):
        return item
    check_keys(item, place, (*MESSAGE_KEYS, *RECORD_KEYS))
    check_text_parts(item.get("content"), f"{place}.content")
    for index, call in enumerate(item["tool_calls"] if isinstance(item.get("tool_calls"), list) else ()):
        check_keys(call, at := f"{place}.tool_calls[{index}]", CALL_KEYS)
        check_keys(call.get("function") if isinstance(call, dict) else None, f"{at}.function", CALL_KEYS)
    message = {key: item[key] for key in PASSED_KEYS if key in item}
    if item.get("role") == "assistant" and isinstance(parts := item.get("content"), list):
        message["content"] = [refusal_as_text(part) for part in parts if not is_thinking(part)]
        message["reasoning_content"] = text_of_thoughts(list(filter(is_thinking, parts)))
    if item.get("refusal") and not item.get("content"):
        message["content"] = item["refusal"]
    if thoughts := next(filter(None, map(item.get, REASONING_KEYS)), None):
        message["reasoning_content"] = text_of_thoughts(thoughts) if isinstance(thoughts, list) else thoughts
    return message


def is_thinking(part: object) -> bool:
    """LangChain keeps Anthropic's blocks in a history, whichever API it then goes to."""
    return isinstance(part, dict) and part.get("type") == "thinking" and isinstance(part.get("thinking"), str)


def refusal_as_text(part: object) -> object:
    if isinstance(part, dict) and part.get("type") == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    return part


def text_of_thoughts(parts: list[Any]) -> str:
    """An encrypted part has none."""
    texts = (part.get(key) for part in parts if isinstance(part, dict) for key in ("text", "thinking", "summary"))
    return "\n".join(text for text in texts if isinstance(text, str))
