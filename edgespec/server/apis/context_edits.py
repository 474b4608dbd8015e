"""Anthropic's context_management, which clears old thinking and old results from a conversation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from edgespec import Message
from edgespec.server.apis.fields import Fields, validated
from edgespec.server.apis.shape import Json
from edgespec.server.errors import ApiError

MAX_EDITS, MAX_NAMES = 8, 1024
CLEARED = "[This result was removed to save room.]"
Count = Annotated[int, Field(ge=0)]
Names = Annotated[list[str], Field(max_length=MAX_NAMES)]


class Turns(Fields):
    type: Literal["thinking_turns", "all"]
    value: Annotated[int, Field(ge=1)] = 1


class Uses(Fields):
    type: Literal["tool_uses"]
    value: Count


class Tokens(Fields):
    type: Literal["input_tokens"]
    value: Count


class Trigger(Fields):
    type: Literal["input_tokens", "tool_uses"]
    value: Count


class Edit(Fields):
    type: str

    def edited(self, messages: list[Message]) -> tuple[list[Message], Json]:
        """With a report of what was cleared."""
        raise NotImplementedError

    def is_due(self, messages: list[Message], tokens_before: int, tokens_after: int) -> bool:
        return True


class ClearThinking(Edit):
    keep: Turns | Literal["all"] = Turns(type="thinking_turns")

    def edited(self, messages: list[Message]) -> tuple[list[Message], Json]:
        """A turn lasts until the user next speaks, however many calls it has."""
        turns, turn = [], 0
        for message in messages:
            turns.append(turn := turn + (message.role == "user"))
        thinking = sorted({turn for turn, message in zip(turns, messages, strict=True) if message.reasoning_content})
        old = set() if self.keep == "all" or self.keep.type == "all" else set(thinking[: -self.keep.value])
        kept = [replace(m, reasoning_content="") if turn in old else m for turn, m in zip(turns, messages, strict=True)]
        return kept, {"cleared_thinking_turns": len(old)}


class ClearToolUses(Edit):
    trigger: Trigger = Trigger(type="input_tokens", value=100_000)
    keep: Uses = Uses(type="tool_uses", value=3)
    clear_at_least: Tokens | None = None
    exclude_tools: Names | None = None
    clear_tool_inputs: bool | Names | None = None

    def edited(self, messages: list[Message]) -> tuple[list[Message], Json]:
        results = [message for message in messages if message.role == "tool"]
        early, excluded = results[: max(0, len(results) - self.keep.value)], set(self.exclude_tools or ())
        old = {result.tool_call_id for result in early if result.name not in excluded}
        named = set(self.clear_tool_inputs) if isinstance(self.clear_tool_inputs, list) else set()

        def cleared(message: Message) -> Message:
            if message.role == "tool":
                is_old = message.tool_call_id in old
                return replace(message, content=CLEARED, images=(), image_offsets=()) if is_old else message
            calls = (
                replace(c, arguments="{}") if c.id in old and (self.clear_tool_inputs is True or c.name in named) else c
                for c in message.tool_calls
            )
            return replace(message, tool_calls=tuple(calls))

        return list(map(cleared, messages)), {"cleared_tool_uses": len(old)}

    def is_due(self, messages: list[Message], tokens_before: int, tokens_after: int) -> bool:
        reached = tokens_before if self.trigger.type == "input_tokens" else sum(len(m.tool_calls) for m in messages)
        is_worth_it = not self.clear_at_least or tokens_before - tokens_after >= self.clear_at_least.value
        return reached > self.trigger.value and is_worth_it


EDITS: dict[str, type[Edit]] = {"clear_thinking_20251015": ClearThinking, "clear_tool_uses_20250919": ClearToolUses}


class ContextManagement(Fields):
    edits: Annotated[list[Any], Field(max_length=MAX_EDITS)] | None = None

    def apply(self, messages: list[Message], count: Callable[[list[Message]], int]) -> tuple[list[Message], list[Json]]:
        """With a report for each edit that changed something. `count` gives a conversation's tokens."""
        applied = []
        for index, given in enumerate(self.edits or ()):
            place, kind = f"context_management.edits[{index}]", given.get("type") if isinstance(given, dict) else None
            if not isinstance(kind, str) or kind not in EDITS:
                message = f"{place} has the type {kind!r}, which is not supported. Use {' or '.join(EDITS)}."
                raise ApiError(400, message, "context_management")
            edit = validated(EDITS[kind], given, f"{place}.")
            edited, report = edit.edited(messages)
            if edited != messages and edit.is_due(messages, before := count(messages), after := count(edited)):
                applied.append({"type": kind, "cleared_input_tokens": max(0, before - after)} | report)
                messages = edited
        return messages, applied
