"""Writes the rules for the values of a node, in JSON. Other notations derive from it."""

import json

from edgespec.sampling.json_schema import numbers
from edgespec.sampling.json_schema.members import may_be_empty, members_rule, only_if
from edgespec.sampling.json_schema.shapes import Array, Constant, Node, Number, Object, Text
from edgespec.sampling.json_schema.strings import IN_JSON, Strings, repeated
from edgespec.sampling.lark import Lark, quoted

SPACE = r"/( |\r?\n[ \t]{0,64})?/"  # it has an end, because a small model may write nothing else


class JsonWriter:
    """A free layout has its keys in any order, and may have white space. A fixed one leaves more tokens forced.

    llguidance reads a terminal greedily and never goes back. So none here is the start of another that could follow
    the same text, and white space belongs to the sign beside it.
    """

    def __init__(self, lark: Lark, is_free: bool) -> None:
        self._lark, self._is_free, self._strings = lark, is_free, Strings(lark, IN_JSON)
        self._space = SPACE if is_free else ""
        self._colon, self.comma = (
            f'":" {SPACE}' if is_free else '": "',
            lark.terminal(f'"," {SPACE}' if is_free else '", "'),
        )
        self._numbers: dict[Number, str] = {}
        self._values: dict[Node, str] = {}
        # llguidance compiles a rule inside the first that names it, and overflows its stack some 2,000 rules deep.
        # So arrays and objects are only ever named by their number, as cases of one rule.
        self._table = lark.name()
        self._cases: dict[tuple[Array | Object, int], str] = {}  # by a shape, and the items that an array has had
        self._to_write: list[tuple[Array | Object, int]] = []

    def finish(self) -> None:
        """Writes the arrays and objects that have been named."""
        bodies: list[str] = []
        for shape, done in self._to_write:  # which grows meanwhile
            body = self._object(shape) if isinstance(shape, Object) else self._array(shape, done)
            bodies.append(f"{self._lark.rule(body)} %if eq(_, {len(bodies)})")
        if bodies:
            self._lark.define(f"{self._table}::_", " | ".join(bodies))

    def value(self, node: Node) -> str:
        if node not in self._values:
            words = self.words(node)
            ways = [self._lark.terminal(" | ".join(words))] if words else []
            self._values[node] = self._lark.rule(" | ".join(ways + self.phrases(node)))
        return self._values[node]

    def words(self, node: Node) -> list[str]:
        """The ways to write its value that may stand inside a terminal."""
        ways: list[str] = []
        for shape in node.shapes:
            if isinstance(shape, Constant):
                ways += self._string(shape.value) if isinstance(shape.value, str) else self._constant(shape)
            elif isinstance(shape, Text):
                ways += self._string(shape)
            elif isinstance(shape, Number) and not numbers.needs_a_rule(shape):
                if shape not in self._numbers:
                    self._numbers[shape] = numbers.number_terminal(self._lark, shape)
                ways.append(self._numbers[shape])
        return ways

    def phrases(self, node: Node) -> list[str]:
        """The other ways, which only a rule can hold."""
        ways = [self._case(shape) for shape in node.shapes if isinstance(shape, Array | Object)]
        large = [shape for shape in node.shapes if isinstance(shape, Number) and numbers.needs_a_rule(shape)]
        return ways + [numbers.number_rule(self._lark, shape) for shape in large]

    def _constant(self, constant: Constant) -> list[str]:
        value = constant.value
        if isinstance(value, bool | str | None):
            return [quoted(json.dumps(value))]
        return list(map(quoted, numbers.spellings_of(value)))

    def _string(self, text: str | Text) -> list[str]:
        return [self._strings.of(text)]

    def _member(self, key: str | Text, node: Node) -> str:
        return f"""{self._lark.terminal(f"({' | '.join(self._string(key))}) {self._colon}")} {self.value(node)}"""

    def _item(self, node: Node) -> str:
        return self.value(node)

    def _case(self, shape: Array | Object, done: int = 0) -> str:
        if (shape, done) not in self._cases:
            # llguidance fails on a rule that is given new bits from inside itself, so a rule between them gets those.
            self._lark.define(f"{(door := self._lark.name())}::_", f"{self._table}::_{only_if('')}")
            self._cases[shape, done] = self._lark.rule(f"{door}::0x{len(self._cases):x}")
            self._to_write.append((shape, done))
        return self._cases[shape, done]

    def _brackets(self, opening: str, closing: str) -> tuple[str, str]:
        terminal = self._lark.terminal
        return terminal(f"{quoted(opening)} {self._space}"), terminal(f"{self._space} {quoted(closing)}")

    def _object(self, shape: Object) -> str:
        opening, closing = self._brackets("{", "}")
        members = members_rule(self._lark, shape, self._member, self.comma, closing, in_order=not self._is_free)
        return " | ".join(f"{opening} {way}" for way in (members, closing * may_be_empty(shape)) if way)

    def _array(self, shape: Array, done: int) -> str:
        """From its opening bracket, or from after that many items."""
        opening, closing = self._brackets("[", "]")
        node = shape.first[done] if done < len(shape.first) else shape.rest
        ways = [f"{'' if done else opening} {closing}"] if done >= shape.least else []
        if node.shapes and done != shape.most:
            item = self._item(node)
            if done < len(shape.first):
                rest = self._case(shape, done + 1)
            else:
                least, most = max(0, shape.least - done - 1), None if shape.most is None else shape.most - done - 1
                rest = closing if most == 0 else f"{repeated(f'{self.comma} {item}', least, most)} {closing}"
            ways.append(f"{self.comma if done else opening} {item} {rest}")
        return " | ".join(ways)


def json_rule(lark: Lark, node: Node, is_free: bool) -> str:
    writer = JsonWriter(lark, is_free)
    rule = writer.value(node)
    writer.finish()
    return rule
