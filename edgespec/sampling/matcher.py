"""Follows a reply through its grammar, and says which tokens may come next."""

from typing import TYPE_CHECKING

import numpy as np

from edgespec.model import shared_length
from edgespec.sampling.grammar import matchers, parser_limits, refusal
from edgespec.sampling.sampler import Mask

if TYPE_CHECKING:
    from llguidance import LLTokenizer

REMEMBERED = 64  # masks: those of one round's nodes
REASONS = {  # by a part of llguidance's message
    "NoExtension": "it leaves no way to go on, as when a rule can never end",
    "symbols.len()": "it has more than the limit of 65,000 rules and words",
}


class GrammarConstraint:
    """Serves one reply. What it allows depends only on the tokens that it is given, so rejected ones leave no trace."""

    def __init__(self, grammar: str, tokenizer: "LLTokenizer", ends: list[int], is_gbnf: bool = False) -> None:
        self._untouched = matchers()(tokenizer, grammar, log_level=0, limits=parser_limits(is_gbnf))
        self._matcher, self._ends, self._is_gbnf = self._untouched.deep_copy(), ends, is_gbnf
        self._consumed: list[int] | None = None  # None while the matcher is new
        self._masks: dict[tuple[int, ...], Mask | str] = {}  # a text is the reason why there is no mask
        self.allowed([])

    def allowed(self, reply: list[int]) -> Mask | None:
        if reply and reply[-1] in self._ends:
            return None
        if (key := tuple(reply)) not in self._masks:
            if len(self._masks) == REMEMBERED:
                del self._masks[next(iter(self._masks))]
            self._masks[key] = self._compute(reply)
        if isinstance(mask := self._masks[key], str):
            raise refusal("schema or grammar", mask)
        return mask

    def _compute(self, reply: list[int]) -> Mask | str:
        was_new, consumed = self._consumed is None, self._consumed or []
        if (shared := shared_length(consumed, reply)) < len(consumed):
            self._matcher.rollback(len(consumed) - shared)
        self._matcher.consume_tokens(reply[shared:])
        self._consumed = reply
        mask: Mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        if not self._matcher.is_error():
            # A rule such as !</think> also matches an end token, which would cut the grammar short.
            if self._is_gbnf and not self._matcher.is_accepting() and np.count_nonzero(mask) > len(self._ends):
                mask[self._ends] = False
            return mask
        # A matcher never recovers from an error. Rejected guesses also count towards its limits, so only the failure
        # of a new one says something about this reply.
        reason, self._matcher, self._consumed = self._matcher.get_error(), self._untouched.deep_copy(), None
        reason = next((plain for sign, plain in REASONS.items() if sign in reason), reason)
        return reason if was_new else self._compute(reply)
