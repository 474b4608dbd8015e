"""Turns the bytes of generated tokens into text that is safe to show."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back half a character, and whatever may yet turn out to be part of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, piece: bytes, final: bool = False) -> str:
        """Returns the text that is now certain. After a stop string, `stopped` is set and nothing more comes."""
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(piece, final)
        matches = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)]
        certain = len(text) if final else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        return next(starts, len(text))
