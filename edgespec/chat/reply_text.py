"""From the bytes of a reply's tokens to its text, and to the parts of that."""

from edgespec.chat.detokenizer import LineLimits, StopStrings, utf8_decoder
from edgespec.chat.reply_form import ReplyForm
from edgespec.chat.reply_parser import Parsed, ReplyParser
from edgespec.message import ToolCall
from edgespec.settings import CodeCompletion, Sampling


class ReplyText:
    """Stop strings apply to the text. That is all that the model writes, or the answer alone if a program reads it."""

    def __init__(self, sampling: Sampling, form: ReplyForm | None, code: CodeCompletion | None = None) -> None:
        self._decoder, self._stops = utf8_decoder(), StopStrings(sampling.stop)
        self._lines = LineLimits(code) if code and code.limits_lines else None
        self._parser = ReplyParser(form) if form else None
        self._is_inline = not form or form.keeps_reasoning_inline(sampling)
        marks = form.marks if form and form.is_thinking and form.begun is None else None
        self._lead = marks.opening + marks.padding if marks else ""  # which the prompt has, and a reader needs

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
        return "stop" if self._stops.found else "length" if self._lines and self._lines.are_reached else None

    def push(self, piece: bytes, seconds: float) -> tuple[str, Parsed]:
        """Returns what is now certain. `seconds` count from the first token."""
        text = self._decoder.decode(piece)
        return self._read(self._lines.push(text, seconds) if self._lines else text, is_final=False, is_cut=False)

    def finish(self, is_cut: bool) -> tuple[str, Parsed]:
        return self._read(self._decoder.decode(b"", final=True), is_final=True, is_cut=is_cut)

    def _read(self, text: str, is_final: bool, is_cut: bool) -> tuple[str, Parsed]:
        text = self._stops.push(text, is_final) if self._is_inline else text
        if not self._parser:
            return text, Parsed("", text, ())
        parsed = self._parser.finish(text, is_cut) if is_final else self._parser.push(text)
        if self._is_inline:
            text, self._lead = self._lead + text, ""
            return text, parsed
        content = self._stops.push(parsed.content, is_final or bool(parsed.calls))
        return content, Parsed(parsed.reasoning, content, () if self._stops.found else parsed.calls)
