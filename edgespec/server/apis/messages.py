"""Anthropic's Messages."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, Literal

from pydantic import Field

from edgespec import ChatOptions, EdgespecError, Message, Sampling, ToolCall
from edgespec.cancellation import check_cancelled
from edgespec.chat.messages import parse_arguments, parse_content, parse_parts, parse_text, with_results_matched
from edgespec.chat.prompt import Prompt
from edgespec.message import Part
from edgespec.server.apis.chat_body import ConversationBody
from edgespec.server.apis.context_edits import ContextManagement
from edgespec.server.apis.fields import Fields, check_keys, check_text_parts, validated
from edgespec.server.apis.image_parts import read_image_block
from edgespec.server.apis.messages_shape import MessagesShape, thoughts_in
from edgespec.server.apis.offered_tools import OfferedTools
from edgespec.server.apis.sampling_fields import stops_of
from edgespec.server.apis.shape import Json, Shape
from edgespec.server.service import Service

BILLING = "x-anthropic-billing-header:"  # begins a block of the system prompt that changes with every request
BLOCKS = {
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text",),
}
BLOCK_KEYS = {
    "text": ("text", "citations", "parsed_output"),
    "image": ("source", "transformations"),
    "thinking": ("thinking", "signature"),
    "redacted_thinking": ("data",),
    "tool_use": ("name", "input", "caller", "partial_json"),
    "tool_result": ("tool_use_id", "content", "is_error", "name"),
}


class Thinking(Fields):
    harmless = ("block_binding",)  # for thinking that fails a check which is not made here

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Fields):
    harmless = ("name",)

    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class TurnConfig(Fields):
    effort: str | None = None


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None


class MessagesBody(ConversationBody):
    shape_type = MessagesShape
    may_hold_images = ("messages",)

    messages: Annotated[list[Any], Field(min_length=1)]
    system: Any = None
    stop_sequences: list[Any] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None
    _applied_edits: Sequence[Json] = ()

    @property
    def only_reads(self) -> bool:
        return self.max_tokens == 0

    @cached_property
    def offered(self) -> OfferedTools:
        return OfferedTools(self.tools or [], "input_schema")

    def unedited(self, service: Service) -> list[Message]:
        system = self.system or ""
        check_text_parts(system, "system")
        if isinstance(system, list):
            system = [part for part in system if not (isinstance(part, dict) and is_billing(part.get("text")))]
        found = [(Message("system", text), "system")] if (text := parse_content(system, "system")) else []
        last_user = max((index for index, item in enumerate(self.messages) if role_of(item) == "user"), default=0)
        for index, item in enumerate(self.messages):
            found += messages_of(item, f"messages[{index}]", is_past=index < last_user)
        return service.begun(with_results_matched([one for one, _ in found], [place for _, place in found]))

    def prompts(self, service: Service) -> list[list[Message]]:
        messages = self.unedited(service)
        if self.context_management:
            count = partial(service.engine.count_tokens, options=self.chat_options(service))
            messages, self._applied_edits = self.context_management.apply(messages, count)
        return [messages]

    def own_options(self, defaults: ChatOptions) -> dict[str, Any]:
        """As at Anthropic, a model thinks only if it is asked to, and the assistant's last message is a prefill."""
        choice, thinking = self.tool_choice or ToolChoice(type="auto"), self.thinking
        choices = {"any": "required", "tool": {"name": choice.name}}
        budget = self.reasoning_budget_tokens or self.thinking_budget_tokens
        is_asked_otherwise = defaults.wants_reasoning or self.reasoning_effort or budget
        thinks = thinking.type != "disabled" if thinking else None if is_asked_otherwise else False
        is_bound = choice.type in choices or self._schema() is not None  # Anthropic has no prefill for these
        return {
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
            "reasoning": thinks,
            "reasoning_budget": thinking.budget_tokens if thinking and thinks else None,
            "reasoning_effort": self._effort() if thinks else None,
            "continue_final_message": None if is_bound else True,
        }

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        return {"stop": stops_of(self.stop_sequences, "stop_sequences")} if self.stop_sequences else {}

    def schemas(self) -> dict[str, dict[str, Any] | None]:
        formats = {"output_config": (self.output_config or OutputConfig()).format, "output_format": self.output_format}
        return super().schemas() | {name: format.definition for name, format in formats.items() if format}

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> Shape:
        omits_thinking = bool(self.thinking and self.thinking.display not in (None, "summarized"))
        more = {"context_management": {"applied_edits": list(self._applied_edits)}} if self.context_management else {}
        return MessagesShape(service, sampling, self.only_reads, omits_thinking, more)

    def _effort(self) -> str | None:
        """A system message may change it."""
        configs: list[TurnConfig | None] = [self.output_config]
        for index, item in enumerate(self.messages):
            if role_of(item) == "system" and item.get("output_config"):
                configs.append(validated(TurnConfig, item["output_config"], f"messages[{index}].output_config."))
        return next((config.effort for config in reversed(configs) if config and config.effort), None)


