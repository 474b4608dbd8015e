"""Writes the grammar of a call's arguments, in every notation. They may come in any order."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from edgespec.chat.calls.notation import (
    CDATA_CLOSE,
    CDATA_OPEN,
    TYPE,
    TYPE_NAMES,
    Notation,
    Pairs,
    tags_in,
)
from edgespec.chat.calls.raw_text import ANYTHING, after_a_terminal, any_of, containing, ended_by, spaced
from edgespec.chat.calls.value_grammar import ElementWriter, is_listed, of_type, python_constants, type_of, writer_for
from edgespec.chat.tools import Tool
from edgespec.sampling.json_schema.members import may_be_empty, members_rule
from edgespec.sampling.json_schema.shapes import Array, Constant, Node, Object, Text, strings_of
from edgespec.sampling.json_schema.strings import RAW, Strings
from edgespec.sampling.json_schema.writer import JsonWriter
from edgespec.sampling.lark import Lark, quoted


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


def signs_of(node: Node) -> set[str]:
    return {"[" if isinstance(shape, Array) else "{" for shape in node.shapes if isinstance(shape, Array | Object)}


def without_strings(node: Node) -> Node:
    return Node([shape for shape in node.shapes if type_of(shape) != "string"])
