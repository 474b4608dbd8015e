"""Translates a GBNF grammar for llguidance, whose own converter departs from llama.cpp in a few places."""

import graphlib
import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from llguidance import gbnf_to_lark as converter

from edgespec.sampling.lexemes import CHARACTER, Lexemes, Rules, references

ESCAPE = re.compile(r"\\(u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)")
# A rule for a token, or else something in which such a text would be none.
TOKEN = re.compile(r"""(?P<no>!?)(?P<token><\[[\d\s,-]+\]>|<[^<>\n]+>)|"(?:\\.|[^\\"])*"|\[(?:\\.|[^\\\]])*\]|#.*""")
MEMBER = re.compile(rf"({CHARACTER.pattern})(?:-({CHARACTER.pattern}))?", re.DOTALL)  # of a class: one, or a range


class Parser(converter.GrammarParser):
    def _parse_char_class(self, pos: converter.Position) -> tuple[converter.ASTNode, converter.Position]:
        """In llguidance's classes, && and ~~ and -- would be operations on sets."""

        def escaped(member: re.Match[str]) -> str:
            return "-".join(f"\\{end}" if end in "&~-" else end for end in member.groups() if end)

        node, after = super()._parse_char_class(pos)
        opening = "[^" if pos.peek(2) == "[^" else "["
        members = str(node).removeprefix(f"/{opening}").removesuffix("]/")
        return converter.RegexNode(f"{opening}{MEMBER.sub(escaped, members)}]"), after

    def _parse_repetition(self, pos: converter.Position, nodes: list[converter.ASTNode]) -> converter.Position:
        """A repeat may itself be repeated."""
        while (after := super()._parse_repetition(pos, nodes)).pos > pos.pos:
            pos = self._skip_space(after, allow_newlines=False)
        return pos


def respell(escape: re.Match[str]) -> str:
    r"""The converter drops the leading zeros of \u0041, and lacks \- and, in a literal, \[ and \]."""
    body = escape[1]
    if len(body) == 1 and body not in "[]-":
        return escape[0]
    code = int(body[1:], 16) if body[1:] else ord(body)
    return chr(code) if code > 0x7F else f"\\x{code:02x}"


def to_lark(gbnf: str, max_optional: int, token_of: Callable[[str], int]) -> str:
    tokens: dict[str, str] = {}  # in Lark, by the name that stands in for each

    def stand_in(match: re.Match[str]) -> str:
        if not (token := match["token"]):
            return match[0]
        ids = re.sub(r"\s", "", token[2:-2]) if token.startswith("<[") else token_of(token)
        tokens[name := f"--token-{len(tokens)}"] = f"<[{'^' * len(match['no'])}{ids}]>"
        return f" {name}"

    parsed = Parser().parse(ESCAPE.sub(respell, TOKEN.sub(stand_in, gbnf)))
    rules = {name: rule.alternatives.simplify() for name, rule in parsed.items()}
    for name in ("root", *(name for body in rules.values() for name in references(body))):
        if name not in rules and name not in tokens:
            raise ValueError(f"it has no rule named {name}")
    check_optional_items(rules, words := words_among(rules), max_optional)
    return Lexemes(rules, words, tokens).to_lark()


class Run(NamedTuple):
    """Of a part of a grammar."""

    is_optional: bool  # whether it may match nothing
    longest: int  # the most optional items that it has in a row


def words_among(rules: Rules) -> list[str]:
    """The rules that lead to no recursion and to no token, each after those that it names."""
    sorter = graphlib.TopologicalSorter({name: references(body) for name, body in rules.items()})
    with suppress(graphlib.CycleError):
        sorter.prepare()
    words: list[str] = []
    while ready := [name for name in sorter.get_ready() if name in rules]:
        words += ready
        sorter.done(*ready)
    return words


def check_optional_items(rules: Rules, words: list[str], limit: int) -> None:
    """A word's items count in the place of its name, because llguidance writes it out."""
    runs: dict[str, Run] = {}
    for name in words:
        runs[name] = run_of(rules[name], runs)
    if any(run_of(body, runs).longest > limit for body in rules.values()):
        raise ValueError(f"it has more than the limit of {limit:,} optional items in a row")


def run_of(node: converter.ASTNode, known: dict[str, Run]) -> Run:
    if isinstance(node, converter.RuleRefNode):
        return known.get(node.name, Run(False, 0))
    parts = [run_of(child, known) for child in node.children()]
    longest = max((part.longest for part in parts), default=0)
    if isinstance(node, converter.SequenceNode):
        rows = (row for is_optional, row in itertools.groupby(parts, lambda part: part.is_optional) if is_optional)
        lengths = [sum(part.longest for part in row) for row in rows]
        return Run(all(part.is_optional for part in parts), max([longest, *lengths]))
    may_be_left_out = isinstance(node, converter.RepetitionNode) and node.min_times == 0
    is_empty = isinstance(node, converter.LiteralNode) and not node.value
    is_optional = may_be_left_out or is_empty or any(part.is_optional for part in parts)
    return Run(is_optional, max(longest, is_optional))
