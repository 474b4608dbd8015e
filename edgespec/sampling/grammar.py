"""Keeps a reply within a JSON schema or a GBNF grammar, through llguidance."""

import json
from typing import TYPE_CHECKING

import numpy as np

from edgespec.errors import EdgespecError
from edgespec.model import shared_length
from edgespec.sampling.sampler import Mask
from edgespec.settings import Sampling

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_SOURCE = 1 << 18  # characters
MAX_PARTS = 1000  # objects, or rules and groups. Each may hold the next, and llguidance overflows its stack near 2,000
REMEMBERED = 64  # masks: those of one round's nodes


def grammar_of(sampling: Sampling) -> str | None:
    """In llguidance's own form, and checked as far as that can be done without a vocabulary."""
    if sampling.json_schema is None and sampling.grammar is None:
        return None
    try:
        from llguidance import LLMatcher

        from edgespec.sampling.gbnf import to_lark
    except ImportError as error:
        raise EdgespecError("Schemas and grammars need llguidance. Install it: pip install llguidance") from error
    what = "JSON schema" if sampling.grammar is None else "grammar"
    try:
        source = json.dumps(sampling.json_schema, allow_nan=False) if sampling.grammar is None else sampling.grammar
        if len(source) > MAX_SOURCE:
            raise ValueError(f"it is longer than the limit of {MAX_SOURCE:,} characters")
        signs, parts = (["{"], "objects") if sampling.grammar is None else (["::=", "("], "rules and groups")
        if sum(map(source.count, signs)) > MAX_PARTS:
            raise ValueError(f"it has more than the limit of {MAX_PARTS:,} {parts}")
        if sampling.grammar is None:
            # With free white space a small model may write nothing else, and fewer tokens would be forced.
            layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            grammar = LLMatcher.grammar_from_json_schema(source, layout)  # type: ignore[arg-type]
        else:
            grammar = LLMatcher.grammar_from_lark(to_lark(source))
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    except Exception as error:  # the parser of GBNF raises plain ones
        failed, messages = True, [str(error) or type(error).__name__]
    if failed:
        raise refusal(what, messages[0])
    return grammar


def refusal(what: str, reason: str) -> EdgespecError:
    return EdgespecError(
        f"The {what} cannot be used: {reason.strip().splitlines()[0][:300]}. Correct it, or simplify it."
    )


class GrammarConstraint:
    """Serves one reply. What it allows depends only on the tokens that it is given, so rejected ones leave no trace."""

    def __init__(self, grammar: str, tokenizer: "LLTokenizer", ends: list[int]) -> None:
        from llguidance import LLMatcher

        self._matcher, self._ends = LLMatcher(tokenizer, grammar, log_level=0), ends
        self._consumed: list[int] = []
        self._masks: dict[tuple[int, ...], Mask] = {}
        self.allowed([])

    def allowed(self, reply: list[int]) -> Mask | None:
        if reply and reply[-1] in self._ends:
            return None
        if (key := tuple(reply)) not in self._masks:
            if len(self._masks) == REMEMBERED:
                del self._masks[next(iter(self._masks))]
            self._masks[key] = self._compute(reply)
        return self._masks[key]

    def _compute(self, reply: list[int]) -> Mask:
        shared = shared_length(self._consumed, reply)
        if shared < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - shared)
        self._matcher.consume_tokens(reply[shared:])
        self._consumed = reply
        mask: Mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        if self._matcher.is_error():
            raise refusal("schema or grammar", self._matcher.get_error())
        return mask
