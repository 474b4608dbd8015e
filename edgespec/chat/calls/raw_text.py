"""Expressions for the texts that stand between tags or delimiters, and so have no escapes."""

from collections.abc import Sequence

from edgespec.sampling.json_schema.shapes import Text
from edgespec.sampling.json_schema.strings import Strings
from edgespec.sampling.lark import Lark, quoted

ANYTHING = "/(?s:.*)/"
GAP = r"/[ \t\r\n]{0,32}/"  # between two tags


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
