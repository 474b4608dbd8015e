"""Finds the types of values whose spelling does not show them, from the branches of the tool's schema."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

from edgespec.chat.calls.notation import ITEM
from edgespec.chat.calls.value_parser import as_json
from edgespec.sampling.json_schema.shapes import (
    Array,
    Judge,
    Node,
    Number,
    Object,
    is_within,
    parse_exactly,
)

MAX_SECONDS = 0.5  # for one argument. Past them, a value has the type that it looks like


class Readings(NamedTuple):
    """What a written value may be. At least one is given."""

    string: str | None
    other: str | None  # in JSON


Written = Readings | list[tuple[str, "Written"]]  # or the elements inside an element


class Branches:
    """Follows the branches that fit a call's arguments so far. JSON is held back while they disagree about it."""

    def __init__(self, branches: Sequence[Object], write: Callable[[str], None]) -> None:
        self._branches, self._write = list(branches), write
        self._keys: set[str] = set()
        self._held: list[str | dict[Object, str]] = []

    def write(self, text: str) -> None:
        if self._held:
            self._held.append(text)
        else:
            self._write(text)

    def node_for(self, key: str) -> Node:
        """All that its value may be."""
        with suppress(TimeoutError):
            judge = Judge(MAX_SECONDS)
            return Node([shape for branch in self._branches for shape in judge.node_for(branch, key).shapes])
        return Node()

    def add(self, key: str, value: Written, is_written: bool) -> None:
        """Drops the branches that the argument does not fit. It writes the value, unless that has been done."""
        self._keys.add(key)
        readings: dict[Object, str] = {}
        if self._branches[1:] or not is_written:
            with suppress(TimeoutError, RecursionError):
                reader = Reader()
                found = {branch: reader.read(value, reader.judge.node_for(branch, key)) for branch in self._branches}
                readings = {branch: text for branch, text in found.items() if text}
        self._branches = list(readings) or self._branches
        if not is_written:
            self._held.append(readings or likeliest(value))
        self._release()

    def finish(self) -> None:
        """Of the branches that are left, the one with the fewest strings wins: 30 is a number where it may be one."""
        whole = [b for b in self._branches if b.required <= self._keys and is_within(len(self._keys), b)]
        disputed = [piece for piece in self._held if isinstance(piece, dict)]
        self._branches = [min(whole or self._branches, key=lambda b: sum(piece[b][0] == '"' for piece in disputed))]
        self._release()

    def _release(self) -> None:
        for at, piece in enumerate(self._held):
            texts = {piece} if isinstance(piece, str) else {piece[branch] for branch in self._branches}
            if len(texts) > 1:
                del self._held[:at]
                return
            self._write(texts.pop())
        self._held.clear()


class Reader:
    """Serves one argument."""

    def __init__(self) -> None:
        self.judge = Judge(MAX_SECONDS)
        self._known: dict[tuple[int, Node], str | None] = {}

    def read(self, value: Written, node: Node) -> str | None:
        """As JSON that the node accepts. None if there is no such reading."""
        if (key := (id(value), node)) not in self._known:
            self._known[key] = self._elements(value, node) if isinstance(value, list) else self._text(value, node)
        return self._known[key]

    def _text(self, value: Readings, node: Node) -> str | None:
        is_a_string = value.string is not None and self.judge.accepts(node, value.string)
        with suppress(ValueError):
            other = parse_exactly(value.other or "")
            if is_a_string and isinstance(other, Fraction):  # an integer is written without a point, unlike "1.0"
                node = Node([shape for shape in node.shapes if not (isinstance(shape, Number) and shape.is_integer)])
            if self.judge.accepts(node, other):
                return value.other
        if is_a_string:
            return as_json(value.string or "")
        return self._elements([], node) if value.string == "" else None

    def _elements(self, elements: list[tuple[str, Written]], node: Node) -> str | None:
        keys = [key for key, _ in elements]
        for shape in sorted(node.shapes, key=lambda shape: not isinstance(shape, Array)):
            if isinstance(shape, Array) and set(keys) <= {ITEM} and is_within(len(keys), shape):
                nodes = [*shape.first, *[shape.rest] * len(keys)]
            elif isinstance(shape, Object) and shape.required <= set(keys) and is_within(len(keys), shape):
                nodes = [self.judge.node_for(shape, key) for key in keys]
            else:
                continue
            texts = [self.read(value, inner) or "" for (_, value), inner in zip(elements, nodes, strict=False)]
            if all(texts):
                return joined(keys, texts, isinstance(shape, Array))
        return None


def likeliest(value: Written) -> str:
    """For a value that fits no branch, as one may that no grammar has held."""
    if isinstance(value, Readings):
        return value.other or as_json(value.string or "")
    keys = [key for key, _ in value]
    return joined(keys, [likeliest(inner) for _, inner in value], set(keys) == {ITEM})


def joined(keys: list[str], texts: list[str], is_array: bool) -> str:
    if is_array:
        return f"[{', '.join(texts)}]"
    return "{" + ", ".join(f"{as_json(key)}: {text}" for key, text in zip(keys, texts, strict=True)) + "}"
