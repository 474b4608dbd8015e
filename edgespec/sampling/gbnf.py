"""Translates a GBNF grammar for llguidance, whose own converter departs from llama.cpp in a few places."""

import re

from llguidance import gbnf_to_lark as converter

ESCAPE = re.compile(r"\\(u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)")


def respell(escape: re.Match[str]) -> str:
    r"""The converter drops the leading zeros of \u0041, and lacks \- and, in a literal, \[ and \]."""
    body = escape[1]
    if len(body) == 1 and body not in "[]-":
        return escape[0]
    code = int(body[1:], 16) if body[1:] else ord(body)
    return chr(code) if code > 0x7F else f"\\x{code:02x}"


def to_lark(gbnf: str) -> str:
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
    converter.resolve(rules)
    return "\n".join(map(str, rules.values()))
