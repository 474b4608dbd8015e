"""Finds where a reply's reasoning, its answer and its calls begin. The parser and the constraint both go by this."""

import enum
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from edgespec.chat import reasoning
from edgespec.chat.calls.format import CallFormat
from edgespec.chat.calls.heads import Head
from edgespec.chat.quoting import ends_in_a_quotation
from edgespec.chat.reasoning import Marks
from edgespec.chat.reply_form import ReplyForm
from edgespec.chat.spelling import TAG, pattern_of, variants

NOT_SPACE = re.compile(r"\S")


class Part(enum.Enum):
    PLAIN = enum.auto()  # no mark has come yet, so any text is the answer
    REASONING = enum.auto()
    BETWEEN = enum.auto()  # after a closing or a header. Any text is the answer here too
    ANSWER = enum.auto()  # after the answer's own opening


class Place(NamedTuple):
    """How far a text has been searched."""

    part: Part
    marks: Marks
    start: int  # of the part's text
    at: int


class Sign(NamedTuple):
    """One thing to look for."""

    pattern: regex.Pattern[str]
    first: str  # character. Empty if it counts only before any other text of a part
    leads_to: Part
    marks: Marks
    format: CallFormat | None = None  # if it begins calls
    is_last: bool = False  # it counts only at the reply's end
    ends_reply: bool = False

    @property
    def may_be_quoted(self) -> bool:
        return bool(self.format) or self.ends_reply


class Found(NamedTuple):
    """Without a sign, the text from `at` on may still become one."""

    at: int
    end: int
    sign: Sign | None = None

    def place_after(self) -> Place:
        assert self.sign
        return Place(self.sign.leads_to, self.sign.marks, self.end, self.end)


class Sections:
    """It keeps no state of its own, so that a guessed text can be taken back."""

    def __init__(self, form: ReplyForm, heads: Sequence[Head], is_bound: bool) -> None:
        """An answer that `is_bound` by a schema or a grammar is text to its end, whatever it spells."""
        self._form, self._heads, self._is_bound = form, heads, is_bound
        self._signs = functools.cache(lambda part, marks: [*signs_in(part, marks), *self._own_signs_in(part, marks)])

    @property
    def beginning(self) -> Place:
        """In a text that starts with what the prompt has of a continued message."""
        form = self._form
        part = Part.REASONING if form.is_thinking else Part.ANSWER if form.is_answering else Part.PLAIN
        return Place(part, form.marks, 0, len(form.begun or ""))

    def find(self, text: str, place: Place, is_over: bool = False) -> Found:
        """The next sign."""
        signs = self._signs(place.part, place.marks)
        if not (first := NOT_SPACE.search(text, place.start)):
            return Found(len(text), len(text))
        if first.start() >= place.at and (found := self._match(text, first.start(), signs, place, is_over)):
            return found
        is_fixed = self._is_bound and place.part is not Part.REASONING
        signs = [sign for sign in signs if sign.first and (sign.is_last or not is_fixed)]
        for candidate in any_character("".join(sorted({sign.first for sign in signs}))).finditer(text, place.at):
            fitting = [sign for sign in signs if sign.first == candidate[0]]
            if found := self._match(text, candidate.start(), fitting, place, is_over):
                return found
        return Found(len(text), len(text))

    def _match(self, text: str, at: int, signs: Sequence[Sign], place: Place, is_over: bool) -> Found | None:
        """Calls come first. Of the other signs the longest counts, so it waits while a longer one may come."""
        best, is_open = None, False
        for sign in signs:
            if not (match := sign.pattern.match(text, at, partial=True)):
                continue
            if match.partial or (sign.is_last and not is_over):
                is_open = not is_over
            elif sign.may_be_quoted and not ends_in_a_quotation(text[place.start : at]):
                return Found(at, match.end(), sign)
            elif not sign.may_be_quoted and match.end() > (best.end if best else at):
                best = Found(at, match.end(), sign)
        opens_reasoning = best and best.sign and text[at : best.end] == best.sign.marks.opening.lstrip()
        return Found(at, at) if is_open and not opens_reasoning else best

    def _own_signs_in(self, part: Part, marks: Marks) -> Iterator[Sign]:
        if (end := self._form.spelled_end) and part is not Part.REASONING and not self._is_bound:
            yield Sign(regex.compile(regex.escape(end)), end[0], part, marks, ends_reply=True)
        for head in self._heads:
            if head.first or part in (Part.PLAIN, Part.BETWEEN):
                yield Sign(head.pattern, head.first, part, marks, head.format)


@functools.lru_cache(256)
def signs_in(part: Part, marks: Marks) -> list[Sign]:
    """A mark that has a bar in a tag is no text that anyone writes, so it counts anywhere."""
    is_reasoning, signs = part is Part.REASONING, []

    def add(spellings: Sequence[str], leads_to: Part, of: Marks = marks, anywhere: bool = False) -> None:
        for variant in (variant for spelling in spellings for variant in variants(spelling) if variant.strip()):
            text = variant.strip()
            is_reserved = bool((tag := re.match(TAG, text)) and "|" in tag[0])
            is_expected = part in (Part.PLAIN, Part.BETWEEN) or (is_reasoning and leads_to is Part.REASONING)
            if anywhere or is_reserved or is_expected:
                pattern = regex.compile(pattern_of(text) + "\n" * variant.endswith("\n"))
                signs.append(Sign(pattern, text[0] * (anywhere or is_reserved), leads_to, of))

    add([marks.opening, *marks.other_openings], Part.REASONING)
    for known in reasoning.KNOWN if part is Part.PLAIN else ():
        signs.append(Sign(regex.compile(pattern_of(known.opening)), "", Part.REASONING, known))
    add([marks.closing, *marks.other_closings], Part.BETWEEN, anywhere=is_reasoning)
    add([marks.after, *marks.headers], Part.BETWEEN)
    if marks.wraps_answer or part is Part.BETWEEN:
        add([marks.answer_opening], Part.ANSWER)
    if closing := marks.answer_closing:
        add([closing] * ("|" in closing), Part.BETWEEN)
        if part in (Part.BETWEEN, Part.ANSWER):
            last = regex.compile(rf"{pattern_of(closing)}\s*\Z")
            signs.append(Sign(last, closing[0], Part.BETWEEN, marks, is_last=True))
    return signs


@functools.lru_cache(64)
def any_character(characters: str) -> re.Pattern[str]:
    return re.compile(f"[{re.escape(characters)}]" if characters else r"\A(?!)")
