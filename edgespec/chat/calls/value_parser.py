"""Reads a value whose spelling shows its type, in JSON, Python or Gemma's notation, and gives it as pieces of JSON."""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from edgespec.chat.calls.notation import Notation
from edgespec.chat.scanner import Scanner, Waiting
from edgespec.sampling.json_schema.shapes import parse_exactly

CONSTANTS = {"True": "true", "False": "false", "None": "null"}
SCALAR = r"(?:-?\d[\d.eE+-]*|true|false|null|True|False|None)(?=[^\w.:+-])"
PYTHON_ESCAPE = r"\\(?:x[\da-fA-F]{2}|U[\da-fA-F]{8}|[^xU])"
CONTROLS = {"a": "\a", "v": "\v", "'": "'"}  # that JSON lacks


def as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ValueParser:
    def __init__(self, scanner: Scanner, notation: Notation, write: Callable[[str], None]) -> None:
        self._scanner, self._notation, self._write = scanner, notation, write

    def read(self, is_outermost: bool = False) -> Waiting[None]:
        """It leaves out the last brace of the outermost value."""
        delimiter, open_signs = self._notation.delimiter, list[str]()
        quote = "|".join([re.escape(delimiter)] * bool(delimiter) + ['"', "'"])
        item = rf"\s*(?:(?P<quote>{quote})|(?P<scalar>{SCALAR})|(?P<sign>[][{{}},:]))"
        while True:
            found = yield from self._scanner.take(item)
            if found["quote"]:
                yield from self._read_string(found["quote"])
            elif sign := found["sign"]:
                open_signs[:] = open_signs[:-1] if sign in "]}" else open_signs + [sign] * (sign in "[{")
                self._write("" if is_outermost and not open_signs else sign + " " * (sign in ",:"))
                if delimiter and sign in "{," and open_signs[-1:] == ["{"]:
                    yield from self._read_bare_key(quote)
            else:
                self._write(CONSTANTS.get(found["scalar"], found["scalar"]))
            if not open_signs:
                return

    def _read_bare_key(self, quote: str) -> Waiting[None]:
        """If one is next. It ends at the first colon that a value follows."""
        value = rf"\s*(?:{re.escape(self._notation.delimiter)}|[\[{{]|{SCALAR}(?=[\s,}}]))"
        found = yield from self._scanner.take(rf"\s*(?:(?={quote}|}})|(\S.*?)(?=:{value}))")
        self._write(as_json(found[1]) if found[1] else "")

    def _read_string(self, quote: str) -> Waiting[None]:
        self._write('"')
        if quote == self._notation.delimiter:
            yield from self._scanner.until([quote], lambda text: self._write(as_json(text)[1:-1]))
            yield from self._scanner.take(re.escape(quote))
        else:
            while (text := (yield from self._scanner.take(rf"{PYTHON_ESCAPE}|[^\\{quote}]+|{quote}"))[0]) != quote:
                self._write(as_escape(text) if text[0] == "\\" else as_json(text)[1:-1])
        self._write('"')


def as_escape(escape: str) -> str:
    """JSON's own stay as they are. Python has more, and keeps a backslash that begins none."""
    if (letter := escape[1]) in '"\\/bfnrtu':
        return escape
    return as_json(chr(int(escape[2:], 16)) if letter in "xU" else CONTROLS.get(letter, escape))[1:-1]


def as_other_value(text: str, notation: Notation) -> str | None:
    """The JSON of what is no string, if the whole text spells that."""
    other = CONSTANTS.get(text, text)
    if notation.is_python and text.startswith(("[", "{")):
        scanner, pieces = Scanner(), list[str]()
        scanner.text = text
        with suppress(ValueError, OverflowError):  # of an escape for no character
            next(ValueParser(scanner, notation, pieces.append).read(), None)
        other = "" if scanner.text else "".join(pieces)
    with suppress(ValueError, RecursionError):
        if text == text.strip() and not isinstance(parse_exactly(other), str):
            return other
    return None
