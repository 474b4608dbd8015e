"""Writes the grammar of a reply's calls, in llguidance's dialect of Lark."""

import re
from collections.abc import Mapping, Sequence

from edgespec.chat.calls.argument_grammar import object_rule, pairs_rule
from edgespec.chat.calls.format import HOLES, CallFormat
from edgespec.chat.tools import Tool
from edgespec.sampling.lark import Lark


class CallGrammar:
    def __init__(self, specials: Mapping[str, int]) -> None:
        self.lark = Lark(specials)

    def text(self, start: str) -> str:
        return self.lark.text(start)

    def calls(self, format: CallFormat, tools: Sequence[Tool], several: bool) -> str:
        call = self.lark.rule(" | ".join(self._call(format, tool) for tool in tools))
        opening = format.opening.lstrip()
        space = format.opening.removesuffix(opening)
        more = f"({self.literal(format.between)} {call})*" if several and format.between else ""
        start = f"{self.literal(space)}? " if space else ""
        return self.lark.rule(f"{start}{self.literal(opening)} {call} {more} {self.literal(format.closing)}")

    def literal(self, text: str) -> str:
        parts = re.split(f"([{''.join(HOLES)}])", text)
        return " ".join(f"/{HOLES[part]}/" if part in HOLES else self.lark.literal(part) for part in parts if part)

    def _call(self, format: CallFormat, tool: Tool) -> str:
        head, end = self.literal(tool.name + format.after_name), self.literal(format.call_end)
        if not (pairs := format.pairs):
            return f"{head} {object_rule(self.lark, tool, format.notation)} {end}"
        return pairs_rule(self.lark, tool, format.notation, pairs, head, end, self.literal(tool.name + pairs.nothing))
