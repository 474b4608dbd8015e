"""Tells a reply's reasoning, its answer and its calls apart, while it is written."""

from typing import NamedTuple

from edgespec.chat import reasoning
from edgespec.chat.calls.format import CallFormat
from edgespec.chat.calls.parser import CallParser
from edgespec.chat.reply_form import ReplyForm
from edgespec.chat.scanner import Scanner, Waiting
from edgespec.message import ToolCall


class Parsed(NamedTuple):
    reasoning: str
    content: str
    calls: tuple[ToolCall, ...]  # pieces


class ReplyParser:
    """It holds back whatever may yet turn out to be a mark."""

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._scanner = form, Scanner()
        self._calls = CallParser(self._scanner, form.options.callable_tools)
        self._reasoning = self._content = ""  # that are new
        self._has_content = self._is_cut = False
        self.is_thinking = form.is_thinking
        self._parsing = self._parse()

    @property
    def finished_calls(self) -> list[ToolCall]:
        return self._calls.finished

    def push(self, text: str) -> Parsed:
        self._scanner.text += text
        next(self._parsing, None)
        parsed = Parsed(self._reasoning, self._content, tuple(self._calls.pieces))
        self._reasoning = self._content = ""
        self._calls.pieces.clear()
        return parsed

    def finish(self, text: str, is_cut: bool) -> Parsed:
        self._scanner.is_over, self._is_cut = True, is_cut
        return self.push(text)

    def _parse(self) -> Waiting[None]:
        form, scanner = self._form, self._scanner
        marks = form.marks if form.is_thinking else None
        if not marks and form.begun is None and (yield from scanner.peek([m.opening for m in reasoning.KNOWN])):
            marks = reasoning.opened_by(scanner.text)
            scanner.text = scanner.text.lstrip().removeprefix(marks.opening if marks else "")
        if marks:
            yield from self._read_reasoning(marks)
        marks = marks or form.marks
        yield from self._read_answer(marks.headers if marks else ())

    def _read_reasoning(self, marks: reasoning.Marks) -> Waiting[None]:
        scanner, self.is_thinking = self._scanner, True
        if not self._form.begun:
            yield from scanner.skip_space()
        yield from scanner.until([marks.closing], self._think, hold_space=True)
        scanner.text, self.is_thinking = scanner.text.lstrip().removeprefix(marks.closing), False
        yield from scanner.skip_space()

    def _read_answer(self, headers: tuple[str, ...]) -> Waiting[None]:
        scanner, triggers = self._scanner, self._form.triggers
        at_start = [trigger for trigger, format in triggers.items() if format.is_bare and not self._form.begun]
        marks = [*headers, *(trigger for trigger, format in triggers.items() if not format.is_bare)]
        mark = yield from scanner.peek(at_start)
        while mark := mark or (yield from scanner.until(marks, self._say, hold_space=bool(triggers))):
            if mark in triggers:
                if (yield from self._calls.begins(triggers[mark], mark)):
                    yield from self._read_calls(triggers[mark], mark)
                    return
                if self._is_cut:
                    return
            before = scanner.skip(scanner.text.index(mark) + len(mark))
            self._say(before if mark in triggers else before.removesuffix(mark))
            mark = None

    def _read_calls(self, format: CallFormat, trigger: str) -> Waiting[None]:
        # The template puts its own gap back. What the model wrote beyond that is content, so that it comes back too.
        space = self._scanner.skip(len(self._scanner.text) - len(self._scanner.text.lstrip()))
        self._say(space.removesuffix(format.gap) if self._has_content else "")
        yield from self._calls.read(format, trigger)

    def _think(self, text: str) -> None:
        self._reasoning += text

    def _say(self, text: str) -> None:
        self._content += text
        self._has_content |= bool(text)
