"""What a conversation may hold that was left half written: the arguments of a call, and its last message."""

import json
import math
import re
from contextlib import suppress
from typing import NoReturn

import regex

from edgespec.chat.jinja import Json

STRING_OR_BRACKET = regex.compile(r'"(?:[^"\\]++|\\.?)*+"?|[][{}]', regex.DOTALL)
# What may have to go from the end of a cut-off object: half an escape, half a constant or a number, or a comma.
LOOSE_END = re.compile(r"(?:\\(?:u\w{0,3})?|[tfn][a-z]{0,3}|[-+.eE]{1,2}|,\s{0,64})\Z")
END_OF_SENTENCE = regex.compile(r"(?r)(?:\p{Sentence_Terminal}|\p{Extended_Pictographic})[\p{Pe}\p{Pf}\p{M}\"'*_]*\Z")
# Full stops that need not end a sentence: after the number of a list's item or an initial, and in an ellipsis.
NO_END_OF_SENTENCE = regex.compile(r"(?r)(?:\d|\b[a-zA-Z]|\.)\.\Z")
FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)


def arguments_in(text: str) -> Json:
    """An object for a template to show. One that is cut off is closed, and any other text becomes its only value."""
    for body in (text, LOOSE_END.sub("", text)):
        closing = brackets_to_close(body)
        for ending in ("", '"', "null", ": null", '": null'):
            if (arguments := object_in(body + ending + closing)) is not None:
                return arguments
    return {"arguments": text}


def object_in(text: str) -> Json | None:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no JSON")

    def finite(number: str) -> float:
        return value if math.isfinite(value := float(number)) else refuse(number)

    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text, parse_constant=refuse, parse_float=finite, strict=False), dict):
            return value
    return None


def brackets_to_close(text: str) -> str:
    closing: list[str] = []
    for found in STRING_OR_BRACKET.findall(text):
        if found in "[{":
            closing.append("]" if found == "[" else "}")
        elif found in "]}":
            del closing[-1:]
    return "".join(reversed(closing))


def is_finished(answer: str) -> bool | None:
    """By how it ends. None if only the model can tell, as after the last word of a poem."""
    text = answer.strip()
    if len(FENCE.findall(text)) % 2 or (text.startswith(("{", "[")) and brackets_to_close(text)):
        return False
    if text.endswith(("```", "~~~")) or (text[:1] + text[-1:] in ("{}", "[]")):
        return True
    if answer.endswith(" ") or NO_END_OF_SENTENCE.search(text):
        return None
    return True if END_OF_SENTENCE.search(text) else None
