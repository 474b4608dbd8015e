"""Gives each line of a reply its styles. A line can be styled again and again while it grows.

rich's Markdown needs whole blocks, and drawing one anew for each token costs far more than a reply can spare.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from markdown_it import MarkdownIt
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, Operator, String, _TokenType, is_token_subtype
from pygments.util import ClassNotFound

Span = tuple[str, str]  # text, and its style as parameters of the terminal's SGR sequence
DIM, HEADING, CODE = "2", "1;35", "36"
EMPHASIS = {"strong": "1", "em": "3", "s": "9"}
# The terminal's own colours, so that they suit its background.
SYNTAX = {
    Comment: DIM,
    Keyword: "35",
    Operator.Word: "35",
    String: "32",
    Number: "33",
    Name.Builtin: "36",
    Name.Function: "34",
    Name.Class: "34",
    Name.Decorator: "34",
    Name.Tag: "34",
}
LONGEST_CARRY = 2000  # characters of an unfinished string or comment that are lexed again with each line
TIMES = "\x01"  # stands in for a star within a formula. A reply's own control characters are escapes by now
INLINE = MarkdownIt("zero").enable(["emphasis", "backticks", "strikethrough"])


class Line(NamedTuple):
    spans: list[Span]
    indent: int | None = 0  # of the rows that it wraps onto; None for code, which the terminal wraps


def dimmed(text: str, _finished: bool) -> Line:
    """For reasoning, which is shown as it was written."""
    return Line([(text, DIM)])


class Highlighter:
    def __init__(self) -> None:
        self._fence: str | None = None  # of the open block of code
        self._language = self._carry = ""

    def style(self, text: str, finished: bool) -> Line:
        """Only a `finished` line has any effect on the next."""
        if self._fence:
            return self._code(text, finished)
        if fence := re.fullmatch(r"\s*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}|~{3,})\s*([^`\s]*)[^`]*", text):
            if finished:
                self._fence, self._language, self._carry = fence[1], fence[2].lower(), ""
            return Line([(text, DIM)])
        return prose(text)

    def _code(self, text: str, finished: bool) -> Line:
        if self._fence and re.fullmatch(f"{self._fence}+", text.strip()):
            if finished:
                self._fence = None
            return Line([(text, DIM)])
        source, spans, kind = f"{self._carry}{text}\n", [], Comment
        for start, kind, part in lexer_for(self._language).get_tokens_unprocessed(source):
            spans.append((part[max(0, len(self._carry) - start) :].rstrip("\n"), colour_of(kind)))
        if finished:
            goes_on = is_token_subtype(kind, String) or is_token_subtype(kind, Comment.Multiline)
            self._carry = source if goes_on and len(source) < LONGEST_CARRY else ""
        return Line(spans if "".join(part for part, _ in spans) == text else [(text, "")], None)


@functools.lru_cache(32)
def lexer_for(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language or "text")
    except ClassNotFound:
        return get_lexer_by_name("text")


@functools.cache
def colour_of(kind: _TokenType) -> str:
    return next((colour for family, colour in SYNTAX.items() if is_token_subtype(kind, family)), "")


def prose(text: str) -> Line:
    if heading := re.match(r" {0,3}#{1,6} +", text):
        return Line(list(inline(text[heading.end() :], HEADING)))
    if re.fullmatch(r"[-*_=|: ]{3,}", text):  # a rule, or the one under a table's head
        return Line([(text, DIM)])
    if item := re.match(r"( *)([-*+]|\d{1,3}[.)]|>) ", text):
        marker = {"-": "•", "*": "•", ">": "│"}.get(item[2], item[2])
        return Line([(f"{item[1]}{marker} ", CODE), *inline(text[item.end() :])], item.end())
    return Line(list(inline(text)))


def inline(text: str, base: str = "") -> Iterator[Span]:
    if not re.search("[*`~]", text):
        yield text, base
        return
    styles = [base] if base else []
    text = re.sub(r"(?<=[\w)])\*+(?=[\w(])", lambda stars: TIMES * len(stars[0]), text)
    for token in INLINE.parseInline(text)[0].children or ():
        if token.tag not in EMPHASIS:
            yield (
                token.content.replace(TIMES, "*"),
                ";".join([*styles, CODE] if token.type == "code_inline" else styles),
            )
        elif "_" in token.markup:  # more often part of a name, such as __init__, than emphasis
            yield token.markup, ";".join(styles)
        elif token.nesting > 0:
            styles.append(EMPHASIS[token.tag])
        else:
            styles.pop()
