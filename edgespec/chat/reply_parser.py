"""Tells a reply's reasoning, its answer and its calls apart, while it is written."""

import enum
import re
from typing import NamedTuple

from edgespec.chat.calls.format import CallFormat
from edgespec.chat.calls.heads import whole_heads
from edgespec.chat.calls.parser import CallParser
from edgespec.chat.reply_form import ReplyForm
from edgespec.chat.scanner import Scanner, Waiting
from edgespec.chat.sections import Found, Part, Sections
from edgespec.chat.spelling import TAG
from edgespec.message import ToolCall

NO_PROSE = re.compile(rf"{TAG}|.{{10}}", re.DOTALL)  # a text that follows a head or a mark this far


class Kind(enum.Enum):
    REASONING = enum.auto()
    CONTENT = enum.auto()
    MARK = enum.auto()  # with the white space around it


class Span(NamedTuple):
    kind: Kind
    start: int  # in all that the model has written
    text: str


class Parsed(NamedTuple):
    spans: list[Span]
    calls: tuple[ToolCall, ...]  # pieces

    @property
    def content(self) -> str:
        return "".join(span.text for span in self.spans if span.kind is Kind.CONTENT)


class Tentative(NamedTuple):
    """Calls inside the reasoning. A model may be trying them out, or may have forgotten to close the reasoning.

    They count if they end the reasoning or if that never ends, unless other calls follow.
    """

    calls: list[ToolCall]
    span: Span | None  # their text, until it turns out to be reasoning


class ReplyParser:
    """It holds back whatever may yet turn out to be a mark."""

    def __init__(self, form: ReplyForm, is_bound: bool = False) -> None:
        self._form, self._sections = form, Sections(form, whole_heads(form.formats, form.tool_names), is_bound)
        self._text, self._place, self._is_bound = form.begun or "", self._sections.beginning, is_bound
        self._given = self._offset = len(self._text)  # how much of the text is in spans, and how much is the prompt's
        self._spans: list[Span] = []  # that are new, like the pieces
        self._pieces: list[ToolCall] = []
        self.finished_calls: list[ToolCall] = []
        self._tentative: Tentative | None = None
        self._has_text = bool(self._text)  # in this part
        self._has_content = self._has_reasoning = self._is_over = self._is_cut = False
        self.has_ended = False  # by a spelled end token. What follows that is no part of the reply
        self.is_in_a_call = False  # of which pieces have been given
        self._parsing = self._parse()

    @property
    def is_thinking(self) -> bool:
        return self._place.part is Part.REASONING

    def push(self, text: str) -> Parsed:
        self._text += text
        next(self._parsing, None)
        parsed = Parsed(self._spans, tuple(self._pieces))
        self._spans, self._pieces = [], []
        return parsed

    def finish(self, text: str, is_cut: bool) -> Parsed:
        self._is_over, self._is_cut = True, is_cut
        return self.push(text)

    def _parse(self) -> Waiting[None]:
        while True:
            found = self._sections.find(self._text, self._place)
            if self._is_over and not found.sign:
                # The token limit may fall inside a call's head, which is then dropped like the rest of a cut call.
                if self._is_cut and not self.is_thinking and NO_PROSE.search(self._text, found.at):
                    self._text = self._text[: self._given] + self._text[self._given : found.at].rstrip()
                found = self._sections.find(self._text, self._place, is_over=True)
            self.has_ended = bool(found.sign and found.sign.ends_reply)
            is_last = self.has_ended or (self._is_over and not found.sign)
            self._say(found.at, holds_space=not is_last and self._space_may_be_a_gap(found))
            if is_last:
                break
            if found.sign and found.sign.format:
                yield from self._read_calls(found, found.sign.format)
            elif found.sign:
                self._pass(found)
            else:
                self._place = self._place._replace(at=found.at)
                yield
        if (tentative := self._tentative) and (tentative.span or (self.is_thinking and not self._is_cut)):
            self._pieces += tentative.calls
            self.finished_calls += tentative.calls

    def _space_may_be_a_gap(self, found: Found) -> bool:
        """Between a text and the mark after it."""
        is_blank = not (self._has_text or self._text[self._given : found.at].strip())
        return is_blank or self.is_thinking or bool(self._form.tool_names)

    def _say(self, end: int, holds_space: bool) -> None:
        """Gives the text up to there to the present part."""
        text, part = self._text[self._given : end], self._place.part
        if not (text := text.rstrip() if holds_space else text):
            return
        if not self._has_text and part is not Part.PLAIN:
            # Some tokenizers put a space after every special token.
            kept = text.removeprefix(" " * (not self._is_bound)) if part is Part.ANSWER else text.lstrip()
            self._give(Kind.MARK, len(text) - len(kept))
            if not (text := kept):
                return
        if self.is_thinking:
            self._think(text)
        else:
            self._has_content = True
            self._give(Kind.CONTENT, len(text))
        self._has_text = True

    def _think(self, text: str) -> None:
        if not text.strip() and self._tentative and self._tentative.span:
            return
        self._withdraw_calls()
        if self._has_reasoning and not self._has_text:  # in an earlier message of this reply
            self._spans.append(Span(Kind.REASONING, -1, "\n"))
        self._has_reasoning = True
        self._give(Kind.REASONING, len(text))

    def _give(self, kind: Kind, length: int) -> None:
        start, self._given = self._given, self._given + length
        if length:
            self._spans.append(Span(kind, start - self._offset, self._text[start : self._given]))

    def _pass(self, found: Found) -> None:
        if self._has_text and not self.is_thinking:
            self._say(found.at, holds_space=False)
        self._give(Kind.MARK, found.end - self._given)
        self._place, self._has_text = found.place_after(), False

    def _read_calls(self, found: Found, format: CallFormat) -> Waiting[None]:
        self._withdraw_calls()
        is_tentative, options = self.is_thinking, self._form.options
        if not is_tentative:
            # The template puts its own gap back. Any more is content, so that it comes back too.
            space = self._text[self._given : found.at]
            self._give(Kind.CONTENT, len(space.removesuffix(format.gap)) if self._has_content else 0)
            self._tentative = None
        scanner, fed = Scanner(), found.at
        calls, before = CallParser(scanner, options.callable_tools), len(self.finished_calls)
        reading = calls.read(format, options.may_call_several or not is_tentative)
        while True:
            scanner.text, scanner.is_over, fed = scanner.text + self._text[fed:], self._is_over, len(self._text)
            is_whole = next(reading, True)
            if not is_tentative:
                self._pieces += calls.pieces
                self.finished_calls[before:] = calls.finished
                self.is_in_a_call = calls.is_in_a_call
            calls.pieces.clear()
            if is_whole or self._is_over:
                break
            yield
        end = len(self._text[: fed - len(scanner.text)].rstrip()) if is_whole else fed
        if is_tentative and not calls.finished:
            self._place = self._place._replace(at=found.at + 1)
            return
        if is_tentative:
            span = Span(Kind.REASONING, self._given - self._offset, self._text[self._given : end])
            self._tentative = Tentative(calls.finished, span)
        self._given, self._has_text = end, is_tentative
        self._place = self._place._replace(part=Part.REASONING if is_tentative else Part.BETWEEN, start=end, at=end)

    def _withdraw_calls(self) -> None:
        """The text of tentative calls is reasoning after all."""
        if self._tentative and self._tentative.span:
            self._spans.append(self._tentative.span)
            self._tentative = self._tentative._replace(span=None)
