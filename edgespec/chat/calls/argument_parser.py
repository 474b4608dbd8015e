"""Reads a call's arguments as they are written, and gives them as pieces of JSON. The grammar has kept them valid."""

import re
from collections.abc import Callable, Sequence

from edgespec.chat.calls.notation import CDATA_CLOSE, CDATA_OPEN, Notation, Pairs, tags_in
from edgespec.chat.calls.readings import CONSTANTS, Branches, Typed, Written, as_json
from edgespec.chat.scanner import Scanner, Waiting
from edgespec.chat.tools import Tool
from edgespec.sampling.json_schema.shapes import Node, strings_of

SCALAR = r"(?:-?\d[\d.eE+-]*|true|false|null|True|False|None)(?=[^\w.:+-])"
# How a value that is no string may begin. No number is longer.
HEAD_OF_ANOTHER_TYPE, LONGEST_HEAD = re.compile(r"[\[{].*|[\w.+-]{0,199}", re.DOTALL), 200
PYTHON_ESCAPE = r"\\(?:x[\da-fA-F]{2}|U[\da-fA-F]{8}|[^xU])"
CONTROLS = {"a": "\a", "v": "\v", "'": "'"}  # that JSON lacks


def spaced_freely(text: str) -> str:
    """A pattern for the text, with any white space or none in place of its own."""
    return r"\s*".join(map(re.escape, re.split(r"\s+", text)))


def one_of(names: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True)))


class ArgumentParser:
    """Serves one call. It writes all but the last brace, so that a call which is cut off is never valid."""

    def __init__(self, scanner: Scanner, tool: Tool, notation: Notation, write: Callable[[str], None]) -> None:
        self._scanner, self._notation, self._branches = scanner, notation, Branches(tool.branches, write)
        self._names = {name for branch in tool.branches for name in branch.named}
        self._value: list[str] = []  # the JSON of the latest argument

    def read_object(self) -> Waiting[None]:
        return self._read_elements() if self._notation.element_prefix else self._read_value(is_outermost=True)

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
                yield from self._read_value()
                yield from scanner.take(r"\s*" + spaced_freely(pairs.value_close))
                self._branches.add(key, Typed("".join(self._value)), is_written=True)
            if (yield from scanner.take(rf"\s*(?:{more})"))["more"] is None:
                return self._branches.finish()
            self._write(", ")

    def _write(self, text: str) -> None:
        self._value.append(text)
        self._branches.write(text)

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
        self._branches.add(key, Typed(as_json(text)) if is_a_string else text, is_written=is_a_string)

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
        return elements or "".join(pieces)

    def _read_value(self, is_outermost: bool = False) -> Waiting[None]:
        """It leaves out the last brace of the outermost value."""
        delimiter, open_signs = self._notation.delimiter, list[str]()
        quote = one_of([delimiter] * bool(delimiter) + ['"', "'"])
        item = rf"\s*(?:(?P<quote>{quote})|(?P<scalar>{SCALAR})|(?P<sign>[][{{}},:]))"
        while True:
            found = yield from self._scanner.take(item)
            if found["quote"]:
                yield from self._read_string(found["quote"])
            elif sign := found["sign"]:
                open_signs[:] = open_signs[:-1] if sign in "]}" else open_signs + [sign] * (sign in "[{")
                self._write("" if is_outermost and not open_signs else sign + " " * (sign in ",:"))
                if delimiter and sign in "{," and open_signs[-1:] == ["{"]:
                    yield from self._read_bare_key(quote)
            else:
                self._write(CONSTANTS.get(found["scalar"], found["scalar"]))
            if not open_signs:
                return

    def _read_bare_key(self, quote: str) -> Waiting[None]:
        """If one is next. It ends at the first colon that a value follows."""
        value = rf"\s*(?:{re.escape(self._notation.delimiter)}|[\[{{]|{SCALAR}(?=[\s,}}]))"
        found = yield from self._scanner.take(rf"\s*(?:(?={quote}|}})|(\S.*?)(?=:{value}))")
        self._write(as_json(found[1]) if found[1] else "")

    def _read_string(self, quote: str) -> Waiting[None]:
        self._write('"')
        if quote == self._notation.delimiter:
            yield from self._scanner.until([quote], lambda text: self._write(as_json(text)[1:-1]))
            yield from self._scanner.take(re.escape(quote))
        else:
            while (text := (yield from self._scanner.take(rf"{PYTHON_ESCAPE}|[^\\{quote}]+|{quote}"))[0]) != quote:
                self._write(as_escape(text) if text[0] == "\\" else as_json(text)[1:-1])
        self._write('"')


def between_tags(text: str, pattern_of: Callable[[str], str]) -> str:
    return r"\s*".join(map(pattern_of, tags_in(text)))


def as_escape(escape: str) -> str:
    """JSON's own stay as they are. Python has more, and keeps a backslash that begins none."""
    if (letter := escape[1]) in '"\\/bfnrtu':
        return escape
    return as_json(chr(int(escape[2:], 16)) if letter in "xU" else CONTROLS.get(letter, escape))[1:-1]
