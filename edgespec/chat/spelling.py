"""The fixed texts that a model writes around its reasoning, its answer and its calls, with the room that it takes.

A spelling is a text that may have holes, and choices made with `either`. The white space in it is free, within bounds.
The grammar and the parser get their patterns from here, so they take the same texts.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

# Holes for what the model chooses: an id for a call, the call's number, and a word such as the recipient of a message.
ID, INDEX, WORD = "\x01", "\x02", "\x03"
HOLES = {ID: "[a-zA-Z0-9_-]{1,40}", INDEX: "[0-9]{1,3}", WORD: r"[a-zA-Z0-9_.:\x2f-]{0,128}"}
BEGIN, OR, END = "\x04", "\x05", "\x06"
INNERMOST_CHOICE = re.compile(f"{BEGIN}([^{BEGIN}{END}]*){END}")
TAG = r"<[^<>\[\]\s\"=]+>|\[/?[A-Z_]{4,}\]"
EXTRA_SPACE = 2  # characters beyond the template's. A bound keeps a model from writing white space for ever
# Where a template may have no white space, and a model some: after a tag, and between the signs of JSON.
JOINT = re.compile(rf"({TAG}|[{{\[,](?=[{{\"])|\":|}})(?=[^\s])")


class Free(NamedTuple):
    """A part of a spelling that is not fixed. Python and llguidance read its pattern alike."""

    pattern: str
    hole: str = ""


def either(*spellings: str) -> str:
    """The first is the usual one."""
    choices = list(dict.fromkeys(spellings))
    return choices[0] if len(choices) == 1 else BEGIN + OR.join(choices) + END


def variants(spelling: str) -> list[str]:
    """Without choices, and the usual one first."""
    if not (choice := INNERMOST_CHOICE.search(spelling)):
        return [spelling]
    before, after = spelling[: choice.start()], spelling[choice.end() :]
    return list(dict.fromkeys(text for part in choice[1].split(OR) for text in variants(before + part + after)))


def usual(spelling: str) -> str:
    return variants(spelling)[0]


def has_holes(spelling: str) -> bool:
    return any(hole in spelling for hole in HOLES)


def parts_of(variant: str) -> Iterator[str | Free]:
    for index, part in enumerate(re.split(rf"(\s+|[{''.join(HOLES)}])", JOINT.sub(r"\1 ", variant))):
        if part in HOLES:
            yield Free(HOLES[part], part)
        elif index % 2:
            yield Free(rf"[ \t\r\n]{{0,{len(part) + EXTRA_SPACE}}}")
        elif part:
            yield part


def escaped(text: str) -> str:
    return re.sub(r"[!-/:-@\[-`{-~]", lambda sign: f"\\x{ord(sign[0]):02x}", text)


def pattern_of(spelling: str, names_id: bool = False) -> str:
    """With `names_id`, an id is the group of that name."""

    def of(part: str | Free) -> str:
        if isinstance(part, str):
            return escaped(part)
        return f"(?P<id>{part.pattern})" if names_id and part.hole == ID else part.pattern

    longest_first = sorted(variants(spelling), key=len, reverse=True)
    return f"(?:{'|'.join(''.join(map(of, parts_of(variant))) for variant in longest_first)})"
