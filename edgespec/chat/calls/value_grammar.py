"""Writes the grammar of a value in the notations other than JSON."""

from collections.abc import Sequence

from edgespec.chat.calls.notation import (
    BARE_KEY,
    ITEM,
    TYPE_NAMES,
    Notation,
)
from edgespec.chat.calls.raw_text import after_a_terminal, any_of, containing, ended_by
from edgespec.sampling.json_schema.members import may_be_empty, members_rule
from edgespec.sampling.json_schema.shapes import Array, Constant, Node, Number, Object, Shape, Text, strings_of
from edgespec.sampling.json_schema.strings import RAW, Quoting, Strings
from edgespec.sampling.json_schema.writer import JsonWriter
from edgespec.sampling.lark import Lark, quoted


def writer_for(lark: Lark, notation: Notation) -> JsonWriter:
    if notation.element_prefix:
        return ElementWriter(lark, notation.element_prefix)
    if notation.delimiter:
        return DelimitedWriter(lark, notation)
    return PythonWriter(lark) if notation.is_python else JsonWriter(lark, is_free=True)


class PythonWriter(JsonWriter):
    """Python's literals, and JSON's."""

    def __init__(self, lark: Lark) -> None:
        super().__init__(lark, is_free=True)
        self._quotings = python_quotings(lark)

    def _constant(self, constant: Constant) -> list[str]:
        return super()._constant(constant) + python_constants([constant])

    def _string(self, text: str | Text) -> list[str]:
        return [strings.of(text) for strings in self._quotings]


class DelimitedWriter(JsonWriter):
    """Gemma 4's: {key:<|"|>text<|"|>}."""

    def __init__(self, lark: Lark, notation: Notation) -> None:
        super().__init__(lark, is_free=True)
        self._notation, self._raw, self._quotings = notation, Strings(lark, RAW), python_quotings(lark)

    def _string(self, text: str | Text) -> list[str]:
        return []  # a terminal cannot hold the delimiter, which is a special token

    def phrases(self, node: Node) -> list[str]:
        texts = strings_of(node)
        return super().phrases(node) + ([self._delimited(texts)] if texts else [])

    def _delimited(self, texts: Sequence[str | Text]) -> str:
        mark, are_listed = self._notation.delimiter, all(isinstance(text, str) for text in texts)
        return f"{self._lark.literal(mark)} {ended_by(self._lark, any_of(self._raw, texts), mark, are_listed)}"

    def _member(self, key: str | Text, node: Node) -> str:
        lark, mark = self._lark, self._notation.delimiter
        keys, ways = [strings.of(key) for strings in self._quotings], []
        if isinstance(key, Text):
            keys.append(f"({self._raw.of(key)} & /{BARE_KEY}/ & ~{containing([mark])})")
            ways.append(f"{self._delimited([key])} {lark.terminal(self._colon)} {self.value(node)}")
        elif mark not in key:
            keys += [quoted(key)] if self._notation.is_bare(key) else []
            head, rest = quoted(key + lark.split(mark)[0]), lark.literal(mark.removeprefix(lark.split(mark)[0]))
            ways.append(f"{lark.literal(mark)} {head} {rest} {lark.terminal(self._colon)} {self.value(node)}")
        # After a colon a bare key might go on, so a number or a constant there is read in the same terminal.
        head, words, phrases = f"({' | '.join(keys)}) {self._colon}", self.words(node), self.phrases(node)
        ways += [lark.terminal(f"{head} ({' | '.join(words)})")] if words else []
        ways += [f"{lark.terminal(head)} {lark.rule(' | '.join(phrases))}"] if phrases else []
        return lark.rule(" | ".join(ways))


class ElementWriter(JsonWriter):
    """MiniMax-M3's: <key><item>text</item></key>. Each value here ends with the start of its closing tag."""

    def __init__(self, lark: Lark, prefix: str) -> None:
        super().__init__(lark, is_free=True)
        self._prefix, self._raw = prefix, Strings(lark, RAW)
        self._tag, self._end_tag = lark.literal(f"{prefix}<"), lark.literal(f"{prefix}</")
        self.comma = ""

    def arguments(self, shapes: Sequence[Object]) -> str:
        # llguidance misses the end of a parametric rule that matches nothing, so each element's last sign stands apart.
        ways = [members_rule(self._lark, shape, self._element, '">"', '">"', in_order=False) for shape in shapes]
        return self._lark.rule(" | ".join(filter(None, [*ways, '""' * any(map(may_be_empty, shapes))])))

    def value(self, node: Node) -> str:
        ways = [self._case(shape) for shape in node.shapes if isinstance(shape, Array | Object)]
        closing = after_a_terminal(self._lark, f"{self._prefix}</", is_listed=False)
        ways += [f"{rule} {closing}" for rule in self.phrases(of_type(node, "number"))]
        if words := self.words(node):
            text = f"({' | '.join(words)}) & ~{containing([self._prefix])}"
            ways.append(ended_by(self._lark, text, f"{self._prefix}</", is_listed(node)))
        return self._lark.rule(" | ".join(ways))

    def _string(self, text: str | Text) -> list[str]:
        return [self._raw.of(text)]

    def _member(self, key: str | Text, node: Node) -> str:
        return f'{self._element(key, node)} ">"'

    def _element(self, key: str | Text, node: Node) -> str:
        """All but its last sign.

        No grammar can make a free key's closing tag repeat it, so the parser reads only the opening one.
        """
        name = (
            quoted(key)
            if isinstance(key, str)
            else rf"({self._raw.of(key)} & /[^>\/\n][^>\n]*/ & ~{containing([self._prefix])})"
        )
        name = self._lark.terminal(name)
        return f'{self._tag} {name} ">" {self.value(node)} {name}'

    def _item(self, node: Node) -> str:
        return self._member(ITEM, node)

    def _brackets(self, opening: str, closing: str) -> tuple[str, str]:
        return "", self._end_tag


def python_quotings(lark: Lark) -> list[Strings]:
    return [Strings(lark, Quoting(mark, is_python=True)) for mark in "\"'"]


def python_constants(shapes: Sequence[Shape]) -> list[str]:
    """A template that prints a value, and does not convert it to JSON, gives True, False and None."""
    return [quoted(repr(s.value)) for s in shapes if isinstance(s, Constant) and isinstance(s.value, bool | None)]


def type_of(shape: Shape) -> str:
    if isinstance(shape, Constant):
        return "string" if isinstance(shape.value, str) else TYPE_NAMES.get(type(shape.value), "number")
    return {Number: "number", Text: "string", Array: "array", Object: "object"}[type(shape)]


def of_type(node: Node, name: str) -> Node:
    return Node([shape for shape in node.shapes if type_of(shape) == name.replace("integer", "number")])


def is_listed(node: Node) -> bool:
    """Whether its strings and numbers are all constants."""
    return not any(isinstance(shape, Number | Text) for shape in node.shapes)
