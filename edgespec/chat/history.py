"""Reshapes a conversation into one that a template takes, and that shows all of it."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from edgespec.cancellation import check_cancelled
from edgespec.chat.abilities import Abilities, with_reasoning
from edgespec.chat.calls.discovery import ToolSupport, call_for_template
from edgespec.chat.calls.format import ID_LENGTH
from edgespec.chat.jinja import Json
from edgespec.chat.reasoning import Marks
from edgespec.chat.tools import Tool
from edgespec.message import Message, ToolCall

INSTRUCTIONS = """\
You can use these tools:

{tools}

To use one, write a call like this, with its name and your arguments:

{example}

Then end your turn, and its result will come in the next message. If no tool is needed, just answer."""


def with_tools_listed(messages: Sequence[Message], tools: Sequence[Tool], support: ToolSupport) -> list[Message]:
    """In the system prompt."""
    listed = "\n".join(json.dumps(tool.as_json()["function"], ensure_ascii=False) for tool in tools)
    example = support.formats[0].write([("tool_name", {"parameter": "value"})]).strip()
    text = INSTRUCTIONS.format(tools=listed, example=example)
    if messages and messages[0].role == "system":
        return [replace(messages[0], content=f"{messages[0].content}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]


def with_calls_shown(messages: Sequence[Message], support: ToolSupport, marks: Marks) -> Iterator[Message]:
    """Calls and results that the template would leave out are written into the messages' contents."""
    format = support.formats[0]
    for message, results in turns_of(messages, one_call_each=not format.between):
        check_cancelled()
        calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
        if calls and support.shows_calls and (support.shows_calls_after_content or not message.content):
            if message.content and message.reasoning_content and not support.takes_content_and_reasoning:
                message = replace(
                    message, content="", reasoning_content=f"{message.reasoning_content}\n{message.content}"
                )
        elif calls:
            thoughts = marks.around(message.reasoning_content) if marks.opening and message.reasoning_content else ""
            gap = format.gap if message.content[-1:].strip() else ""
            message = Message("assistant", thoughts + message.content + gap + format.write(calls), name=message.name)
        yield message
        if support.shows_results:
            yield from results
        elif results:
            yield Message("user", "\n".join(f"<tool_response>\n{r.content}\n</tool_response>" for r in results))


def turns_of(messages: Sequence[Message], one_call_each: bool) -> Iterator[tuple[Message, list[Message]]]:
    """Each message with the results that follow it, in the order of its calls."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    for message, results in turns:
        places: dict[str | None, int] = {call.id: index for index, call in enumerate(message.tool_calls)}
        results.sort(key=lambda result: places.get(result.tool_call_id, 0))
        if not one_call_each or len(message.tool_calls) < 2:
            yield message, results
            continue
        by_call: dict[int, list[Message]] = {}
        for result in results:
            by_call.setdefault(places.get(result.tool_call_id, 0), []).append(result)
        for index, call in enumerate(message.tool_calls):
            yield replace(Message("assistant", "") if index else message, tool_calls=(call,)), by_call.get(index, [])


def with_roles_fitted(messages: Sequence[Message], abilities: Abilities, support: ToolSupport | None) -> list[Message]:
    leading = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    if any(message.role == "system" for message in messages[leading:]) and not abilities.takes_late_system:
        # Where it stands, so that the prompt before it stays the same.
        messages = [
            replace(m, role="user") if m.role == "system" and i > leading else m for i, m in enumerate(messages)
        ]
    fitted: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        row, before = list(group), fitted[-1].role if fitted else "system"
        if (
            role == "assistant"
            and before == "system"
            and len(fitted) <= leading
            and not abilities.takes_assistant_first
        ):
            fitted.append(Message("user", ""))
        # A call that was cut off has no result.
        is_in_loop = before == "tool" or bool(fitted and fitted[-1].tool_calls)
        if role == "user" and is_in_loop and support and not support.takes_user_after_result:
            fitted.append(Message("assistant", " "))
        fitted += row if len(row) == 1 or role == "tool" or abilities.takes_in_a_row(role) else [joined(row)]
    if len(fitted) > 1 and fitted[0].role == "system" and not abilities.has_system_role:
        fitted[:2] = [replace(fitted[1], content=f"{fitted[0].content}\n{fitted[1].content}")]
    return fitted


def joined(row: Sequence[Message]) -> Message:
    return replace(
        row[0],
        content="\n\n".join(message.content for message in row if message.content),
        reasoning_content="\n\n".join(message.reasoning_content for message in row if message.reasoning_content),
        tool_calls=tuple(call for message in row for call in message.tool_calls),
    )


def for_template(message: Message, abilities: Abilities, support: ToolSupport | None) -> Json:
    def id_of(id: str) -> str:
        is_short = support and support.formats[0].has_ids
        return re.sub("[^a-zA-Z0-9]", "", id)[-ID_LENGTH:].rjust(ID_LENGTH, "0") if is_short else id

    # A reply is empty when the token limit has cut off its only call.
    is_empty = message.role == "assistant" and not (message.content or message.tool_calls)
    content = " " if is_empty and not abilities.takes_empty_reply else message.content
    given: Json = {"role": message.role, "content": content} | ({"name": message.name} if message.name else {})
    if message.tool_call_id:
        given["tool_call_id"] = id_of(message.tool_call_id)
    if message.tool_calls and support:
        given["tool_calls"] = [
            call_for_template(id_of(call.id), call.name, arguments_of(call, support), support.wants_text)
            for call in message.tool_calls
        ]
    if message.reasoning_content:
        return with_reasoning(given, abilities.reasoning_key or "reasoning_content", message.reasoning_content)
    return given


def arguments_of(call: ToolCall, support: ToolSupport) -> Json:
    arguments: Json = json.loads(call.arguments)
    if not (quote := support.unescaped_quote):
        return arguments
    return {k: re.sub(rf"[\\{quote}]", r"\\\g<0>", v) if isinstance(v, str) else v for k, v in arguments.items()}
