"""Reads calls as they are written, and gives their arguments as pieces of JSON. The grammar has kept them valid."""

import json
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from edgespec.chat.calls.argument_parser import ArgumentParser, one_of, spaced_freely
from edgespec.chat.calls.format import HOLES, ID, ID_LENGTH, CallFormat
from edgespec.chat.jinja import Json
from edgespec.chat.scanner import Scanner, Waiting
from edgespec.chat.tools import Tool
from edgespec.message import ToolCall

SLACK = 32  # characters by which the head of a call may be longer than the format says


def pattern_of(text: str) -> str:
    """White space is free, and an id is the group of that name."""
    holes = HOLES | {ID: f"(?P<id>{HOLES[ID]})"}
    parts = re.split(f"([{''.join(HOLES)}])", text)
    return "".join(holes.get(part) or spaced_freely(part) for part in parts)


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
        arguments = ArgumentParser(scanner, self._tools[found["name"]], format.notation, self._write)
        if format.pairs and found["nothing"] is not None:
            self._write("{")
        elif format.pairs:
            yield from arguments.read_pairs(format.pairs, pattern_of(format.call_end))
        else:
            yield from arguments.read_object()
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


def read_calls(text: str, format: CallFormat, tools: Sequence[Tool]) -> list[tuple[str, Json]]:
    """The names and the arguments in a whole text that begins with calls."""
    scanner = Scanner()
    scanner.text, scanner.is_over, parser = text, True, CallParser(scanner, tools)
    next(parser.read(format, ""), None)
    with suppress(ValueError):
        return [(call.name, json.loads(call.arguments)) for call in parser.finished]
    return []
