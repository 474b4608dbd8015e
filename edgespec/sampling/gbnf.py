"""Translates a GBNF grammar for llguidance, whose own converter departs from llama.cpp in a few places."""

import graphlib
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from llguidance import gbnf_to_lark as converter

ESCAPE = re.compile(r"\\(u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)")


def respell(escape: re.Match[str]) -> str:
    r"""The converter drops the leading zeros of \u0041, and lacks \- and, in a literal, \[ and \]."""
    body = escape[1]
    if len(body) == 1 and body not in "[]-":
        return escape[0]
    code = int(body[1:], 16) if body[1:] else ord(body)
    return chr(code) if code > 0x7F else f"\\x{code:02x}"


def to_lark(gbnf: str, max_optional: int) -> str:
    parsed = converter.GrammarParser().parse(ESCAPE.sub(respell, gbnf))
    if "root" not in parsed:
        raise ValueError("it has no rule named root")
    # Lark ignores the case of a name, and keeps `start` for itself.
    names = {name: f"r{number}" for number, name in enumerate(parsed)}
    nodes: list[converter.ASTNode] = list(parsed.values())
    for node in nodes:
        nodes += node.children()
        if isinstance(node, converter.RuleNode | converter.RuleRefNode):
            if node.name not in names:
                raise ValueError(f"it has no rule named {node.name}")
            node.name = names[node.name]
        elif isinstance(node, converter.RegexNode) and node.rx == ".":
            node.rx = "(?s:.)"  # it matches a new line too
    rules = {rule.name: rule for rule in parsed.values()}
    # llguidance reads a rule without recursion as one greedy word, but never the root. Under a new root, a whole
    # grammar without recursion is one word, which is exact.
    rules["root"] = converter.RuleNode("root", converter.RuleRefNode(names["root"]), "")
    check_optional_items(rules, words := words_among(rules), max_optional)
    for name in words:  # the converter would find them too, but with a sweep of the grammar for each
        rules[name].rule_is_terminal = True
    converter.resolve(rules)
    return "\n".join(map(str, rules.values()))


class Run(NamedTuple):
    """Of a part of a grammar."""

    is_optional: bool  # whether it may match nothing
    longest: int  # the most optional items that it has in a row


def words_among(rules: dict[str, converter.RuleNode]) -> list[str]:
    """The rules that lead to no recursion, each after those that it names."""
    sorter = graphlib.TopologicalSorter({name: references(rule) for name, rule in rules.items() if name != "root"})
    with suppress(graphlib.CycleError):
        sorter.prepare()
    words: list[str] = []
    while ready := sorter.get_ready():
        words += ready
        sorter.done(*ready)
    return words


def check_optional_items(rules: dict[str, converter.RuleNode], words: list[str], limit: int) -> None:
    """A word's items count in the place of its name, because llguidance writes it out."""
    runs: dict[str, Run] = {}
    for name in words:
        runs[name] = run_of(rules[name].alternatives, runs)
    if any(run_of(rule.alternatives, runs).longest > limit for rule in rules.values()):
        raise ValueError(f"it has more than the limit of {limit:,} optional items in a row")


def references(node: converter.ASTNode) -> Iterator[str]:
    if isinstance(node, converter.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from references(child)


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
