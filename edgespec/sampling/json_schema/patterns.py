"""Reads a schema's pattern: a regular expression as in JavaScript, with some habits of Python's and Rust's.

A grammar needs it as a tree, in which each character can then be given its escapes.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import regex

from edgespec.sampling.json_schema import characters
from edgespec.sampling.json_schema.characters import EVERYTHING, Ranges, among, complement, union

MAX_DEPTH = 50  # of groups in groups
MAX_UNROLLED = 100_000  # characters, with each repeat written out as often as it must come. `regex` compiles it so
CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "a": "\a", "b": "\b", "0": "\0"}
CLASSES: dict[str, Ranges] = {
    "d": among("0123456789"),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": union((*among("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (0x2000, 0x200A))),
}
COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Characters(NamedTuple):
    """Any one of them."""

    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Row:
    items: tuple["Tree", ...] = ()


@dataclass(frozen=True, eq=False)
class Choice:
    items: tuple["Tree", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Tree"
    least: int = 0
    most: int | None = None


class Anchor(NamedTuple):
    is_start: bool


Tree = Characters | Row | Choice | Repeat | Anchor
NOTHING, ANY_TEXT = Row(), Repeat(Characters(EVERYTHING))


class Pattern:
    """Raises ValueError if it cannot be read."""

    def __init__(self, source: str) -> None:
        self._text, self._at, self._flags = source, 0, set[str]()
        self._for_python: list[str] = []
        self.is_exact = True  # if not, the tree allows more than the pattern, and never less
        tree = self._choice(0)
        if self._at < len(source):
            raise ValueError("it closes a group that it has not opened")
        if unrolled_size(tree) > MAX_UNROLLED:
            raise ValueError(f"its repeats ask for more than the limit of {MAX_UNROLLED:,} characters")
        self.size = len(source) + sum(map(len, self._for_python)) // 20  # a class such as \p{L} has hundreds of ranges
        if not self.is_exact:
            self.compiled()  # a backreference may lead nowhere
        self.tree = self._padded(tree, ANY_TEXT, ANY_TEXT)  # of a whole string that has a match. It has no anchors

    def compiled(self) -> "regex.Pattern[str]":
        """It is not kept, because it may take a thousand times the memory of its source."""
        try:
            return regex.compile("".join(self._for_python), cache_pattern=False)
        except regex.error as error:
            raise ValueError(f"the pattern {self._text!r} is wrong: {error}") from error

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern, re.DOTALL | re.ASCII).match(self._text, self._at):
            self._at = found.end()
        return found

    def _choice(self, depth: int) -> Tree:
        rows: list[list[Tree]] = [[]]
        while self._at < len(self._text) and self._text[self._at] != ")":
            if "x" in self._flags and self._take(r"\s+|#[^\n]*"):
                continue
            if self._take(r"\|"):
                self._for_python.append("|")
                rows.append([])
            elif found := self._take(r"\(\?([imsux]*)(?:-([imsux]+))?\)"):
                self._flags = (self._flags | set(found[1])) - set(found[2] or "")
            elif found := self._take(r"([*+?]|\{(?=,?\d)(\d{0,9})(,(\d{0,9}))?\})[?+]?"):
                if not rows[-1]:
                    raise ValueError(f"it has nothing to repeat before {found[0]}")
                rows[-1].append(self._repeat(rows[-1].pop(), found))
            else:
                rows[-1].append(self._group(depth + 1) if self._take(r"\(") else self._atom())
        ways = tuple(Row(tuple(row)) for row in rows)
        return Choice(ways) if ways[1:] else ways[0]

    def _repeat(self, item: Tree, found: re.Match[str]) -> Tree:
        if isinstance(item, Repeat):
            raise ValueError("it repeats a repeat, without a group")
        self._for_python.append(found[1])
        if found[1] in COUNTS:
            return Repeat(item, *COUNTS[found[1]])
        least, most = int(found[2] or 0), found[4] if found[3] else found[2]
        if most and int(most) < least:
            raise ValueError(f"it has the repeat {found[1]}, whose counts are out of order")
        return Repeat(item, least, int(most) if most else None)

    def _group(self, depth: int) -> Tree:
        if depth > MAX_DEPTH:
            raise ValueError(f"its groups lie more than the limit of {MAX_DEPTH} deep")
        flags, look = self._flags, self._take(r"\?<?[=!]")
        if found := not look and self._take(r"\?([imsux]*)(?:-([imsux]+))?:"):
            self._flags = (flags | set(found[1])) - set(found[2] or "")
            self._for_python.append("(?:")
        else:
            opening = look or self._take(r"\?P?<\w+>")
            self._for_python.append(f"({opening[0] if opening else ''}")
        inner, self._flags = self._choice(depth), flags
        if not self._take(r"\)"):
            raise ValueError("it has an unclosed group")
        self._for_python.append(")")
        if not look:
            return inner
        self.is_exact = False
        return Row((Repeat(inner, 0, 0),))  # which matches nothing, and still counts towards the size

    def _atom(self) -> Tree:
        if found := self._take(r"(\^|\\A)|\$|\\[zZ]"):
            if "m" in self._flags and found[0] in "^$":
                return self._unenforced(f"(?m:{found[0]})", NOTHING)
            self._for_python.append(r"(?:\A)" if found[1] else r"(?:\Z)")
            return Anchor(bool(found[1]))
        if found := self._take(r"\\[bB]"):
            return self._unenforced(f"(?a:{found[0]})", NOTHING)
        if found := self._take(r"\\([1-9]\d?)|\\k<(\w+)>"):
            return self._unenforced(rf"\g<{found[1] or found[2]}>", Row((ANY_TEXT,)))
        if self._take(r"\."):
            ranges = EVERYTHING if "s" in self._flags else complement(among("\n"))
        else:
            ranges = self._class(0) if self._take(r"\[") else self._cased(self._member())
        self._for_python.append(characters.as_class(ranges := characters.without(ranges, ())))
        return Characters(ranges)

    def _unenforced(self, for_python: str, stand_in: Tree) -> Tree:
        self._for_python.append(for_python)
        self.is_exact = False
        return stand_in

    def _cased(self, ranges: Ranges) -> Ranges:
        return characters.in_either_case(ranges) if "i" in self._flags else ranges

    def _class(self, depth: int) -> Ranges:
        """After its opening bracket."""
        is_negated, within = self._take(r"\^"), EVERYTHING
        # A first ] is a member, as in Python, if another follows. Otherwise the class is empty, as in JavaScript.
        members = list(among("]") if self._take(r"\](?=[^\[]*\])") else ())
        while not self._take(r"\]"):
            if self._at == len(self._text) or depth > MAX_DEPTH:
                raise ValueError("it has an unclosed class of characters")
            if found := self._take(r"\[:(\w+):\]"):
                members += characters.between(characters.with_property(found[1]), 0, 0x7F)
            elif self._take(r"&&\["):
                within = characters.without(within, complement(self._class(depth + 1)))
            elif is_one(first := self._member()) and self._take(r"-(?![\]]|\\[dDwWsSpP]|$)"):
                if (last := self._member()) < first:
                    raise ValueError("it has a range of characters that is out of order")
                members.append((first[0][0], last[0][0]))
            else:
                members += first
        ranges = characters.without(self._cased(union(members)), complement(within))
        return complement(ranges) if is_negated else ranges

    def _member(self) -> Ranges:
        """A character, or an escape for one or for a class."""
        if found := self._take(r"\\u([dD][89abAB]\w\w)\\u([dD][c-fC-F]\w\w)"):
            return among(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self._take(r"\\(?:[xu]\{(\w{1,6})\}|x(\w\w)|u(\w{4})|U(00\w{6}))"):
            return among(chr(int(found[found.lastindex or 0], 16)))
        if found := self._take(r"\\c([a-zA-Z])"):
            return among(chr(ord(found[1]) % 32))
        if found := self._take(r"\\([pP])(?:\{([\w =-]+)\}|([A-Z]))"):
            ranges = characters.with_property(found[2] or found[3])
            return ranges if found[1] == "p" else complement(ranges)
        if found := self._take(r"\\([dDwWsS])"):
            return CLASSES.get(found[1]) or complement(CLASSES[found[1].lower()])
        if found := self._take(rf"\\([{''.join(CONTROLS)}])"):
            return among(CONTROLS[found[1]])
        if found := self._take(r"\\[^a-zA-Z0-9]|[^\\]"):
            return among(found[0][-1])
        raise ValueError(f"it has the unknown escape {self._text[self._at : self._at + 2]}")

    def _padded(self, tree: Tree, before: Tree | None, after: Tree | None) -> Tree:
        """With what may stand between it and each end of the string. That is None if other parts stand there."""
        if not has_anchors(tree):
            return Row(tuple(part for part in (before, tree, after) if part))
        match tree:
            case Anchor(is_start):
                self.is_exact &= (before if is_start else after) is not None
                return (after if is_start else before) or NOTHING
            case Choice(items):
                return Choice(tuple(self._padded(item, before, after) for item in items))
            case Row(items):
                inner = list(items)
                while before and inner[:1] == [Anchor(is_start=True)]:
                    before, inner = NOTHING, inner[1:]
                while after and inner[-1:] == [Anchor(is_start=False)]:
                    after, inner = NOTHING, inner[:-1]
                *rest, last = inner or [NOTHING]
                padded = [self._padded(item, None if at else before, None) for at, item in enumerate(rest)]
                return Row((*padded, self._padded(last, None if rest else before, after)))
            case Repeat(item, 0, 1):
                return self._padded(Choice((item, NOTHING)), before, after)
            case Repeat(item, least, most):
                return self._padded(Repeat(self._padded(item, None, None), least, most), before, after)
        return tree


def is_one(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def has_anchors(tree: Tree) -> bool:
    if isinstance(tree, Row | Choice):
        return any(map(has_anchors, tree.items))
    return has_anchors(tree.item) if isinstance(tree, Repeat) else isinstance(tree, Anchor)


def unrolled_size(tree: Tree) -> int:
    if isinstance(tree, Row | Choice):
        return max(1, sum(map(unrolled_size, tree.items)))
    if isinstance(tree, Repeat):
        return max(1, tree.least) * unrolled_size(tree.item)
    return 1 + len(tree.ranges) // 16 if isinstance(tree, Characters) else 1
