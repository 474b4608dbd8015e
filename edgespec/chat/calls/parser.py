"""Reads calls as they are written, and gives their arguments as pieces of JSON. The grammar has kept them valid."""

import json
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from edgespec.chat.calls.format import BARE_KEY, HOLES, ID, ID_LENGTH, CallFormat, Pairs
from edgespec.chat.jinja import Json
from edgespec.chat.scanner import Scanner, Waiting
from edgespec.chat.tools import Tool
from edgespec.message import ToolCall
from edgespec.sampling.schemas import properties_of, type_of, types_of

CONSTANTS = {"True": "true", "False": "false", "None": "null"}
SCALAR = r"(?:-?\d[\d.eE+-]*|true|false|null|True|False|None)(?=[^\w.:+-])"
SLACK = 32  # characters by which the head of a call may be longer than the format says


def pattern_of(text: str) -> str:
    """White space is free, and an id is the group of that name."""
    holes = HOLES | {ID: f"(?P<id>{HOLES[ID]})"}
    parts = re.split(f"([{''.join(HOLES)}])", text)
    return "".join(holes.get(part) or r"\s*".join(map(re.escape, re.split(r"\s+", part))) for part in parts)


def one_of(names: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True)))


def as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class CallParser:
    """Serves one reply."""

    def __init__(self, scanner: Scanner, tools: Sequence[Tool]) -> None:
        self._scanner, self._tools = scanner, {tool.name: tool for tool in tools}
        self.pieces: list[ToolCall] = []  # that are new; whoever reads them empties the list
        self.finished: list[ToolCall] = []
        self._call = ToolCall("", "", "")
        self._written: list[str] = []  # of its arguments

    def begins(self, format: CallFormat, trigger: str) -> Waiting[bool]:
        """Whether a call begins at the trigger, which is next. A model may also just write about one."""
        scanner, head = self._scanner, self._head(format, format.opening, trigger)
        longest = len(format.opening + format.after_name + format.call_end) + max(map(len, self._tools)) + SLACK
        while not re.match(head, scanner.text):
            if scanner.is_over or len(scanner.text.lstrip()) > longest:
                return False
            yield
        return True

    def read(self, format: CallFormat, trigger: str) -> Waiting[None]:
        """To the end of the reply."""
        before: str | None = format.opening
        while before:
            head = yield from self._scanner.take(self._head(format, before, trigger))
            yield from self._read_call(format, head)
            before, trigger = format.between, ""

    def _head(self, format: CallFormat, before: str, trigger: str) -> str:
        """Up to the arguments."""
        spaced = before if format.is_bare else before.replace(trigger, f"{trigger} ", 1)
        # One name may begin another, and the text after a name may begin that of a call without arguments.
        after = pattern_of(format.after_name) + (r"(?=\s*\S)" if format.pairs else r"(?=\s*{)")
        after = f"(?:(?P<nothing>{pattern_of(format.pairs.nothing)})|{after})" if format.pairs else after
        return rf"\s*{pattern_of(spaced)}(?P<name>{one_of(list(self._tools))}){after}"

    def _read_call(self, format: CallFormat, head: re.Match[str]) -> Waiting[None]:
        found, scanner = head.groupdict(), self._scanner
        self._begin(found["name"], found.get("id"))
        if format.pairs:
            self._write("{")
            if found["nothing"] is None:
                yield from self._read_pairs(format, format.pairs)
        else:
            yield from self._read_value(format, is_outermost=True)
            # An id that follows the arguments is too late for a stream, which has named the call.
            yield from scanner.take(r"\s*" + pattern_of(format.call_end))
        self._write("}")  # only now, so that a call which is cut off is never valid
        self.finished.append(replace(self._call, arguments="".join(self._written)))

    def _begin(self, name: str, own_id: str | None) -> None:
        """The model's own id ends ours, so that the template can be given it again."""
        id = f"call_{secrets.token_hex(8)}{own_id or secrets.token_hex(ID_LENGTH)[:ID_LENGTH]}"
        self._call, self._written = ToolCall(id, name, ""), []
        self.pieces.append(self._call)

    def _write(self, text: str) -> None:
        if not text:
            return
        self._written.append(text)
        is_begun = bool(self.pieces) and self.pieces[-1].id == self._call.id
        self.pieces.append(replace(self._call, arguments=(self.pieces.pop().arguments if is_begun else "") + text))

    def _read_pairs(self, format: CallFormat, pairs: Pairs) -> Waiting[None]:
        scanner, schema = self._scanner, self._tools[self._call.name].parameters
        properties = properties_of(schema, schema)
        opens = one_of([text for text in (pairs.string_open, pairs.value_open) if text])
        more = f"(?P<more>{pattern_of(pairs.separator)})|{pattern_of(format.call_end)}"
        while True:
            key = yield from scanner.take(rf"\s*({one_of(list(properties)) or BARE_KEY})({opens})")
            self._write(as_json(key[1]) + ": ")
            types = types_of(properties.get(key[1], {}), schema)
            if key[2] != pairs.string_open or (pairs.string_open == pairs.value_open and "string" not in types):
                yield from self._read_value(format)
                yield from scanner.take(r"\s*" + pattern_of(pairs.value_close))
            elif types == {"string"} or pairs.string_open != pairs.value_open:
                yield from self._read_raw_string(pairs.string_close)
            else:
                text = yield from scanner.take(f"(.*?){re.escape(pairs.string_close)}")
                self._write(as_one_of(text[1], types))
            if (yield from scanner.take(rf"\s*(?:{more})"))["more"] is None:
                return
            self._write(", ")

    def _read_value(self, format: CallFormat, is_outermost: bool = False) -> Waiting[None]:
        """It leaves out the last brace of the outermost value."""
        delimiter, depth = format.notation.delimiter, 0
        quote, key = (re.escape(delimiter), f"{BARE_KEY}(?=:)") if delimiter else ("[\"']", "(?!)")
        item = rf"\s*(?:(?P<quote>{quote})|(?P<scalar>{SCALAR})|(?P<key>{key})|(?P<sign>[][{{}},:]))"
        while True:
            found = yield from self._scanner.take(item)
            if found["quote"]:
                yield from self._read_raw_string(delimiter) if delimiter else self._read_string(found["quote"])
            elif sign := found["sign"]:
                depth += (sign in "[{") - (sign in "]}")
                self._write("" if is_outermost and not depth else sign + " " * (sign in ",:"))
            else:
                self._write(as_json(found["key"]) if found["key"] else CONSTANTS.get(found["scalar"], found["scalar"]))
            if not depth:
                return

    def _read_raw_string(self, end: str) -> Waiting[None]:
        self._write('"')
        yield from self._scanner.until([end], lambda text: self._write(as_json(text)[1:-1]))
        yield from self._scanner.take(re.escape(end))
        self._write('"')

    def _read_string(self, quote: str) -> Waiting[None]:
        self._write('"')
        while (text := (yield from self._scanner.take(rf"\\.|[^\\{quote}]+|{quote}"))[0]) != quote:
            self._write("'" if text == "\\'" else text if text[0] == "\\" else as_json(text)[1:-1])
        self._write('"')


def as_one_of(text: str, types: set[str]) -> str:
    """JSON for a value whose spelling does not say whether it is a string."""
    with suppress(ValueError, RecursionError):
        if (kind := type_of(value := json.loads(CONSTANTS.get(text, text)))) != "string" and kind in types:
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return as_json(text)


def read_calls(text: str, format: CallFormat, tools: Sequence[Tool]) -> list[tuple[str, Json]]:
    """The names and the arguments in a whole text that begins with calls."""
    scanner = Scanner()
    scanner.text, scanner.is_over, parser = text, True, CallParser(scanner, tools)
    next(parser.read(format, ""), None)
    with suppress(ValueError):
        return [(call.name, json.loads(call.arguments)) for call in parser.finished]
    return []