def is_billing(text: object) -> bool:
    return isinstance(text, str) and text.startswith(BILLING)


def role_of(item: object) -> str | None:
    return role if isinstance(item, dict) and isinstance(role := item.get("role"), str) else None


def messages_of(item: object, place: str, is_past: bool) -> Iterator[tuple[Message, str]]:
    """Results are messages of their own. Each comes with the place of its call's id.

    `is_past` says whether the user has spoken since.
    """
    check_cancelled()
    if not isinstance(item, dict) or (role := role_of(item) or "") not in BLOCKS:
        raise EdgespecError(f"`{place}` must be an object whose role is user or assistant.")
    check_keys(
        item, place, ("role", "content", "clear_at", "output_config") if role == "system" else ("role", "content")
    )
    is_cleared = is_past and item.get("clear_at") == "next_user_message"
    if is_cleared or (item.get("output_config") and not item.get("content")):
        return
    blocks = item.get("content")
    if not isinstance(blocks, list):
        blocks = [{"type": "text", "text": parse_text(blocks, f"{place}.content")}]
    parts, thoughts, calls, has_results = list[Part](), [], [], False
    for index, block in enumerate(blocks):
        at, kind = f"{place}.content[{index}]", block.get("type") if isinstance(block, dict) else None
        if kind not in BLOCKS[role]:
            raise EdgespecError(f"`{at}` has the type {kind!r}. For the {role}, use {' or '.join(BLOCKS[role])}.")
        check_keys(block, at, ("type", *BLOCK_KEYS[kind]))
        if kind == "text":
            parts.append(parse_text(block.get("text"), f"{at}.text"))
        elif kind == "image":
            parts.append(read_image_block(block, at))
        elif kind == "thinking":
            thoughts.append(parse_text(block.get("thinking"), f"{at}.thinking") or thoughts_in(block.get("signature")))
        elif kind == "tool_use":
            id, name = (parse_text(block.get(key) or None, f"{at}.{key}") for key in ("id", "name"))
            arguments = block.get("input") or block.get("partial_json")  # where a stream's reader keeps a cut-off call
            calls.append(ToolCall(id, name, parse_arguments(arguments, f"{at}.input")))
        elif kind == "tool_result":
            has_results = True
            yield result_of(block, at), f"{at}.tool_use_id"
    if parts or not has_results:
        message = Message.from_parts(role, parts)
        yield replace(message, reasoning_content="\n".join(thoughts), tool_calls=tuple(calls)), place


def as_text(part: object) -> object:
    """A search for tools returns references to deferred ones, which the model was offered from the start."""
    if isinstance(part, dict) and part.get("type") == "tool_reference":
        return {"type": "text", "text": f"You can call the tool {part.get('tool_name')}."}
    return part


def result_of(block: Json, place: str) -> Message:
    """No template has a place for `is_error`, so the text says it."""
    if not isinstance(block.get("is_error"), bool | None):
        raise EdgespecError(f"`{place}.is_error` must be true or false.")
    if block.get("status") not in (None, "completed", "failed"):
        raise EdgespecError(f"`{place}.status` must be completed or failed. Send a result when its call has ended.")
    content = block.get("content") or ""
    check_text_parts(content, f"{place}.content")
    content = list(map(as_text, content)) if isinstance(content, list) else content
    parts = parse_parts(content, f"{place}.content", readers={"image": read_image_block})
    if block.get("is_error") or block.get("status") == "failed":
        parts[:1] = [f"Error: {parts[0]}"] if isinstance(parts[0], str) else ["Error: ", parts[0]]
    id = parse_text(block.get("tool_use_id") or None, f"{place}.tool_use_id")
    return replace(Message.from_parts("tool", parts), tool_call_id=id)
