"""Keeps what people and tools wrote from becoming special tokens.

The spelling of such a token travels through the template as a word that no message can contain.
"""

import json
import re
import secrets
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from edgespec.chat.messages import well_formed
from edgespec.chat.tools import Tool
from edgespec.chat.unfinished import arguments_in
from edgespec.message import Message, ToolCall


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """With one group, so that `split` keeps the matches."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)") + ")")


class Escaper:
    """Serves one rendering."""

    def __init__(self, reserved: re.Pattern[str], structural: re.Pattern[str]) -> None:
        """Nobody may write the `reserved` tokens. People may write the other `structural` ones, such as <think>."""
        self._reserved, self._structural = reserved, structural
        self._word, self.hidden = secrets.token_hex(16), list[str]()

    def message(self, message: Message) -> Message:
        return replace(
            message,
            content=self._text(message.content, self._structural if message.role == "tool" else self._reserved),
            reasoning_content=self._text(message.reasoning_content, self._reserved),
            tool_calls=tuple(map(self._call, message.tool_calls)),
            tool_call_id=self.value(message.tool_call_id),
            name=self.value(message.name),
        )

    def tool(self, tool: Tool) -> Tool:
        return replace(tool, description=self.value(tool.description), parameters=self.value(tool.parameters))

    def value(self, value: Any) -> Any:  # noqa: ANN401 - any JSON
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.value, value))
        return self._text(value, self._structural) if isinstance(value, str) else value

    def unescape(self, text: str) -> str:
        return re.sub(f"{self._word}(\\d+)x", lambda match: self.hidden[int(match[1])], text)

    def _call(self, call: ToolCall) -> ToolCall:
        return ToolCall(
            self.value(call.id), self.value(call.name), json.dumps(self.value(arguments_in(call.arguments)))
        )

    def _text(self, text: str, tokens: re.Pattern[str]) -> str:
        def hide(match: re.Match[str]) -> str:
            self.hidden.append(match[0])
            return f"{self._word}{len(self.hidden) - 1}x"

        return tokens.sub(hide, well_formed(text))
