"""Reads a call's arguments as they are written, and gives them as pieces of JSON. The grammar has kept them valid."""

import re
from collections.abc import Callable

from edgespec.chat.calls.notation import CDATA_CLOSE, CDATA_OPEN, Notation, Pairs, tags_in
from edgespec.chat.calls.readings import Branches, Readings, Written
from edgespec.chat.calls.value_parser import ValueParser, as_json, as_other_value
from edgespec.chat.scanner import Scanner, Waiting
from edgespec.chat.tools import Tool
from edgespec.sampling.json_schema.shapes import Node, strings_of

# How a value that is no string may begin. No number is longer.
HEAD_OF_ANOTHER_TYPE, LONGEST_HEAD = re.compile(r"[\[{].*|[\w.+-]{0,199}", re.DOTALL), 200


def spaced_freely(text: str) -> str:
    """A pattern for the text, with any white space or none in place of its own."""
    return r"\s*".join(map(re.escape, re.split(r"\s+", text)))


class ArgumentParser:
    """Serves one call. It writes all but the last brace, so that a call which is cut off is never valid."""

    def __init__(self, scanner: Scanner, tool: Tool, notation: Notation, write: Callable[[str], None]) -> None:
        self._scanner, self._notation, self._branches = scanner, notation, Branches(tool.compiled.objects, write)
        self._names = {name for branch in tool.compiled.objects for name in branch.named}
        self._values = ValueParser(scanner, notation, self._write)
        self._value: list[str] = []  # the JSON of the latest argument

    def read_object(self) -> Waiting[None]:
        return self._read_elements() if self._notation.element_prefix else self._values.read(is_outermost=True)

    def read_pairs(self, pairs: Pairs, end: str) -> Waiting[None]:
        """At least one pair, and then the text that the pattern `end` matches."""
        scanner = self._scanner
        openings = "|".join(f"({between_tags(text, re.escape)})" for text in pairs.openings)
        more = f"(?P<more>{between_tags(pairs.separator.lstrip(), spaced_freely)})|{end}"
        # A key that the schema names may begin with a space, or hold the text that ends any other key.
        marks = {tags_in(text)[0] for text in pairs.openings}
        odd = [key for key in self._names if key[:1].isspace() or any(mark in key for mark in marks)]
        odd_keys = {key + mark: key for key in odd for mark in marks}
        self._write("{")
        while True:
            odd_key = (yield from self._comes(*odd_keys)) if odd_keys else None
            key_pattern = f"({re.escape(odd_keys[odd_key])})" if odd_key else r"\s*(.*?)"
            found = yield from scanner.take(f"{key_pattern}(?:{openings})")
            self._write(f"{as_json(key := found[1])}: ")
            is_string = bool(pairs.string_close) and found[2] is not None
            if is_string and (not pairs.hides_types or strings_of(self._branches.node_for(key))):
                yield from self._read_tagged_string(key, pairs)
            else:
                self._value.clear()
                yield from self._values.read()
                yield from scanner.take(r"\s*" + spaced_freely(pairs.value_close))
                self._branches.add(key, Readings(None, "".join(self._value)), is_written=True)
            if (yield from scanner.take(rf"\s*(?:{more})"))["more"] is None:
                return self._branches.finish()
            self._write(", ")

    def _write(self, text: str) -> None:
        self._value.append(text)
        self._branches.write(text)

    def _readings(self, text: str) -> Readings:
        return Readings(text, as_other_value(text, self._notation))

    def _comes(self, *texts: str) -> Waiting[str | None]:
        """The one that is next, if any. Nothing is taken."""
        while any(text.startswith(self._scanner.text) and text != self._scanner.text for text in texts):
            yield
        return next((text for text in texts if self._scanner.text.startswith(text)), None)

    def _read_tagged_string(self, key: str, pairs: Pairs) -> Waiting[None]:
        closing, is_sure = pairs.string_close, not pairs.hides_types
        if pairs.has_cdata and (yield from self._comes(CDATA_OPEN)):
            self._scanner.skip(len(CDATA_OPEN))
            closing, is_sure = CDATA_CLOSE + closing, True
        yield from self._read_untyped(key, closing, is_sure)

    def _read_untyped(self, key: str, closing: str, is_a_string: bool = False) -> Waiting[None]:
        """A text up to `closing`. It is passed on as a string from the moment when it can be nothing else."""
        node: Node = self._branches.node_for(key)
        may_be_a_string, pieces, head = bool(strings_of(node)), list[str](), ""
        if is_a_string := is_a_string or 0 < len(strings_of(node)) == len(node.shapes):
            self._write('"')

        def take(piece: str) -> None:
            nonlocal head, is_a_string
            pieces.append(piece)
            head = (head + piece)[:LONGEST_HEAD]
            if is_a_string:
                self._write(as_json(piece)[1:-1])
            elif is_a_string := may_be_a_string and not HEAD_OF_ANOTHER_TYPE.fullmatch(head):
                self._write(as_json("".join(pieces))[:-1])

        yield from self._scanner.until([closing], take)
        yield from self._scanner.take(re.escape(closing))
        self._write('"' * is_a_string)
        text = "".join(pieces)
        self._branches.add(key, Readings(text, None) if is_a_string else self._readings(text), is_written=is_a_string)

    def _read_elements(self) -> Waiting[None]:
        """Up to a closing tag that belongs to none of them."""
        prefix, comma = self._notation.element_prefix, ""
        self._write("{")
        while (key := (yield from self._read_opening_tag())) is not None:
            self._write(f"{comma}{as_json(key)}: ")
            if (yield from self._comes(f"{prefix}</", f"{prefix}<")) == f"{prefix}<":
                self._branches.add(key, (yield from self._read_content()), is_written=False)
            else:
                yield from self._read_untyped(key, f"{prefix}</")
            yield from self._scanner.take("[^>]*>")
            comma = ", "
        self._branches.finish()

    def _read_opening_tag(self) -> Waiting[str | None]:
        prefix = re.escape(self._notation.element_prefix)
        return (yield from self._scanner.take(rf"\s*(?:{prefix}<([^/>][^>]*)>|(?={prefix}</))"))[1]

    def _read_content(self) -> Waiting[Written]:
        """Of an element, up to the name in its closing tag."""
        prefix, pieces, elements = self._notation.element_prefix, list[str](), list[tuple[str, Written]]()
        yield from self._scanner.until([prefix], pieces.append)
        while (key := (yield from self._read_opening_tag())) is not None:
            elements.append((key, (yield from self._read_content())))
            yield from self._scanner.take("[^>]*>")
        self._scanner.skip(len(f"{prefix}</"))
        return elements or self._readings("".join(pieces))


def between_tags(text: str, pattern_of: Callable[[str], str]) -> str:
    return r"\s*".join(map(pattern_of, tags_in(text)))
