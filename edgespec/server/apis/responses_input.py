"""The input of OpenAI's Responses: a list of items, some of which may lie in the store."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from edgespec import EdgespecError, Message, ToolCall
from edgespec.cancellation import check_cancelled
from edgespec.chat.history import joined
from edgespec.chat.messages import ROLES, parse_arguments, parse_parts, parse_text, with_results_matched
from edgespec.server.apis.fields import check_keys, check_text_parts
from edgespec.server.apis.image_parts import read_input_image
from edgespec.server.apis.offered_tools import flat_name
from edgespec.server.apis.shape import Json, new_id
from edgespec.server.errors import ApiError
from edgespec.server.stored_responses import StoredResponses

MAX_REFERENCED_BYTES = 16 << 20
TEXT_PARTS = ("input_text", "output_text", "text")
ITEM_KEYS = {
    "message": ("role", "content", "phase"),
    "reasoning": ("content", "summary", "encrypted_content"),
    "function_call": ("call_id", "name", "namespace", "arguments", "parsed_arguments", "caller"),
    "custom_tool_call": ("call_id", "name", "namespace", "input", "caller"),
    "function_call_output": ("call_id", "output", "name", "namespace", "caller"),
    "custom_tool_call_output": ("call_id", "output", "name", "namespace", "caller"),
    "additional_tools": ("role", "tools"),
}
Placed = tuple[Json, str]  # an item, and its place for errors


def items_of(given: object, previous_id: str | None, store: StoredResponses) -> list[Placed]:
    """Those of the previous response and then the request's own, each with a type and an id."""
    if not isinstance(given, list | str):
        raise ApiError(400, "input must be a text or a list of items.", "input")
    own = list(resolved([{"role": "user", "content": given}] if given and isinstance(given, str) else given, store))
    if not previous_id:
        return own
    if not (stored := store.get(previous_id)):
        message = "previous_response_id names no response that this server still has. Send the whole conversation."
        raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
    answered = [item.get("call_id") for item, _ in own]
    written = [json.loads(item) for item in stored.written.values()]
    # A stream has shown the call that it cut off, and its client may answer that.
    written = [item for item in written if not is_cut_call(item) or item["call_id"] in answered]
    return [(item, "previous_response_id") for item in stored.input_items() + written] + own


def is_cut_call(item: Json) -> bool:
    return "call_id" in item and item["status"] == "incomplete"


def resolved(items: Sequence[Any], store: StoredResponses) -> Iterator[Placed]:
    referenced = 0
    for index, item in enumerate(items):
        check_cancelled()
        place = f"input[{index}]"
        if not isinstance(item, dict):
            raise EdgespecError(f"`{place}` must be an object.")
        if item.get("type") != "item_reference" and item.keys() - {"type"} != {"id"}:
            yield item | {"type": item.get("type") or "message", "id": item.get("id") or f"item_{new_id()}"}, place
            continue
        check_keys(item, place, ("type",))
        if not (found := store.item(parse_text(item.get("id"), f"{place}.id"))):
            message = f"{place}.id names no item that this server still has. Send the item itself, with store false."
            raise ApiError(404, message, "input", "item_not_found")
        if (referenced := referenced + len(found)) > MAX_REFERENCED_BYTES:
            message = f"input names more stored items than the limit of {MAX_REFERENCED_BYTES >> 20} MiB. Send fewer."
            raise ApiError(400, message, "input")
        yield json.loads(found), place


def conversation_of(items: Sequence[Placed]) -> list[Message]:
    parsed = ((message, f"{place}.call_id") for item, place in items if (message := message_of(item, place)))
    found: list[tuple[Message, str]] = []
    # An assistant's reasoning, text and calls come as several items.
    for is_assistant, group in itertools.groupby(parsed, lambda one: one[0].role == "assistant"):
        row = list(group)
        found += [(joined([message for message, _ in row]), "input")] if is_assistant else row
    return with_results_matched([message for message, _ in found], [place for _, place in found])


def message_of(item: Json, place: str) -> Message | None:
    """None for an item that only adds tools."""

    def text(key: str) -> str:
        return parse_text(item.get(key) or None, f"{place}.{key}")

    def said(role: str, key: str, kinds: Sequence[str] = TEXT_PARTS, default: str | None = None) -> Message:
        check_text_parts(given := default if item.get(key) is None else item[key], f"{place}.{key}")
        readers = {} if role == "assistant" else {"input_image": read_input_image}
        return Message.from_parts(role, parse_parts(given, f"{place}.{key}", kinds, readers))

    def call(arguments: object) -> Message:
        name = flat_name(text("name"), text("namespace") if item.get("namespace") else None)
        made = ToolCall(text("call_id"), name, parse_arguments(arguments, f"{place}.arguments"))
        return Message("assistant", "", tool_calls=(made,))

    check_cancelled()
    if not isinstance(kind := item["type"], str) or kind not in ITEM_KEYS:
        raise EdgespecError(f"`{place}.type` is {kind!r}. Use one of {', '.join(ITEM_KEYS)}, item_reference.")
    check_keys(item, place, ("type", *ITEM_KEYS[kind]))
    match kind:
        case "message":
            if (role := text("role")) not in ROLES or role == "tool":
                raise EdgespecError(f"`{place}.role` is {role!r}. Use user, assistant, system or developer.")
            return said(ROLES[role], "content")
        case "reasoning":
            key, kinds = "content" if item.get("content") else "summary", ("reasoning_text", "summary_text", "text")
            return Message("assistant", "", reasoning_content=said("assistant", key, kinds, "").content)
        case "function_call":
            return call(item.get("arguments"))
        case "custom_tool_call":
            return call({"input": parse_text(item.get("input"), f"{place}.input")})
        case "function_call_output" | "custom_tool_call_output":
            return replace(said("tool", "output", default=""), tool_call_id=text("call_id"))
    return None
