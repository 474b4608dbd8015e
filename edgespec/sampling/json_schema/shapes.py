"""What a schema allows, with its references, intersections and defaults worked out.

A node stands for a schema. Its value has one of the node's shapes, and the shapes of arrays and objects hold nodes.
A number that is written with a point or an exponent is a Fraction, and so exact.
"""

import json
import time
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import regex

from edgespec.cancellation import check_cancelled
from edgespec.sampling.json_schema.patterns import Pattern

Rational = int | Fraction


@dataclass(eq=False)
class Node:
    shapes: list["Shape"] = field(default_factory=list)  # none if no value is valid


@dataclass(frozen=True, eq=False)
class Constant:
    value: str | Rational | bool | None


@dataclass(frozen=True)
class Number:
    is_integer: bool = False
    low: Rational | None = None
    high: Rational | None = None
    excludes_low: bool = False
    excludes_high: bool = False
    step: Fraction | None = None  # of which it is a multiple

    def has(self, value: Rational) -> bool:
        if self.low is not None and (value <= self.low if self.excludes_low else value < self.low):
            return False
        if self.high is not None and (value >= self.high if self.excludes_high else value > self.high):
            return False
        return not (self.is_integer and value % 1) and not (self.step and value % self.step)


@dataclass(frozen=True)
class Text:
    least: int = 0
    most: int | None = None
    patterns: tuple[Pattern, ...] = ()
    # These two are for an object's other keys.
    barred_patterns: tuple[Pattern, ...] = ()
    barred_texts: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class Array:
    first: tuple[Node, ...]  # one for each of its first items
    rest: Node
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Object:
    named: dict[str, Node]  # in the schema's order
    required: frozenset[str]
    others: tuple[tuple[Text, Node], ...]  # further keys, and their values
    least: int
    most: int | None
    is_closed_by_default: bool  # the schema would take further keys, but does not ask for them


Shape = Constant | Number | Text | Array | Object


def parse_exactly(text: str) -> Any:  # noqa: ANN401 - any JSON
    """Raises ValueError for a text that is no JSON, or has a number beyond a double's range."""

    def fraction(number: str) -> Fraction:
        if len(number.lower().partition("e")[2].lstrip("+-0")) > 3 or not abs(float(number)) < float("inf"):
            raise ValueError(f"{number} is out of range")
        return Fraction(number)

    return json.loads(text, parse_float=fraction, parse_constant=fraction)


def is_number(value: object) -> bool:
    return type(value) in (int, Fraction)


def key_of(value: object) -> object:
    """Two values have equal keys if JSON Schema calls them equal. For Python, True would be 1."""
    if isinstance(value, dict):
        return frozenset((key, key_of(item)) for key, item in value.items())
    return tuple(map(key_of, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def strings_of(node: Node) -> list[str | Text]:
    found = (shape.value if isinstance(shape, Constant) else shape for shape in node.shapes)
    return [each for each in found if isinstance(each, str | Text)]


def is_within(count: int, shape: Text | Array | Object) -> bool:
    return shape.least <= count and (shape.most is None or count <= shape.most)


class Judge:
    """Says whether values fit shapes. It raises TimeoutError once its thread has computed for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.thread_time() + seconds
        self._compiled: dict[Pattern, regex.Pattern[str]] = {}
        self._verdicts: dict[tuple[Node, int], tuple[bool, object]] = {}  # with the value, so that its id stays its own

    def check_time(self) -> float:
        """Returns the seconds that are left."""
        check_cancelled()
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def finds(self, pattern: Pattern, text: str) -> bool:
        if pattern not in self._compiled:
            self._compiled[pattern] = pattern.compiled()
        return bool(self._compiled[pattern].search(text, timeout=self.check_time(), concurrent=True))

    def accepts(self, node: Node, value: object) -> bool:
        if (key := (node, id(value))) not in self._verdicts:
            self.check_time()
            self._verdicts[key] = any(self.fits(shape, value) for shape in node.shapes), value
        return self._verdicts[key][0]

    def fits(self, shape: Shape, value: Any) -> bool:  # noqa: ANN401 - any JSON
        if isinstance(shape, Constant):
            return not isinstance(value, list | dict) and key_of(shape.value) == key_of(value)
        if isinstance(shape, Number):
            return is_number(value) and shape.has(value)
        if isinstance(shape, Text):
            return (
                isinstance(value, str)
                and is_within(len(value), shape)
                and value not in shape.barred_texts
                and all(self.finds(pattern, value) for pattern in shape.patterns)
                and not any(self.finds(pattern, value) for pattern in shape.barred_patterns)
            )
        if isinstance(shape, Array):
            return (
                isinstance(value, list)
                and is_within(len(value), shape)
                and all(map(self.accepts, [*shape.first, *[shape.rest] * len(value)], value))
            )
        return (
            isinstance(value, dict)
            and is_within(len(value), shape)
            and shape.required <= value.keys()
            and all(self.accepts(self.node_for(shape, key), item) for key, item in value.items())
        )

    def node_for(self, shape: Object, key: str) -> Node:
        """Of that key's value."""
        return shape.named.get(key) or next((node for keys, node in shape.others if self.fits(keys, key)), Node())

    def are_apart(self, written: Shape, valid: Shape, depth: int = 4) -> bool:
        """Whether it is plain that nothing which a grammar writes for the first is valid for the second's schema."""
        if isinstance(written, Constant):
            return not self.fits(valid, written.value)
        if isinstance(valid, Constant):
            return not self.fits(written, valid.value)
        if isinstance(written, Number) and isinstance(valid, Number):
            return lies_below(written, valid) or lies_below(valid, written)
        if type(written) is not type(valid) or isinstance(written, Number) or isinstance(valid, Number):
            return True
        if any(a.most is not None and a.most < b.least for a, b in ((written, valid), (valid, written))):
            return True
        if not (isinstance(written, Object) and isinstance(valid, Object) and depth):
            return False
        self.check_time()
        return any(
            all(
                self.are_apart(ours, theirs, depth - 1)
                for ours in self.node_for(written, key).shapes
                for theirs in self.node_for(valid, key).shapes
            )
            for key in written.required | valid.required
            if key in valid.named or not valid.is_closed_by_default
        )


def lies_below(lower: Number, upper: Number) -> bool:
    if lower.high is None or upper.low is None:
        return False
    return lower.high < upper.low or (lower.high == upper.low and (lower.excludes_high or upper.excludes_low))
