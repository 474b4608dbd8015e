"""Reads calls as they are written, and gives their arguments as pieces of JSON. The grammar has kept them valid."""

import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import regex

from edgespec.chat.calls.argument_parser import ArgumentParser
from edgespec.chat.calls.format import ID_LENGTH, CallFormat
from edgespec.chat.calls.heads import head_pattern
from edgespec.chat.jinja import Json
from edgespec.chat.scanner import Scanner, Waiting
from edgespec.chat.spelling import pattern_of
from edgespec.chat.tools import Tool
from edgespec.message import ToolCall


class CallParser:
    """Serves one run of calls."""

    def __init__(self, scanner: Scanner, tools: Sequence[Tool]) -> None:
        self._scanner, self._tools = scanner, {tool.name: tool for tool in tools}
        self.pieces: list[ToolCall] = []  # that are new; whoever reads them empties the list
        self.finished: list[ToolCall] = []
        self._call = ToolCall("", "", "")
        self._written: list[str] = []  # of its arguments

    @property
    def is_in_a_call(self) -> bool:
        return bool(self._call.id) and not (self.finished and self.finished[-1].id == self._call.id)

    def read(self, format: CallFormat, several: bool = True) -> Waiting[None]:
        """From the first call's opening to the end of the closing. It never returns from a call that is cut off."""
        names = list(self._tools)
        head = yield from self._next(head_pattern(format, format.opening, names))
        while head:
            yield from self._read_call(format, head)
            if not (several and format.between):
                break
            head = yield from self._next(head_pattern(format, format.between, names))
        # A longer variant of the closing may still come while the text is the start of one.
        closing, scanner = rf"\s*{pattern_of(format.closing)}", self._scanner
        while regex.fullmatch(f"{closing}\0", scanner.text, partial=True):
            if scanner.is_over:  # a closing that is cut off is no content either
                scanner.skip(len(scanner.text))
                return
            yield
        scanner.skip(match.end() if (match := regex.match(closing, scanner.text)) else 0)

    def _next(self, pattern: str) -> Waiting[regex.Match[str] | None]:
        """The head that comes next, if one does. One that the reply's end cuts off is dropped with its call."""
        scanner, compiled = self._scanner, regex.compile(rf"\s*{pattern}")
        while (head := compiled.match(scanner.text, partial=True)) and head.partial:
            yield
        return head

    def _read_call(self, format: CallFormat, head: regex.Match[str]) -> Waiting[None]:
        found, scanner, end = head.groupdict(), self._scanner, pattern_of(format.call_end)
        scanner.skip(head.end() if found["arguments"] is None else head.start("arguments"))
        self._begin(found["name"], found.get("id") or "")
        arguments = ArgumentParser(scanner, self._tools[found["name"]], format.notation, self._write)
        if found["arguments"] is None:
            self._write("{")
        elif format.pairs:
            yield from arguments.read_pairs(format.pairs, end)
        else:
            yield from arguments.read_object()
            # An id that follows the arguments is too late for a stream, which has named the call.
            yield from scanner.take(rf"\s*{end}" if format.call_end else "")
        self._write("}")  # only now, so that a call which is cut off is never valid
        self.finished.append(replace(self._call, arguments="".join(self._written)))

    def _begin(self, name: str, own_id: str) -> None:
        """The model's own id ends ours, so that the template can be given it again."""
        id = f"call_{secrets.token_hex(8)}{(secrets.token_hex(ID_LENGTH) + own_id)[-ID_LENGTH:]}"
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
    next(parser.read(format), None)
    with suppress(ValueError):
        return [(call.name, json.loads(call.arguments)) for call in parser.finished]
    return []
