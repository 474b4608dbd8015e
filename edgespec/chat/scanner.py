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

    def until(self, marks: Sequence[str], emit: Callable[[str], None]) -> Waiting[str | None]:
        """Emits the text before the first mark, which it returns and does not take. None if the text ends first."""
        while True:
            at, mark = min(((at, mark) for mark in marks if (at := self.text.find(mark)) >= 0), default=(0, None))
            if mark is None and self.is_over:
                emit(self.skip(len(self.text)))
                return None
            at = at if mark else start_of_unfinished(self.text, marks)
            emit(self.skip(at))
            if mark:
                return mark
            yield
