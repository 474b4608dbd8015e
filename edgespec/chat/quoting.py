"""Tells a call that a model makes from one that it only shows, by the Markdown before it."""

import re

import regex

from edgespec.chat.spelling import TAG

# At a line's start a fence may have any text after it. Models also put one at the end of a line of prose.
OPENING_FENCE = re.compile(r"\A[\s>*\d.-]*(`{3,}|~{3,})[^`]*\Z|\A[^`]*(`{3,})[\w+-]*\s*\Z")
LAST_TAG = regex.compile(rf"(?r)(?:{TAG})\s*\Z")
CODE_SPAN = regex.compile(r"(`++).*?\1")
OPEN_SPAN = re.compile(r"(?<![a-zA-Z0-9])`|`\Z")  # straight after a word it is an apostrophe: I`ll
# A quoted line, or a quotation mark that has just opened.
QUOTATION = re.compile(r"\A {0,3}> |(?:\A|\s)[\"'\u201c\u2018]\Z")


def ends_in_a_quotation(text: str) -> bool:
    """In a block of code, in code within a line, or in a quote."""
    text = LAST_TAG.sub("", text)  # the outer one of a call, which shares its fate
    fences, line = list[str](), ""
    for line in text.split("\n"):
        if not fences:
            fences += [opening[1] or opening[2]] if (opening := OPENING_FENCE.match(line)) else []
        elif re.fullmatch(rf"\s*{fences[-1]}\w[\w+-]*\s*", line):  # models nest blocks without a longer fence
            fences.append(fences[-1])
        elif line.rstrip().endswith(fences[-1]) or line.startswith(f"{fences[-1]} "):
            fence = fences.pop()
            line = line.rpartition(fence)[2]
    is_indented = text.endswith(f"\n\n{line}") and line.startswith(("    ", "\t"))
    return bool(fences or is_indented or OPEN_SPAN.search(CODE_SPAN.sub("", line)) or QUOTATION.search(line))
