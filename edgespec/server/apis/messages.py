"""Anthropic's Messages."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from edgespec import ChatOptions, EdgespecError, Message, Reply, Sampling, ToolCall
from edgespec.chat.messages import parse_arguments, parse_content, parse_text, with_results_matched
from edgespec.chat.prompt import Prompt
from edgespec.chat.tools import parse_tools
from edgespec.server.apis.body import Fields, stops_of
from edgespec.server.apis.chat_body import ConversationBody
from edgespec.server.apis.shape import Block, BlockShape, Json, Shape, cached_tokens, new_id
from edgespec.server.errors import ApiError
from edgespec.server.service import Service

BILLING = "x-anthropic-billing-header:"  # begins a block of the system prompt that changes with every request
BLOCKS = {
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text",),
}


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(ConversationBody):
    messages: Annotated[list[Any], Field(min_length=1)]
    system: Any = None
    stop_sequences: list[Any] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None

    def prompts(self, service: Service) -> list[list[Message]]:
        system = self.system or ""
        if isinstance(system, list):
            system = [part for part in system if not (isinstance(part, dict) and is_billing(part.get("text")))]
        found = [(Message("system", text), "system")] if (text := parse_content(system, "system")) else []
        found += [one for index, item in enumerate(self.messages) for one in messages_of(item, f"messages[{index}]")]
        return [service.begun(with_results_matched([one for one, _ in found], [place for _, place in found]))]

    def own_options(self, defaults: ChatOptions) -> dict[str, Any]:
        """As at Anthropic, a model thinks only if it is asked to."""
        choice, thinking = self.tool_choice or ToolChoice(type="auto"), self.thinking
        choices = {"any": "required", "tool": {"name": choice.name}}
        is_asked_otherwise = defaults.wants_reasoning or self.reasoning_effort or self.reasoning_budget_tokens
        thinks = thinking.type != "disabled" if thinking else None if is_asked_otherwise else False
        return {
            "tools": parse_tools(self.tools or [], "input_schema"),
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
            "reasoning": thinks,
            "reasoning_budget": thinking.budget_tokens if thinking and thinks else None,
            "reasoning_effort": self.output_config.effort if self.output_config and thinks else None,
        }

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        return {"stop": stops_of(self.stop_sequences, "stop_sequences")} if self.stop_sequences else {}

    def schemas(self) -> dict[str, dict[str, Any] | None]:
        formats = {"output_config": (self.output_config or OutputConfig()).format, "output_format": self.output_format}
        return super().schemas() | {name: format.definition for name, format in formats.items() if format}

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> Shape:
        return MessagesShape(service.name)


def is_billing(text: object) -> bool:
    return isinstance(text, str) and text.startswith(BILLING)


def messages_of(item: object, place: str) -> Iterator[tuple[Message, str]]:
    """Results are messages of their own. Each comes with the place of its call's id."""
    if not isinstance(item, dict) or not isinstance(role := item.get("role"), str) or role not in BLOCKS:
        raise EdgespecError(f"`{place}` must be an object whose role is user or assistant.")
    blocks = item.get("content")
    if not isinstance(blocks, list):
        blocks = [{"type": "text", "text": parse_text(blocks, f"{place}.content")}]
    parts: dict[str, list[str]] = {"text": [], "thinking": []}
    calls, has_results = [], False
    for index, block in enumerate(blocks):
        at, kind = f"{place}.content[{index}]", block.get("type") if isinstance(block, dict) else None
        if kind not in BLOCKS[role]:
            raise EdgespecError(f"`{at}` has the type {kind!r}. For the {role}, use {' or '.join(BLOCKS[role])}.")
        if kind in parts:
            parts[kind].append(parse_text(block.get(kind), f"{at}.{kind}"))
        elif kind == "tool_use":
            id, name = (parse_text(block.get(key) or None, f"{at}.{key}") for key in ("id", "name"))
            calls.append(ToolCall(id, name, parse_arguments(block.get("input"), f"{at}.input")))
        elif kind == "tool_result":
            has_results = True
            yield result_of(block, at), f"{at}.tool_use_id"
    if parts["text"] or not has_results:
        text, thoughts = ("\n".join(texts) for texts in parts.values())
        yield Message(role, text, reasoning_content=thoughts, tool_calls=tuple(calls)), place


def result_of(block: Json, place: str) -> Message:
    text = parse_content(block.get("content") or "", f"{place}.content")
    text = f"Error: {text}" if block.get("is_error") and "error" not in text[:32].lower() else text
    return Message("tool", text, tool_call_id=parse_text(block.get("tool_use_id") or None, f"{place}.tool_use_id"))


def usage_of(reply: Reply, cached: int) -> Json:
    inputs = {"input_tokens": reply.prompt_tokens - cached, "cache_read_input_tokens": cached}
    return inputs | {"cache_creation_input_tokens": 0, "output_tokens": len(reply.tokens)}


def ending_of(reply: Reply) -> Json:
    reasons: dict[str | None, str] = {"length": "max_tokens", "tool_calls": "tool_use"}
    reason = reasons.get(reply.finish_reason, "stop_sequence" if reply.stop_string else "end_turn")
    return {"stop_reason": reason, "stop_sequence": reply.stop_string}


def content_of(block: Block) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": json.loads(block.text or "{}"),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


class MessagesShape(BlockShape):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._head = {"id": f"msg_{new_id()}", "type": "message", "role": "assistant", "model": model}

    def response(self, reply: Reply) -> Json:
        content = list(map(content_of, self.blocks))
        return self._head | {"content": content, **ending_of(reply), "usage": usage_of(reply, cached_tokens(reply))}

    def opening(self, choices: int, first: Reply) -> list[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        empty["usage"] = usage_of(Reply(first.prompt_tokens), 0)
        return [{"type": "message_start", "message": self._head | empty}]

    def begun(self, block: Block) -> list[Json]:
        return [self._event("start", content_block=content_of(block))]

    def continued(self, block: Block, text: str) -> list[Json]:
        names = {"call": ("input_json", "partial_json"), "reasoning": ("thinking", "thinking")}
        kind, field = names.get(block.kind, ("text", "text"))
        return [self._event("delta", delta={"type": f"{kind}_delta", field: text})]

    def ended(self, block: Block) -> list[Json]:
        signature = self._event("delta", delta={"type": "signature_delta", "signature": ""})
        return [signature] * (block.kind == "reasoning") + [self._event("stop")]

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        usage = usage_of(replies[0], cached_tokens(replies[0]))
        return [{"type": "message_delta", "delta": ending_of(replies[0]), "usage": usage}, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self.blocks) - 1, **fields}
