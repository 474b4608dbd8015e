"""Lets a parser read a text that is still being written. The parser is a generator, and yields to wait for more."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]


def start_of_unfinished(text: str, marks: Sequence[str]) -> int:
    """Where the text's end may be the start of a mark; its length if nowhere."""
    starts = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
    return next((at for at in starts if any(mark.startswith(text[at:]) for mark in marks)), len(text))


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # that has come, and has not been taken
        self.is_over = False

    def skip(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def take(self, pattern: str) -> Waiting[re.Match[str]]:
        """It waits for ever if the text never matches."""
        while not (match := re.match(pattern, self.text, re.DOTALL)):
            yield
        self.skip(match.end())
        return match

    def peek(self, marks: Sequence[str]) -> Waiting[str | None]:
        """The mark that comes next, after any white space. Nothing is taken."""
        while True:
            text = self.text.lstrip()
            if found := next((mark for mark in marks if text.startswith(mark)), None):
                return found
            if self.is_over or not any(mark.startswith(text) for mark in marks):
                return None
            yield

    def skip_space(self) -> Waiting[None]:
        while not (self.is_over or self.text.strip()):
            yield
        self.text = self.text.lstrip()

    def until(self, marks: Sequence[str], emit: Callable[[str], None], hold_space: bool = False) -> Waiting[str | None]:
        """Emits the text before the first mark, which it returns and does not take. None if the text ends first.

        With `hold_space`, the white space before the mark is not taken either.
        """
        while True:
            at, mark = min(((at, mark) for mark in marks if (at := self.text.find(mark)) >= 0), default=(0, None))
            if mark is None and self.is_over:
                emit(self.skip(len(self.text)))
                return None
            at = at if mark else start_of_unfinished(self.text, marks)
            emit(self.skip(len(self.text[:at].rstrip()) if hold_space else at))
            if mark:
                return mark
            yield
