"""Writes the grammar of a call's arguments, in every notation. They may come in any order."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from edgespec.chat.calls.notation import (
    BARE_KEY,
    CDATA_CLOSE,
    CDATA_OPEN,
    ITEM,
    TYPE,
    TYPE_NAMES,
    Notation,
    Pairs,
    tags_in,
)
from edgespec.chat.tools import Tool
from edgespec.sampling.json_schema.members import may_be_empty, members_rule
from edgespec.sampling.json_schema.shapes import Array, Constant, Node, Number, Object, Shape, Text, strings_of
from edgespec.sampling.json_schema.strings import RAW, Quoting, Strings
from edgespec.sampling.json_schema.writer import JsonWriter
from edgespec.sampling.lark import Lark, quoted

ANYTHING = "/(?s:.*)/"
GAP = r"/[ \t\r\n]{0,32}/"  # between two tags


def object_rule(lark: Lark, tool: Tool, notation: Notation) -> str:
    """An expression for the tool's arguments as one object, with its braces if the notation has any."""
    writer, schema = writer_for(lark, notation), tool.compiled
    rule = writer.arguments(schema.objects) if isinstance(writer, ElementWriter) else writer.value(schema.root)
    writer.finish()
    return rule


def pairs_rule(lark: Lark, tool: Tool, notation: Notation, pairs: Pairs, opening: str, closing: str, empty: str) -> str:
    """An expression for `opening PAIRS closing`, or for `empty` if the tool needs no arguments. All are expressions."""
    values, branches, ways = writer_for(lark, notation), tool.compiled.objects, []
    is_comma = pairs.separator == notation.comma
    separator = values.comma if is_comma else spaced(lark, ["", *tags_in(pairs.separator.lstrip())])
    alone = PairWriter(lark, values, pairs, rivals=[]).pair
    has_rivals = pairs.hides_types and len(branches) > 1
    pair = PairWriter(lark, values, pairs, branches).pair if has_rivals else alone
    for shape in branches:
        if members := members_rule(lark, shape, pair, separator, closing, in_order=False):
            ways.append(f"{opening} {members}")
        # After its tag, a branch need not leave room for the values of the others.
        tag = tag_of(shape, branches) if has_rivals else None
        if tag and (rest := members_rule(lark, without_key(shape, tag), alone, separator, closing, in_order=False)):
            ways.append(f"{opening} {alone(tag, shape.named[tag])} {separator} {rest}")
        ways += [empty] * may_be_empty(shape)
    values.finish()
    return lark.rule(" | ".join(ways))


def tag_of(shape: Object, branches: Sequence[Object]) -> str | None:
    """A required key whose value is a constant that no other branch has there."""

    def constants(branch: Object, key: str) -> set[object]:
        return {each.value for each in branch.named.get(key, Node()).shapes if isinstance(each, Constant)}

    for key in (key for key in shape.named if key in shape.required):
        own, others = constants(shape, key), (other for other in branches if other is not shape)
        if len(own) == len(shape.named[key].shapes) and not any(own & constants(other, key) for other in others):
            return key
    return None


def without_key(shape: Object, key: str) -> Object:
    """What is left of an object after that required key."""
    least, most = max(0, shape.least - 1), shape.most and shape.most - 1
    return replace(shape, named=shape.named | {key: Node()}, required=shape.required - {key}, least=least, most=most)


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
        ways = [members_rule(self._lark, shape, self._member, "", '""', in_order=False) for shape in shapes]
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
        """No grammar can make a free key's closing tag repeat it, so the parser reads only the opening one."""
        name = (
            quoted(key)
            if isinstance(key, str)
            else rf"({self._raw.of(key)} & /[^>\/\n][^>\n]*/ & ~{containing([self._prefix])})"
        )
        rest_of_tag = self._lark.terminal(f'{name} ">"')
        return f"{self._tag} {rest_of_tag} {self.value(node)} {rest_of_tag}"

    def _item(self, node: Node) -> str:
        return self._member(ITEM, node)

    def _brackets(self, opening: str, closing: str) -> tuple[str, str]:
        return "", self._end_tag


