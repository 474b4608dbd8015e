"""Turns the bytes of generated tokens into text that is safe to show."""

import codecs
from collections.abc import Sequence

from edgespec.chat.scanner import start_of_unfinished
from edgespec.settings import CodeCompletion


def utf8_decoder() -> codecs.IncrementalDecoder:
    """It holds back half a character."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace")


class StopStrings:
    """Holds back whatever may yet turn out to be part of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None

    def push(self, text: str, final: bool = False) -> str:
        """Returns the text that is now certain. Once one is `found`, nothing more comes."""
        if self.found:
            return ""
        text = self._held + text
        if matches := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.found = min(matches)
            return text[:start]
        certain = len(text) if final else start_of_unfinished(text, self._stops)
        self._held = text[certain:]
        return text[:certain]


class LineLimits:
    """Ends a completion of code at a line that leaves its block, or at a new line once the time is up."""

    def __init__(self, code: CodeCompletion) -> None:
        self._least_indent, self._patience = code.least_indent, code.patience
        self._indent: int | None = None  # of a line after the first, while it has nothing else
        self.are_reached = False

    def push(self, text: str, seconds: float) -> str:
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
                continue
            if self._indent is not None and self._indent < self._least_indent:
                self.are_reached = True
                return text[:at]
            self._indent = 0 if character == "\n" else None
        self.are_reached = "\n" in text and self._patience is not None and seconds > self._patience
        return text
