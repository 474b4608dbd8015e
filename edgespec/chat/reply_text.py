"""From the bytes of a reply's tokens to its text, and to the parts of that."""

from collections import deque
from typing import NamedTuple

from edgespec.chat.detokenizer import LineLimits, StopStrings, utf8_decoder
from edgespec.chat.reply_form import ReplyForm, binds_answer
from edgespec.chat.reply_parser import Kind, Parsed, ReplyParser, Span
from edgespec.message import ToolCall
from edgespec.settings import CodeCompletion, Sampling


class Added(NamedTuple):
    """What has become certain."""

    text: str
    content: str
    reasoning: str
    calls: tuple[ToolCall, ...]  # pieces
    content_tokens: list[int]  # the places in the reply of the tokens that wrote the content


class ReplyText:
    """Stop strings apply to the answer alone."""

    def __init__(self, sampling: Sampling, form: ReplyForm | None, code: CodeCompletion | None = None) -> None:
        self._decoder, self._stops, self._tokens = utf8_decoder(), StopStrings(sampling.stop), ContentTokens()
        self._lines = LineLimits(code) if code and code.limits_lines else None
        self._parser = ReplyParser(form, binds_answer(sampling)) if form else None
        self._is_inline = not form or form.keeps_reasoning_inline(sampling)
        # Then nothing can be taken out of the text, so it need not wait for the parser.
        hides_marks = form and (form.marks.answer_opening or form.spelled_end)
        self._is_verbatim = self._is_inline and not sampling.stop and not hides_marks
        is_opened = form and form.is_thinking and form.begun is None and self._is_inline
        self._lead = form.marks.opening + form.marks.padding if form and is_opened else ""  # a reader needs it
        self._marks = ""  # since the last text. They are shown only in a reply that has reasoning
        self._has_reasoning = bool(form and form.is_thinking)

    @property
    def is_thinking(self) -> bool:
        return bool(self._parser and self._parser.is_thinking)

    @property
    def calls(self) -> list[ToolCall]:
        return self._parser.finished_calls if self._parser else []

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def finish_reason(self) -> str | None:
        """If the text itself has ended the reply."""
        if self._stops.found or (self._parser and self._parser.has_ended):
            return "stop"
        return "length" if self._lines and self._lines.are_reached else None

    @property
    def is_in_a_call(self) -> bool:
        return bool(self._parser and self._parser.is_in_a_call)

    def push(self, piece: bytes, seconds: float) -> Added:
        """One token's. `seconds` count from the first token."""
        text = self._decoder.decode(piece)
        text = self._lines.push(text, seconds) if self._lines else text
        start = self._tokens.add_token(len(text))
        return self._added(text, self._parser.push(text) if self._parser else as_content(start, text), is_final=False)

    def finish(self, is_cut: bool) -> Added:
        text = self._decoder.decode(b"", final=True)
        parsed = self._parser.finish(text, is_cut) if self._parser else as_content(self._tokens.length, text)
        return self._added(text, parsed, is_final=True)

    def _added(self, written: str, parsed: Parsed, is_final: bool) -> Added:
        inline = content = reasoning = ""
        for span in parsed.spans:
            if self._stops.found:
                break
            if span.kind is Kind.CONTENT:
                self._tokens.add_content(span)
            # No stop string reaches past a mark.
            certain = self._stops.push(span.text) if span.kind is Kind.CONTENT else self._stops.push("", final=True)
            inline, content = inline + self._marks_before(span) + certain, content + certain
            if span.kind is Kind.REASONING:
                inline, reasoning = inline + span.text * (span.start >= 0), reasoning + span.text
        if (is_final or parsed.calls) and not self._stops.found:
            rest = self._stops.push("", final=True)
            inline, content = inline + rest + self._marks * self._has_reasoning, content + rest
        text = self._lead + (written if self._is_verbatim else inline if self._is_inline else content)
        self._lead = ""
        return Added(text, content, reasoning, parsed.calls, self._tokens.take(len(content), is_final))

    def _marks_before(self, span: Span) -> str:
        if span.kind is Kind.MARK:
            self._marks += span.text
            return ""
        self._has_reasoning |= span.kind is Kind.REASONING
        marks, self._marks = self._marks * self._has_reasoning, ""
        return marks


def as_content(start: int, text: str) -> Parsed:
    return Parsed([Span(Kind.CONTENT, start, text)], ())


class ContentTokens:
    """Finds the tokens that wrote a reply's content. One that adds no whole character goes with the next."""

    def __init__(self) -> None:
        self.length = 0  # of all the text
        self._tokens: deque[tuple[int, int]] = deque()  # that are not settled: where each begins and ends
        self._settled = self._content_end = 0  # a number of tokens, and a place in the text
        self._held: deque[int] = deque()  # the place of each character of content that is not yet certain

    def add_token(self, length: int) -> int:
        """Returns where its text begins."""
        start, self.length = self.length, self.length + length
        self._tokens.append((start, start + max(length, 1)))
        return start

    def add_content(self, span: Span) -> None:
        self._held.extend(range(span.start, span.start + len(span.text)))

    def take(self, characters: int, is_final: bool) -> list[int]:
        """The further tokens that wrote the next characters of the content."""
        places = [self._held.popleft() for _ in range(characters)]
        self._content_end = places[-1] + 1 if places else self._content_end
        taken = []
        for place in places + [self.length] * (is_final and self._content_end == self.length):
            while self._tokens and self._tokens[0][0] <= place:
                taken += [self._settled] * (self._tokens.popleft()[1] > place)
                self._settled += 1
        return taken
