"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import functools
import json
import re
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING

from edgespec.cancellation import check_cancelled
from edgespec.errors import SettingsError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_CHARACTERS = 1 << 24


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\x7f")


@functools.cache
def byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer  # an extra

    return LLTokenizer("byte")


def has_a_text(grammar: str) -> bool:
    """Whether a grammar that is one terminal matches any text but the empty one. True if that is too hard to tell."""
    from llguidance import LLMatcher

    check_cancelled()
    matcher = LLMatcher(byte_tokenizer(), grammar, log_level=0)
    mask = matcher.compute_logit_bias()
    return "NoExtension" not in matcher.get_error() if matcher.is_error() else any(mask[:256])


class Lark:
    """A terminal is a regular expression, which is read fast. A rule may also hold other rules and special tokens."""

    def __init__(self, specials: Mapping[str, int]) -> None:
        """llguidance knows the tokens in `specials` only by their ids."""
        self.specials = specials
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # by their first letter and their body
        self._by_key: dict[Hashable, str] = {}
        self._count = self._size = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def split(self, text: str) -> list[str]:
        """Plain texts, which may be empty, take turns with special tokens."""
        marks = sorted((mark for mark in self.specials if mark in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, marks))})", text) if marks else [text]

    def literal(self, text: str) -> str:
        """An expression for that text, in which a special token's spelling stands for the token."""
        parts = enumerate(self.split(text))
        return " ".join(f"<[{self.specials[part]}]>" if at % 2 else quoted(part) for at, part in parts if part)

    def rule(self, body: str) -> str:
        """Returns its name."""
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def name(self, letter: str = "r") -> str:
        """For a rule that is named before it is defined."""
        self._count += 1
        return f"{letter}{self._count}"

    def define(self, name: str, body: str) -> None:
        check_cancelled()
        self._lines.append(f"{name}: {body}")
        self._size += len(self._lines[-1])
        if self._size > MAX_CHARACTERS:
            limit = f"the limit of {MAX_CHARACTERS:,} characters"
            raise SettingsError(f"The grammar for these schemas is longer than {limit}. Send fewer, or simpler ones.")

    def once(self, key: Hashable, body: Callable[[], str]) -> str:
        """A rule whose body is made only the first time that its key is given."""
        if key not in self._by_key:
            self._by_key[key] = self.rule(body())
        return self._by_key[key]

    def _named(self, letter: str, body: str) -> str:
        if (letter, body) not in self._names:
            self._names[letter, body] = self.name(letter)
            self.define(self._names[letter, body], body)
        return self._names[letter, body]
