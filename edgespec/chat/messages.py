"""Reads and writes messages in OpenAI's form."""

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from edgespec.cancellation import check_cancelled
from edgespec.chat.image_parts import IMAGE_READERS, JSON_TYPES, ImageReaders, parse_image
from edgespec.errors import EdgespecError
from edgespec.image import Image
from edgespec.message import Message, Part, ToolCall

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "refusal", "images", "image_offsets", *REASONING_KEYS)
# With which other runners change the answer, and what to do instead.
UNSUPPORTED_KEYS = {
    **dict.fromkeys(("audio", "videos", "files", "attachments", "documents"), "Only text and images are."),
    **dict.fromkeys(("prefix", "partial"), "Set continue_final_message instead."),
    "function_call": "Give it in tool_calls.",
    "tools": "Give them in the options.",
}
MAX_DEPTH = 64  # of JSON that a template is given


def is_text(value: str) -> bool:
    """Python lets through bytes that are not UTF-8, and JSON half an emoji, as lone surrogates."""
    return not re.search("[\ud800-\udfff]", value)


def well_formed(text: str) -> str:
    """With U+FFFD for each lone surrogate, as a client leaves one when it cuts a text inside an emoji."""
    return text if is_text(text) else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parse_messages(items: object) -> list[Message]:
    """From a list of objects with a role and a content, which is a text or a list of parts."""
    if not isinstance(items, list | tuple):
        raise EdgespecError("The messages must be a list.")
    places = [f"messages[{index}]" for index in range(len(items))]
    return with_results_matched(list(map(parse_message, items, places)), [f"{at}.tool_call_id" for at in places])


def parse_message(item: object, place: str) -> Message:
    """`place` names it in an error, as in the functions below."""
    check_cancelled()
    if isinstance(item, Message):
        item = vars(item)
    if not isinstance(item, Mapping) or "role" not in item:
        raise EdgespecError(f"`{place}` must be an object with a role and a content.")
    role, content, calls = item["role"], item.get("content"), item.get("tool_calls") or ()
    if not isinstance(role, str) or role not in ROLES:
        raise EdgespecError(f"`{place}` has the role {role!r}. Use one of {', '.join(ROLES)}.")
    check_other_keys(item, place)
    if not isinstance(calls, list | tuple) or (calls and role != "assistant"):
        raise EdgespecError(f"`{place}.tool_calls` must be a list, in a message of the assistant.")

    def text(key: str) -> str:
        return "" if item.get(key) is None else parse_text(item[key], f"{place}.{key}")

    may_be_null = role in ("assistant", "tool") or item.get("images")
    parts = [text("refusal")] if content is None and may_be_null else parse_parts(content, f"{place}.content")
    return replace(
        with_listed_images(Message.from_parts(ROLES[role], parts), item, place),
        reasoning_content=next(filter(None, map(text, REASONING_KEYS)), "") if role == "assistant" else "",
        tool_calls=tuple(parse_call(call, f"{place}.tool_calls[{index}]") for index, call in enumerate(calls)),
        tool_call_id=(text("tool_call_id") or None) if role == "tool" else None,
        name=text("name") or None,
    )


def with_listed_images(message: Message, item: Mapping[str, Any], place: str) -> Message:
    """Those in `images` stand before the content, as with Ollama, unless `image_offsets` says where."""
    listed, offsets = item.get("images"), item.get("image_offsets") or ()
    if not isinstance(listed, list | tuple | None):
        raise EdgespecError(f"`{place}.images` must be a list of images.")
    images = tuple(parse_image(image, f"{place}.images[{index}]") for index, image in enumerate(listed or ()))
    if not offsets:
        return Message.from_parts(message.role, [*images, *message.parts]) if images else message
    are_numbers = isinstance(offsets, list | tuple) and [type(offset) for offset in offsets] == [int] * len(images)
    if message.images or not are_numbers or sorted(ends := [0, *offsets, len(message.content)]) != ends:
        raise EdgespecError(f"`{place}.image_offsets` must give a place in the content for each image, in order.")
    return replace(message, images=images, image_offsets=tuple(offsets) if any(offsets) else ())


def check_other_keys(item: Mapping[Any, object], place: str) -> None:
    """A program may keep what it likes in a message, such as a time, as long as it is not meant for the model."""
    for key in (str(key) for key, value in item.items() if value and key not in KEYS):
        if key in UNSUPPORTED_KEYS:
            raise EdgespecError(f"`{place}.{key}` is not supported. {UNSUPPORTED_KEYS[key]}")
        if meant := difflib.get_close_matches(key.lower(), KEYS, n=1, cutoff=0.88):
            raise EdgespecError(f"`{place}.{key}` is not a field of a message. Did you mean {meant[0]}?")


def parse_text(value: object, place: str) -> str:
    if not isinstance(value, str):
        raise EdgespecError(f"`{place}` must be a text.")
    return well_formed(value)


