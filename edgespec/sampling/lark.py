"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Hashable, Mapping


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    def __init__(self, specials: Mapping[str, int]) -> None:
        """llguidance knows the tokens in `specials` only by their ids."""
        self.specials, self._rules = specials, list[str]()
        self._named: dict[Hashable, str] = {}

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def literal(self, text: str) -> str:
        """An expression for that text, in which a special token's spelling stands for the token."""
        tokens = {mark: f"<[{token}]>" for mark, token in self.specials.items() if mark in text}
        marks = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
        parts = re.split(f"({marks})", text) if marks else [text]
        return " ".join(tokens.get(part) or quoted(part) for part in parts if part)

    def rule(self, body: str, prefix: str = "r") -> str:
        """Returns its name."""
        self._rules.append(f"{prefix}{len(self._rules)}: {body}")
        return f"{prefix}{len(self._rules) - 1}"

    def once(self, key: Hashable, body: Callable[[], str]) -> str:
        """The rule has its name before its body is made, so that it can refer to itself."""
        if key not in self._named:
            self._named[key] = name = f"v{len(self._named)}"
            made = body()
            self._rules.append(f"{name}: {made}")
        return self._named[key]
