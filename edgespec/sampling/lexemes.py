"""Chooses which rules of a GBNF grammar llguidance may read as lexemes, and writes the grammar in Lark.

llama.cpp reads a character at a time. llguidance is far faster on whole lexemes, but reads each greedily and never goes
back: with `word "s"`, a word that may take an s swallows it. So a rule is a lexeme only if it cannot swallow what may
follow any lexeme, itself included. All else is read a character at a time.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from llguidance.gbnf_to_lark import AlternativeNode, ASTNode, LiteralNode, RegexNode, RepetitionNode, RuleRefNode

from edgespec.cancellation import check_cancelled
from edgespec.sampling.lark import has_a_text

Rules = dict[str, ASTNode]
CHARACTER = re.compile(r"\\x..|\\.|.", re.DOTALL)  # of a literal
NOTHING = ""  # among the first characters of a part, if it may be empty
MAX_CHECKS = 256  # of whether a rule may be a lexeme; past them, none is


def walk(node: ASTNode) -> Iterator[ASTNode]:
    yield node
    for child in node.children():
        yield from walk(child)


def references(node: ASTNode) -> list[str]:
    return [part.name for part in walk(node) if isinstance(part, RuleRefNode)]


def characters(node: LiteralNode | RegexNode) -> list[str]:
    """In Lark. A dot matches a new line too."""
    if isinstance(node, RegexNode):
        return ["/(?s:.)/" if node.rx == "." else f"/{node.rx}/"]
    return [f'"{c}"' if c.isprintable() or c > "~" else f'"\\x{ord(c):02x}"' for c in CHARACTER.findall(node.value)]


class Lexemes:
    def __init__(self, rules: Rules, words: list[str], tokens: dict[str, str]) -> None:
        """`words` are the rules without recursion, each after those that it names. `tokens` are rules given in Lark."""
        self._rules, self._words, self._tokens = rules, words, tokens
        self._numbers = {name: number for number, name in enumerate(rules)}  # Lark ignores the case of a name
        self._whole = {"root"} if "root" in words else self._choose()

    def to_lark(self) -> str:
        rules = [
            f"r{self._numbers[name]}: {self._write(self._rules[name], False)}" for name in self._outer(self._whole)
        ]
        return "\n".join([f"start: {self._write(RuleRefNode('root'), False)}", *rules, *self._terminals()])

    def _choose(self) -> set[str]:
        """Only a rule that repeats something is worth it."""
        whole: set[str] = set()
        for name in self._words:
            repeats = any(isinstance(n, RepetitionNode) and n.max_times != 1 for n in walk(self._rules[name]))
            whole |= {name} if repeats or whole.intersection(references(self._rules[name])) else set()
        self._first = self._first_characters() if whole else {}
        checks = 0
        while True:
            follow = self._followers(whole) if whole else {}
            used = [name for name in self._words if name in whole and self._terminal(name) in follow]
            if (checks := checks + len(used)) > MAX_CHECKS:
                return set()
            if not (greedy := {name for name in used if self._may_swallow(name, follow)}):
                return whole
            whole -= greedy

    def _may_swallow(self, name: str, follow: dict[str, set[str]]) -> bool:
        """Whether it has a text that begins with a whole lexeme and then a character that may follow that one."""
        ways = [f"({lexeme} & /(?s:.+)/) ({' | '.join(sorted(after))})" for lexeme, after in follow.items() if after]
        if not ways:
            return False
        overlap = f"start: OVERLAP\nOVERLAP: (({' | '.join(ways)}) /(?s:.*)/) & {self._terminal(name)}"
        return has_a_text("\n".join([overlap, *self._terminals()]))

    def _outer(self, whole: set[str]) -> list[str]:
        """The rules that the parser sees, when these are lexemes."""
        found = [] if "root" in whole else ["root"]
        for name in found:
            named = dict.fromkeys(references(self._rules[name]))
            found += [other for other in named if other in self._rules and other not in whole and other not in found]
        return found

    def _first_characters(self) -> dict[str, set[str]]:
        first: dict[str, set[str]] = defaultdict(set)
        while grown := {n: new for n, body in self._rules.items() if (new := starts(body, first)) != first[n]}:
            check_cancelled()
            first |= grown
        return first

    def _followers(self, whole: set[str]) -> dict[str, set[str]]:
        """For each lexeme, the characters that may come next."""
        follow: dict[str, set[str]] = defaultdict(set)
        after_rule: dict[str, set[str]] = {"root": set()}
        pending = {"root"}

        def visit(node: ASTNode, after: set[str]) -> None:
            if isinstance(node, LiteralNode | RegexNode):
                spelled = characters(node)
                for at, character in enumerate(spelled, 1):
                    follow[character] |= set(spelled[at : at + 1]) or after
            elif isinstance(node, RuleRefNode) and node.name in whole:
                follow[self._terminal(node.name)] |= after
            elif isinstance(node, RuleRefNode):
                if node.name in self._rules and not (node.name in after_rule and after <= after_rule[node.name]):
                    after_rule[node.name] = after_rule.get(node.name, set()) | after
                    pending.add(node.name)
            elif isinstance(node, RepetitionNode):
                visit(node.node, after | (starts(node, self._first) - {NOTHING} if node.max_times != 1 else set()))
            else:
                for part in reversed(node.children()):
                    visit(part, after)
                    if not isinstance(node, AlternativeNode):
                        after = followed_by(starts(part, self._first), after)

        while pending:
            check_cancelled()
            visit(self._rules[name := pending.pop()], after_rule[name])
        return follow

    def _terminal(self, name: str) -> str:
        return f"R{self._numbers[name]}"

    def _terminals(self) -> list[str]:
        return [f"{self._terminal(name)}: {self._write(self._rules[name], True)}" for name in self._words]

    def _write(self, node: ASTNode, is_inside_a_lexeme: bool) -> str:
        if isinstance(node, LiteralNode | RegexNode):
            if is_inside_a_lexeme and isinstance(node, LiteralNode):
                return '"' + "".join(character[1:-1] for character in characters(node)) + '"'
            return " ".join(characters(node)) or '""'
        if isinstance(node, RuleRefNode):
            if node.name in self._tokens:
                return self._tokens[node.name]
            is_terminal = is_inside_a_lexeme or node.name in self._whole
            return self._terminal(node.name) if is_terminal else f"r{self._numbers[node.name]}"
        parts = [self._write(part, is_inside_a_lexeme) for part in node.children()]
        if isinstance(node, RepetitionNode):
            most = "" if node.max_times is None else node.max_times
            return '""' if most == 0 else f"({parts[0]}){{{node.min_times},{most}}}"
        return f"({' | '.join(parts)})" if isinstance(node, AlternativeNode) else " ".join(parts) or '""'


def starts(node: ASTNode, first: dict[str, set[str]]) -> set[str]:
    """The characters with which it may begin, given those of each rule."""
    if isinstance(node, LiteralNode | RegexNode):
        return set(characters(node)[:1]) or {NOTHING}
    if isinstance(node, RuleRefNode):
        return first[node.name]
    if isinstance(node, RepetitionNode):
        return starts(node.node, first) | (set() if node.min_times else {NOTHING})
    if isinstance(node, AlternativeNode):
        return set().union(*(starts(part, first) for part in node.children()))
    found = {NOTHING}
    for part in node.children():
        found = followed_by(found, starts(part, first)) if NOTHING in found else found
    return found


def followed_by(first: set[str], then: set[str]) -> set[str]:
    return first - {NOTHING} | then if NOTHING in first else first
