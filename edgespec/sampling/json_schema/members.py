"""Writes the rules for the members of an object: each key once, and the required ones all present.

Rules for every order would be exponential. So they are llguidance's parametric rules, which carry 64 bits:

    | a flag for each key that may come anywhere ... | place in the sequence | count of the keys that are not required |

The sequence has the keys that keep the schema's order. In an object whose order is free, those are the required ones
for which no flag is left. An optional key without a flag may come twice, as may a key that the schema does not name.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from edgespec.sampling.json_schema.shapes import Node, Object, Text
from edgespec.sampling.lark import Lark

BITS = 64
Member = Callable[[str | Text, Node], str]  # gives the expression for a key and its value


def may_be_empty(shape: Object) -> bool:
    return not shape.required and not shape.least


def members_rule(lark: Lark, shape: Object, member: Member, separator: str, closing: str, in_order: bool) -> str | None:
    """An expression for one member or more, and then `closing`. None if the object can have no member."""
    shape = replace(shape, others=tuple(other for other in shape.others if other[1].shapes))
    if shape.most == 0 or not (shape.others or any(node.shapes for node in shape.named.values())):
        return None
    if not shape.named and shape.least <= 1 and shape.most is None:  # a long map is read faster as a plain repeat
        one = lark.rule(" | ".join(member(keys, node) for keys, node in shape.others))
        return f"{one} ({separator} {one})* {closing}"
    return Members(lark, shape, in_order).write(member, separator, closing)


class Members:
    def __init__(self, lark: Lark, shape: Object, in_order: bool) -> None:
        self._lark, self._shape, self._in_order = lark, shape, in_order
        names = [name for name, node in shape.named.items() if node.shapes]
        required = [name for name in names if name in shape.required]
        self._least = max(0, shape.least - len(required))
        self._most = None if shape.most is None else shape.most - len(required)
        count_at = BITS - max(self._least, self._most or 0).bit_length()
        has_sequence = in_order or len(required) > count_at
        self._place_at = count_at - (len(names).bit_length() if has_sequence else 0)
        self._count, self._place = f"[{count_at}:{BITS}]", f"[{self._place_at}:{count_at}]"
        self._keeps_count = (1 << BITS) - (1 << count_at)  # a mask
        optional = [name for name in names if name not in shape.required and self._most != 0]
        flags = 0 if in_order else self._place_at
        self._flagged = (required + optional)[:flags]
        self._sequence = (
            [name for name in names if name in shape.required or self._most != 0] if in_order else required[flags:]
        )
        self._loose = [] if in_order else optional[max(0, flags - len(required)) :]
        self._others = shape.others if self._most != 0 else ()
        self._next, self._after = lark.name(), lark.name()

    def write(self, member: Member, separator: str, closing: str) -> str:
        shape, ways = self._shape, []

        def add(key: str | Text, node: Node, changes: list[str], *conditions: str) -> None:
            if key not in shape.required:
                changes += [f"incr({self._count})"] if self._keeps_count else []
                conditions += (self._has_room(),)
            ways.append(f"{member(key, node)} {self._after_changes(changes)}{only_if(every(*conditions))}")

        for bit, name in enumerate(self._flagged):
            add(name, shape.named[name], [f"set_bit({bit})"], f"bit_clear({bit})")
        due, optional_left = 0, sum(name not in shape.required for name in self._sequence)
        for at, name in enumerate(self._sequence):  # `due` is the place after the latest required key
            # No key may be skipped if too few would then be left.
            enough = "" if self._others or self._loose or self._flagged else self._has(self._least - optional_left)
            is_its_turn = f"le({self._place}, {at})", f"ge({self._place}, {due})" if due else ""
            add(name, shape.named[name], self._move_to(at + 1), *is_its_turn, enough)
            due, optional_left = (at + 1, optional_left) if name in shape.required else (due, optional_left - 1)
        flagged = len(shape.required.intersection(self._flagged))
        is_complete = every(f"is_ones([0:{flagged}])" if flagged else "", f"ge({self._place}, {due})" if due else "")
        for name in self._loose:
            add(name, shape.named[name], [])
        for keys, node in self._others:
            if self._in_order and self._sequence:
                add(keys, node, self._move_to(len(self._sequence)), is_complete)
            else:
                add(keys, node, [])
        self._lark.define(f"{self._next}::_", " | ".join(ways))
        may_go_on = every(self._has_room(), self._has_keys_left())
        may_go_on = f"or(not({is_complete}), {may_go_on})" if is_complete and may_go_on else may_go_on
        may_end = every(is_complete, self._has(self._least))
        ends = f"{separator} {self._next}::_{only_if(may_go_on)} | {closing}{only_if(may_end)}"
        self._lark.define(f"{self._after}::_", ends)
        return f"{self._next}::0x0"

    def _has(self, count: int) -> str:
        return f"ge({self._count}, {count})" if count > 0 else ""

    def _has_room(self) -> str:
        return f"lt({self._count}, {self._most})" if self._most else ""

    def _has_keys_left(self) -> str:
        if self._others or self._loose:
            return ""
        flags = f"is_ones([0:{len(self._flagged)}])" if self._flagged else ""
        return f"not({every(flags, f'eq({self._place}, {len(self._sequence)})' if self._sequence else '')})"

    def _move_to(self, place: int) -> list[str]:
        if not self._in_order:
            return [f"incr({self._place})"]
        bits = f"0x{place << self._place_at:x}"
        return [f"bit_and(0x{self._keeps_count:x})", f"bit_or({bits})"] if self._keeps_count else [bits]

    def _after_changes(self, changes: list[str]) -> str:
        """A rule passes its bits on with one change, so each further change takes a rule of its own."""
        target = self._after
        for change in reversed(changes[1:]):
            self._lark.define(f"{(name := self._lark.name())}::_", f"{target}::{change}{only_if('')}")
            target = name
        return f"{target}::{changes[0] if changes else '_'}"


def every(*conditions: str) -> str:
    """An empty condition always holds."""
    return functools.reduce(lambda both, one: f"and({both}, {one})" if both and one else both or one, conditions, "")


def only_if(condition: str) -> str:
    """llguidance writes a rule that has no condition into its users, and then fails on the bits that they pass."""
    return f" %if {condition or 'ge(_, 0)'}"
