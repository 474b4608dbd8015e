"""Writes the terminals for strings, in which each character may have any of its spellings."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from edgespec.sampling.json_schema import characters
from edgespec.sampling.json_schema.characters import EVERYTHING, Ranges, among, as_class, between, without
from edgespec.sampling.json_schema.patterns import Characters, Choice, Repeat, Row, Tree
from edgespec.sampling.json_schema.shapes import Text
from edgespec.sampling.lark import Lark, has_a_text, quoted

ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
PYTHON_ESCAPES = ESCAPES | {"'": "'", "\a": "a", "\v": "v"}
# No writer of JSON escapes these. Where the schema gives the text, they keep one spelling, so its tokens are forced.
NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_ .-]+|(.)", re.DOTALL)


class Quoting(NamedTuple):
    mark: str  # on both sides. Without one, a string has no escapes
    is_python: bool = False


RAW, IN_JSON = Quoting(""), Quoting('"')


class Strings:
    """Its expressions are for use in terminals, and include the marks."""

    def __init__(self, lark: Lark, quoting: Quoting) -> None:
        self._lark, self._quoting = lark, quoting
        self._characters: dict[Ranges, str] = {}
        self._written: dict[object, str] = {}

    def of(self, text: str | Text) -> str:
        if isinstance(text, Text):
            return self._once(text, lambda: self._text(text))
        if not self._quoting.mark:
            return quoted(text)
        pieces = NEVER_ESCAPED.finditer(text)
        return self._enclosed(" ".join(self._character(among(p[1])) if p[1] else quoted(p[0]) for p in pieces))

    def _once(self, key: object, body: Callable[[], str]) -> str:
        if key not in self._written:
            self._written[key] = self._lark.terminal(body())
        return self._written[key]

    def _text(self, text: Text) -> str:
        anything = self._character(EVERYTHING)
        if self._quoting.is_python and text == Text():  # it keeps a backslash that begins no escape, as in '\d+'
            escapes = among("".join(PYTHON_ESCAPES.values()) + "NUux01234567\r\n")
            anything = rf"{anything} | /\\{as_class(characters.complement(escapes))}/"
        has_length = text.least or text.most is not None or not text.patterns
        wanted = [self._tree(pattern.tree) for pattern in text.patterns]
        wanted += [repeated(anything, text.least, text.most)] if has_length else []
        barred = [self._tree(pattern.tree) for pattern in text.barred_patterns]
        barred += [" ".join(self._character(among(one)) for one in each) or '""' for each in sorted(text.barred_texts)]
        but = f" & ~({self._enclosed(' | '.join(barred))})" if barred else ""
        return f"({self._enclosed(' & '.join(wanted))}){but}"

    def _enclosed(self, body: str) -> str:
        mark = quoted(self._quoting.mark)
        return f"{mark} ({body or quoted('')}) {mark}"

    def _tree(self, tree: Tree) -> str:
        match tree:
            case Characters(ranges):
                return self._character(ranges)
            case Repeat(item, least, most):
                return self._once(tree, lambda: repeated(self._tree(item), least, most))
            case Choice(items):
                return self._once(tree, lambda: " | ".join(map(self._tree, items)))
            case Row(items) if items:
                return self._once(tree, lambda: " ".join(map(self._tree, items)))
        return '""'

    def _character(self, ranges: Ranges) -> str:
        if ranges not in self._characters:
            self._characters[ranges] = self._lark.terminal(f"/{spellings(ranges, self._quoting)}/")
        return self._characters[ranges]


def repeated(expression: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"({expression}){{{least},{'' if most is None else most}}}"


@functools.lru_cache(maxsize=128)
def spellings(ranges: Ranges, quoting: Quoting) -> str:
    """A regular expression for any one of these characters."""
    if not quoting.mark:
        return as_class(without(ranges, ()))
    # A template that writes Python leaves a string's new lines as they are.
    unwritten = among(quoting.mark + "\\") + (() if quoting.is_python else ((0, 0x1F),))
    escapes = PYTHON_ESCAPES if quoting.is_python else ESCAPES
    letters = "".join(letter for character, letter in escapes.items() if characters.has(ranges, character))
    ways = [as_class(without(ranges, unwritten)), *[rf"\\{as_class(among(letters))}"] * bool(letters)]
    ways.append(rf"\\u{hexadecimal(between(without(ranges, ()), 0, 0xFFFF), 4)}")
    beyond = tuple((first - 0x10000, last - 0x10000) for first, last in between(ranges, 0x10000, 0x10FFFF))
    for lows, highs in by_leading_digit(beyond, 0x400).items():
        high, low = moved(characters.union((high, high) for high in highs), 0xD800), moved(lows, 0xDC00)
        ways.append(rf"\\u{hexadecimal(high, 4)}\\u{hexadecimal(low, 4)}")
    if quoting.is_python:
        ways += [rf"\\x{hexadecimal(between(ranges, 0, 0xFF), 2)}", rf"\\U{hexadecimal(without(ranges, ()), 8)}"]
    return "|".join(ways)


@functools.lru_cache(maxsize=256)
def hexadecimal(ranges: Ranges, width: int) -> str:
    """A regular expression for these numbers, with that many digits in either case."""
    if not (ranges and width):
        return "" if ranges else as_class(())
    ways = []
    for rests, digits in by_leading_digit(ranges, 16 ** (width - 1)).items():
        ways.append(as_class(among("".join(f"{digit:x}{digit:X}" for digit in digits))) + hexadecimal(rests, width - 1))
    return f"({'|'.join(ways)})" if ways[1:] else ways[0]


def by_leading_digit(ranges: Ranges, unit: int) -> dict[Ranges, list[int]]:
    """The quotients by `unit`, grouped by the remainders that go with each."""
    rests: dict[int, list[tuple[int, int]]] = {}
    for first, last in ranges:
        for digit in range(first // unit, last // unit + 1):
            rests.setdefault(digit, []).append((max(first - digit * unit, 0), min(last - digit * unit, unit - 1)))
    groups: dict[Ranges, list[int]] = {}
    for digit, rest in rests.items():
        groups.setdefault(tuple(rest), []).append(digit)
    return groups


def moved(ranges: Ranges, offset: int) -> Ranges:
    return tuple((first + offset, last + offset) for first, last in ranges)


def can_be_written(text: Text) -> bool:
    """Whether any string has this shape."""
    if text.most is not None and text.least > text.most:
        return False
    if not (text.patterns or text.barred_patterns):
        return True
    lark = Lark({})
    return has_a_text(lark.text(lark.terminal(f'"a" {Strings(lark, RAW).of(text)}')))
