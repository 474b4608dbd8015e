"""Ollama's /api/chat."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from edgespec import ChatOptions, Message, Sampling
from edgespec.chat.messages import parse_message, with_results_matched
from edgespec.chat.prompt import Prompt
from edgespec.server.ollama.body import OllamaBody
from edgespec.server.ollama.shapes import ChatShape
from edgespec.server.service import Service

LONE_RESULT = "A tool's result follows no call of it, so the model reads it as a message of the user."


class OllamaChatBody(OllamaBody):
    shape_type = ChatShape
    may_hold_images = ("messages",)

    messages: list[Any] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def prompt(self, service: Service) -> list[Message]:
        messages = [read_message(item, f"messages[{index}]") for index, item in enumerate(self.messages or ())]
        return service.begun(with_calls_found(messages, service.engine.notify))

    def own_options(self, defaults: ChatOptions) -> dict[str, Any]:
        """Ollama always goes on from a last message of the assistant."""
        return super().own_options(defaults) | {"continue_final_message": True}

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> ChatShape:
        return ChatShape(self.model or service.name)


def read_message(item: object, place: str) -> Message:
    """Clients leave out a content that is empty. Ollama reads no key but these."""
    if isinstance(item, dict):
        role = item.get("role")
        read = {key: item.get(key) for key in ("thinking", "images", "tool_calls", "tool_call_id")}
        read |= {"role": role.lower() if isinstance(role, str) else role, "content": item.get("content") or ""}
        item = read | {"name": item.get("tool_name") or item.get("name") if read["role"] == "tool" else None}
    return parse_message(item, place)


def with_calls_found(messages: Sequence[Message], notify: Callable[[str], None]) -> list[Message]:
    """A result answers the open call with its id, or else the first of its tool, or else the first of all.

    Ollama takes a result whatever came before it, and some apps never send the call back.
    """
    found: list[Message] = []
    unanswered: dict[str, str] = {}  # the tool of each call, by its id
    of_tool: defaultdict[str | None, dict[str, None]] = defaultdict(dict)  # the same ids
    for message in messages:
        if message.role == "tool" and unanswered:
            if (id := message.tool_call_id or "") not in unanswered:
                id = next(iter(of_tool[message.name] or unanswered))
            del of_tool[unanswered.pop(id)][id]
            message = replace(message, tool_call_id=id)
        elif message.role == "tool":
            notify(LONE_RESULT)
            heading = f"The tool {message.name} returned:" if message.name else "A tool returned:"
            message = Message.from_parts("user", [*message.images, heading, message.content])
        elif message.tool_calls:
            calls = [replace(c, id=c.id or f"call_{len(found)}_{i}") for i, c in enumerate(message.tool_calls)]
            message, unanswered = replace(message, tool_calls=tuple(calls)), {call.id: call.name for call in calls}
            of_tool.clear()
            for id, name in unanswered.items():
                of_tool[name][id] = None
        found.append(message)
    return with_results_matched(found, [f"messages[{index}].tool_call_id" for index in range(len(found))])