class PairWriter:
    def __init__(self, lark: Lark, values: JsonWriter, pairs: Pairs, rivals: Sequence[Object]) -> None:
        """`rivals` are the branches that may be followed at the same time."""
        self._lark, self._values, self._pairs, self._raw = lark, values, pairs, Strings(lark, RAW)
        self._signs: dict[str | None, set[str]] = defaultdict(set)  # that begin a rival's value, for a key or for any
        for rival in rivals:
            for key, node in [*rival.named.items(), *((None, node) for _, node in rival.others)]:
                self._signs[key] |= signs_of(node)

    def pair(self, key: str | Text, node: Node) -> str:
        pairs = self._pairs
        if pairs.hides_types:
            return f"{self._key(key, pairs.value_open)} {self._untyped(key, node)}"
        texts, ways = strings_of(node) if pairs.string_close else [], []
        if texts:
            ways.append(f"{self._key(key, pairs.string_open)} {self._string(node, any_of(self._raw, texts))}")
        others = without_strings(node) if pairs.string_close else node
        for name in dict.fromkeys([*TYPE_NAMES.values(), "integer"]) if TYPE in pairs.value_open else [""]:
            if (part := of_type(others, name) if name else others).shapes:
                ways.append(f"{self._key(key, pairs.value_open.replace(TYPE, name))} {self._value(part)}")
        return self._lark.rule(" | ".join(ways))

    def _key(self, key: str | Text, opening: str) -> str:
        """A key stays text, whatever it spells."""
        first, *rest = tags_in(opening)
        head = self._lark.split(first)[0]
        name = self._raw.of(key)
        if isinstance(key, Text):
            # Without tags, as in Python, a bracket would be taken for the end of a call that has no arguments.
            line = r"/[^\s][^\r\n]*/" if self._pairs.string_close else r"/[^\s()][^\r\n]*/"
            name = f"({name} & {line} & ~{containing([tags_in(text)[0] for text in self._pairs.openings])})"
        closing = after_a_terminal(self._lark, first.removeprefix(head), is_listed=isinstance(key, str))
        return f"{self._lark.terminal(f'{name} {quoted(head)}')} {closing} {spaced(self._lark, ['', *rest])}"

    def _value(self, node: Node) -> str:
        ways = [self._values.value(node), *python_constants(node.shapes)]
        return f"({' | '.join(ways)}) {after_a_terminal(self._lark, self._pairs.value_close, is_listed(node))}"

    def _string(self, node: Node, body: str, words: Sequence[str] = ()) -> str:
        """With its closing tag. `words` are other values, which are read in the same terminal."""
        lark, closing = self._lark, self._pairs.string_close
        if not (self._pairs.has_cdata and body):
            return ended_by(lark, " | ".join(filter(None, [body, *words])), closing, is_listed(node))
        plain = " | ".join([f"({body}) & ~({quoted(CDATA_OPEN)} {ANYTHING})", *words])
        wrapped = ended_by(lark, f"{quoted(CDATA_OPEN)} ({body})", CDATA_CLOSE + closing, is_listed(node))
        return f"({ended_by(lark, plain, closing, is_listed(node))} | {wrapped})"

    def _untyped(self, key: str | Text, node: Node) -> str:
        """A string's terminal reads on to the closing tag, and would take the first bracket from an array's rule."""
        texts, others = strings_of(node), without_strings(node)
        signs = set().union(*self._signs.values()) if isinstance(key, Text) else self._signs[key] | self._signs[None]
        body = any_of(self._raw, texts)
        if Text() in texts and not signs:  # then any text is valid, whichever type the parser finds in it
            return self._string(node, body)
        if body and (signs := signs | signs_of(others)):
            body = f"({body}) & ~(({' | '.join(map(quoted, sorted(signs)))}) {ANYTHING})"
        words = self._values.words(others) + python_constants(others.shapes)
        closing = after_a_terminal(self._lark, self._pairs.value_close, is_listed(others))
        ways = [self._string(node, body, words)] if body or words else []
        ways += [f"{phrase} {closing}" for phrase in self._values.phrases(others)]
        return f"({' | '.join(ways)})"


def ended_by(lark: Lark, body: str, end: str, is_listed: bool) -> str:
    """A text that has no escapes, and then the first `end`. `is_listed` says that it is one of some constants."""
    # What comes before the end's first special token belongs to the same terminal, or the text would swallow it.
    if (head := lark.split(end)[0]) == end:
        return lark.terminal(f"(({body}) {quoted(end)}) & ~({ANYTHING} {quoted(end)} /(?s:.+)/)")
    text = lark.terminal(f"(({body}) & ~{containing([end])}) {quoted(head)}")
    return f"{text} {after_a_terminal(lark, end.removeprefix(head), is_listed)}"


def after_a_terminal(lark: Lark, text: str, is_listed: bool) -> str:
    """An expression for that text. A special token at its start may be spelled out, unless it follows a constant.

    llguidance fails if a special token is the only way on from an intersection that it has not seen to be over.
    """
    head, *marks = lark.split(text)
    if head or is_listed or not marks:
        return lark.literal(text)
    return f"({lark.literal(marks[0])} | {quoted(marks[0])}) {lark.literal(text.removeprefix(marks[0]))}"


def spaced(lark: Lark, tags: Sequence[str]) -> str:
    """An expression for these texts, with white space or none between them."""
    parts = lark.split("\0".join(tags))
    return " ".join(
        lark.literal(part) if at % 2 else lark.terminal(f" {GAP} ".join(map(quoted, part.split("\0"))))
        for at, part in enumerate(parts)
        if part
    )


def containing(texts: Sequence[str]) -> str:
    return f"({ANYTHING} ({' | '.join(map(quoted, texts))}) {ANYTHING})"


def any_of(strings: Strings, texts: Sequence[str | Text]) -> str:
    return " | ".join(map(strings.of, texts))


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


def signs_of(node: Node) -> set[str]:
    return {"[" if isinstance(shape, Array) else "{" for shape in node.shapes if isinstance(shape, Array | Object)}


def without_strings(node: Node) -> Node:
    return Node([shape for shape in node.shapes if type_of(shape) != "string"])
