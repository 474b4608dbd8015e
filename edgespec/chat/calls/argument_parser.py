"""Reads a call's arguments as they are written, and gives them as pieces of JSON. The grammar has kept them valid."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from edgespec.chat.calls.notation import BARE_KEY, Notation, Pairs
from edgespec.chat.scanner import Scanner, Waiting
from edgespec.chat.tools import Tool
from edgespec.sampling.schemas import properties_of, type_of, types_of

CONSTANTS = {"True": "true", "False": "false", "None": "null"}
SCALAR = r"(?:-?\d[\d.eE+-]*|true|false|null|True|False|None)(?=[^\w.:+-])"


def spaced_freely(text: str) -> str:
    """A pattern for the text, with any white space or none in place of its own."""
    return r"\s*".join(map(re.escape, re.split(r"\s+", text)))


def one_of(names: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True)))


def as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ArgumentParser:
    """Serves one call. It writes all but the last brace, so that a call which is cut off is never valid."""

    def __init__(self, scanner: Scanner, tool: Tool, notation: Notation, write: Callable[[str], None]) -> None:
        self._scanner, self._tool, self._notation, self._write = scanner, tool, notation, write

    def read_object(self) -> Waiting[None]:
        return self._read_value(is_outermost=True)

    def read_pairs(self, pairs: Pairs, end: str) -> Waiting[None]:
        """At least one pair, and then the text that the pattern `end` matches."""
        scanner, schema = self._scanner, self._tool.parameters
        properties = properties_of(schema, schema)
        opens = one_of([text for text in (pairs.string_open, pairs.value_open) if text])
        more = f"(?P<more>{spaced_freely(pairs.separator)})|{end}"
        self._write("{")
        while True:
            key = yield from scanner.take(rf"\s*({one_of(list(properties)) or BARE_KEY})({opens})")
            self._write(as_json(key[1]) + ": ")
            types = types_of(properties.get(key[1], {}), schema)
            if key[2] != pairs.string_open or (pairs.string_open == pairs.value_open and "string" not in types):
                yield from self._read_value()
                yield from scanner.take(r"\s*" + spaced_freely(pairs.value_close))
            elif types == {"string"} or pairs.string_open != pairs.value_open:
                yield from self._read_raw_string(pairs.string_close)
            else:
                text = yield from scanner.take(f"(.*?){re.escape(pairs.string_close)}")
                self._write(as_one_of(text[1], types))
            if (yield from scanner.take(rf"\s*(?:{more})"))["more"] is None:
                return
            self._write(", ")

    def _read_value(self, is_outermost: bool = False) -> Waiting[None]:
        """It leaves out the last brace of the outermost value."""
        delimiter, depth = self._notation.delimiter, 0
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
