"""Tells a call that a model makes from one that it only shows, by the Markdown before it."""

import re

import regex

from edgespec.chat.spelling import TAG

# At a line's start a fence may have any text after it. Models also put one at the end of a line of prose.
OPENING_FENCE = re.compile(r"\A[\s>*\d.-]*(`{3,}|~{3,})[^`]*\Z|\A[^`]*(`{3,})[\w+-]*\s*\Z")
LAST_TAG = regex.compile(rf"(?r)(?:{TAG})\s*\Z")
CODE_SPAN = re.compile(r"(`++).*?\1")
# A quoted line, or a quotation mark that has just opened.
QUOTATION = re.compile(r"\A {0,3}> |(?:\A|\s)[\"'\u201c\u2018]\Z")


def ends_in_a_quotation(text: str) -> bool:
    """In a block of code, in code within a line, or in a quote."""
    text = LAST_TAG.sub("", text)  # the outer one of a call, which shares its fate
    fence = line = ""
    for line in text.split("\n"):
        if fence and line.rstrip().endswith(fence):
            fence = line = ""
        elif not fence and (opening := OPENING_FENCE.match(line)):
            fence = opening[1] or opening[2]
    is_indented = text.endswith(f"\n\n{line}") and line.startswith(("    ", "\t"))
    return bool(fence or is_indented or "`" in CODE_SPAN.sub("", line) or QUOTATION.search(line))
