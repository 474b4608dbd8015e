"""Writes the grammar of a reply's calls, in llguidance's dialect of Lark."""

import itertools
import re
from collections.abc import Mapping, Sequence

from edgespec.chat.calls.argument_grammar import object_rule, pairs_rule
from edgespec.chat.calls.format import CallFormat
from edgespec.chat.calls.heads import before_a_name
from edgespec.chat.escaping import any_of
from edgespec.chat.spelling import escaped, parts_of, variants
from edgespec.chat.tools import Tool
from edgespec.sampling.lark import Lark


class CallGrammar:
    def __init__(self, specials: Mapping[str, int], formats: Sequence[CallFormat]) -> None:
        self._lark, self._formats = Lark(specials), formats
        texts = "\0".join(text for format in formats for text in format.texts)
        self._specials = any_of([mark for mark in specials if mark in texts])

    def text(self, tools: Sequence[Tool], several: bool) -> str:
        return self._lark.text(" | ".join(self._calls(format, tools, several) for format in self._formats))

    def _calls(self, format: CallFormat, tools: Sequence[Tool], several: bool) -> str:
        call = self._lark.rule(" | ".join(self._call(format, tool) for tool in tools))
        more = f"({self._spelled(' ' + before_a_name(format.between))} {call})*" if several and format.between else ""
        space = " " if re.match(r"\s", format.opening) else ""
        opening, closing = self._spelled(space + before_a_name(format.opening)), self._spelled(f" {format.closing} ")
        return self._lark.rule(f"{opening} {call} {more} {closing}")

    def _call(self, format: CallFormat, tool: Tool) -> str:
        end = self._spelled(" " + format.call_end) if format.call_end else ""
        if not (pairs := format.pairs):
            head = self._spelled(tool.name + format.after_name + " " * format.has_braces)
            return f"{head} {object_rule(self._lark, tool, format.notation)} {end}"
        head, empty = self._spelled(tool.name + format.after_name), self._spelled(tool.name + pairs.nothing)
        return pairs_rule(self._lark, tool, format.notation, pairs, head, end, empty)

    def _spelled(self, spelling: str) -> str:
        return self._lark.once(("spelling", spelling), lambda: " | ".join(map(self._words, variants(spelling))))

    def _words(self, variant: str) -> str:
        """All between two special tokens is one word, since llguidance never takes back the start of one."""
        head, to, namespace = variant.rpartition(" to=")
        if to and namespace:  # it may be left out, and a tool's name may begin as it does
            return f"{self._words(head + to)} {self._words(namespace)}"
        parts: list[tuple[bool, str]] = []
        for part in parts_of(variant):
            if not isinstance(part, str):
                parts.append((False, part.pattern))
                continue
            for index, text in enumerate(self._specials.split(part)):
                if text:
                    parts.append((True, self._lark.literal(text)) if index % 2 else (False, escaped(text)))
        runs = ((is_special, [text for _, text in run]) for is_special, run in itertools.groupby(parts, lambda p: p[0]))
        return " ".join(" ".join(run) if is_special else f"/{''.join(run)}/" for is_special, run in runs) or '""'
