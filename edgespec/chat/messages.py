"""The messages of a conversation, and how they are read from OpenAI's form."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgespec.errors import EdgespecError

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class Message:
    role: str
    content: str


def is_text(value: str) -> bool:
    """Python lets through bytes that are not UTF-8, and JSON half an emoji, as lone surrogates."""
    return not re.search("[\ud800-\udfff]", value)


def parse_messages(items: object) -> list[Message]:
    """From a list of objects with a role and a content, which is text or a list of text parts."""
    if not isinstance(items, list | tuple):
        raise EdgespecError("The messages must be a list.")
    return [parse_message(item, f"Message {number}") for number, item in enumerate(items, 1)]


def parse_message(item: object, name: str) -> Message:
    if isinstance(item, Message):
        item = vars(item)
    if not isinstance(item, Mapping) or "role" not in item:
        raise EdgespecError(f"{name} must be an object with a role and a content.")
    role, content = item["role"], item.get("content")
    if not isinstance(role, str) or role not in ROLES:
        raise EdgespecError(f"{name} has the role {role!r}. Use one of {', '.join(ROLES)}.")
    if unsupported := [key for key in ("tool_calls", "function_call", "audio") if item.get(key)]:
        raise EdgespecError(f"{name} has {unsupported[0]}, which edgespec does not support. Leave it out.")
    return Message(ROLES[role], parse_content(content, name))


def parse_content(content: object, name: str) -> str:
    parts: list[Any] = content if isinstance(content, list) else [{"type": "text", "text": content}]
    for part in parts:
        if isinstance(part, dict) and part.get("type") != "text":
            raise EdgespecError(f"{name} has a part of type {part.get('type')!r}. Only text is supported.")
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise EdgespecError(f"{name} needs a content that is text, or a list of text parts.")
    if not is_text(text := "\n".join(part["text"] for part in parts)):  # joined as llama.cpp joins them
        raise EdgespecError(f"{name} holds a lone surrogate, which is not text. Remove it.")
    return text
