"""Patterns for the head of a call: all that comes before its arguments.

A model may also write about a call, so a mark alone begins none. The parser waits for the whole head. The grammar must
bind sooner, or the model could get the head wrong, and so it begins at the first text that prose would not have.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from edgespec.chat.calls.format import CallFormat
from edgespec.chat.spelling import HOLES, TAG, either, escaped, pattern_of, usual, variants


class Head(NamedTuple):
    pattern: regex.Pattern[str]
    first: str  # character. Empty if calls begin so only before any text of an answer
    format: CallFormat


def head_pattern(format: CallFormat, before: str, names: Sequence[str]) -> str:
    """It has the groups name, and perhaps id, nothing (for no arguments) and arguments (their first character)."""
    # One name may begin another, and the text after a name may begin that of a call without arguments.
    start = "{" if format.has_braces else r"\S"
    after = rf"{pattern_of(format.after_name, names_id=True)}(?P<arguments>\s*{start})"
    after = f"(?:(?P<nothing>{pattern_of(format.pairs.nothing)})|{after})" if format.pairs else after
    return f"{pattern_of(before_a_name(before), names_id=True)}(?P<name>{one_of(names)}){after}"


def before_a_name(spelling: str) -> str:
    """White space may follow a tag here as elsewhere."""
    return either(*(text + " " * bool(re.search(f"(?:{TAG})\\Z", text)) for text in variants(spelling)))


def whole_heads(formats: Sequence[CallFormat], names: Sequence[str]) -> list[Head]:
    return [
        Head(regex.compile(head_pattern(format, opening, names)), first_of(opening), format)
        for format, opening in openings_of(formats if names else ())
    ]


def binding_heads(formats: Sequence[CallFormat], names: Sequence[str]) -> list[Head]:
    """The shortest texts after which nothing but a call can follow."""
    heads = []
    for format, opening in openings_of(formats if names else ()):
        named = f"{pattern_of(before_a_name(opening))}(?:{one_of(names)})"
        patterns, tag = [named + pattern_of(format.after_name)], re.match(TAG, opening)
        if format.pairs:  # before the model can close a call that lacks its arguments
            patterns += [named + re.escape(end) for end in re.findall(r"\A[^\n>]*>\n?", usual(format.after_name))]
        if tag and tag[0] == opening.rstrip():
            patterns.append(f"{escaped(tag[0])}\n?(?:{one_of(names)})")
        elif tag and opening.endswith(" to="):
            pass  # the recipient may still be one of the model's own tools
        elif re.search(TAG, opening) or format.is_a_message:
            patterns.append(pattern_of("".join(opening.partition('"')[:2])))
        heads.append(Head(regex.compile("|".join(patterns)), first_of(opening), format))
        if tag and not format.is_a_message:  # an answer that is a mark and a new line, or a mark and a name
            follower = r"[ \t]*\n|\w" if tag[0] == opening.rstrip() else r"[ \t]*\n"
            heads.append(Head(regex.compile(f"{escaped(tag[0])}(?:{follower})"), "", format))
    return heads


def openings_of(formats: Sequence[CallFormat]) -> Iterator[tuple[CallFormat, str]]:
    return ((format, opening.lstrip()) for format in formats for opening in variants(format.opening))


def first_of(opening: str) -> str:
    """Plain JSON, a bare name and the recipient of a message could be anything in the middle of a text."""
    return "" if re.match(rf"(\[\s*)?{{|to=|[{''.join(HOLES)}]|\Z", opening) else opening[0]


def one_of(names: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