def parse_content(content: object, place: str, kinds: Sequence[str] = ("text",)) -> str:
    """Where only text may stand."""
    return Message.from_parts("", parse_parts(content, place, kinds, {})).content


def parse_parts(
    content: object, place: str, kinds: Sequence[str] = ("text",), readers: ImageReaders = IMAGE_READERS
) -> list[Part]:
    """`kinds` are the types of part that hold text. A text, or a Python program's image, may also stand for itself."""
    malformed = f"`{place}` must be a text, or a list of text parts{' and images' * bool(readers)}."

    def parsed(part: object, at: str) -> Part:
        if readers and not isinstance(part, JSON_TYPES):
            return parse_image(part, at)
        if isinstance(part, Mapping):
            if isinstance(kind := part.get("type"), str) and kind in readers:
                return readers[kind](part, at)
            if kind not in kinds:
                raise EdgespecError(f"`{at}` has the type {kind!r}. Use {' or '.join([kinds[0], *readers][:2])}.")
            part = part.get("text")
        if not isinstance(part, str):
            raise EdgespecError(malformed)
        return well_formed(part)

    if isinstance(content, str):
        return [well_formed(content)]
    if not isinstance(content, list | tuple):
        raise EdgespecError(malformed)
    return [parsed(part, f"{place}[{index}]") for index, part in enumerate(content)]


def parse_call(item: object, place: str) -> ToolCall:
    if isinstance(item, ToolCall):
        item = vars(item)
    if not isinstance(item, Mapping) or not isinstance(function := item.get("function", item), Mapping):
        raise EdgespecError(f"`{place}` must be an object with a function's name and arguments.")
    inner = place if function is item else f"{place}.function"
    return ToolCall(
        parse_text(item.get("id") or "", f"{place}.id"),
        parse_text(function.get("name") or None, f"{inner}.name"),
        parse_arguments(function.get("arguments"), f"{inner}.arguments"),
    )


def parse_arguments(given: object, place: str) -> str:
    """From an object, or from the text that a model wrote. That stays as it is, even if it is cut off or no JSON."""
    from edgespec.chat.unfinished import arguments_in  # it brings jinja2 and regex, which `--help` does without

    if isinstance(given, str) and given.strip():
        as_json_text(arguments_in(given), place)
        return well_formed(given)
    if not isinstance(given, dict | str | None):
        raise EdgespecError(f"`{place}` must be a JSON object, or its text.")
    return as_json_text(given if isinstance(given, dict) else {}, place)


def as_json_text(value: object, place: str) -> str:
    """Refuses what JSON cannot hold, and what is nested too deeply for a template."""
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not (level := [part for item in containers for part in (item.values() if isinstance(item, dict) else item)]):
            break
    else:
        raise EdgespecError(f"`{place}` is nested deeper than the limit of {MAX_DEPTH} levels. Simplify it.")
    try:
        return parse_text(json.dumps(value, ensure_ascii=False, allow_nan=False), place)
    except (TypeError, ValueError) as error:
        raise EdgespecError(f"`{place}` cannot be written as JSON: {error}. Give plain values.") from error


def with_results_matched(messages: Sequence[Message], places: Sequence[str]) -> list[Message]:
    """Every call gets an id, and every result the id and the name of its call. `places` name each result's id.

    A result without an id answers the first call that is still open, as with Ollama.
    """
    names: dict[str, str] = {}  # by id
    unanswered: dict[str, None] = {}
    matched: list[Message] = []
    for message, place in zip(messages, places, strict=True):
        if message.tool_calls:
            calls = [replace(c, id=c.id or f"call_{len(matched)}_{i}") for i, c in enumerate(message.tool_calls)]
            message, unanswered = replace(message, tool_calls=tuple(calls)), dict.fromkeys(call.id for call in calls)
            names |= {call.id: call.name for call in calls}
        elif message.role == "tool":
            if (id := message.tool_call_id or next(iter(unanswered), "")) not in names:
                raise EdgespecError(
                    f"`{place}` is {message.tool_call_id or 'missing'}, and no earlier tool call has that id. "
                    "Send the assistant's call before its result."
                )
            unanswered.pop(id, None)
            message = replace(message, tool_call_id=id, name=names[id])
        matched.append(message)
    return matched


def call_as_json(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def as_json(message: Message) -> dict[str, Any]:
    """Without the fields that say nothing."""
    content = list(map(part_as_json, message.parts)) if message.images else message.content
    more = vars(message) | {"tool_calls": list(map(call_as_json, message.tool_calls))}
    more |= dict.fromkeys(("content", "images", "image_offsets"))
    return {"role": message.role, "content": content} | {key: value for key, value in more.items() if value}


def part_as_json(part: Part) -> dict[str, Any]:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.data_url()}}
    return {"type": "text", "text": part}


def length_of(message: Message) -> int:
    """In characters."""
    calls = sum(len(call.name) + len(call.arguments) for call in message.tool_calls)
    return len(message.content) + len(message.reasoning_content) + len(message.name or "") + calls
