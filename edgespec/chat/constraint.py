"""Holds a reply to its form: reasoning to its budget, an answer to its schema, and calls to their grammar.

reasoning   free until the budget is spent, when its closing is forced
answer      bound from its first token by a schema or a required call. Otherwise it is free until a trigger
"""

import bisect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

import numpy as np

from edgespec.chat.calls.grammar import CallGrammar
from edgespec.chat.reply_form import ReplyForm
from edgespec.errors import SettingsError
from edgespec.model import shared_length
from edgespec.sampling.grammar import GrammarError, answer_rule, grammar_of, lark_grammar
from edgespec.sampling.matcher import GrammarConstraint
from edgespec.sampling.sampler import Constraint, Mask
from edgespec.settings import Sampling

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class NoContinuationError(SettingsError):
    pass


class Words(Protocol):
    """What this needs of a vocabulary."""

    size: int

    @property
    def ends(self) -> list[int]: ...

    @property
    def for_grammars(self) -> "LLTokenizer": ...

    @property
    def special_in_grammars(self) -> dict[str, int]: ...

    def piece(self, token: int) -> bytes: ...

    def controls_in(self, texts: Iterable[str]) -> dict[int, bytes]: ...

    def encode_following(self, text: str) -> list[int]: ...


def constraint_of(sampling: Sampling, form: ReplyForm | None, words: Words) -> Constraint | None:
    """Raises an error for a schema, a grammar or a tool that cannot be used."""

    def token_of(spelling: str) -> int:
        if len(tokens := words.encode_following(spelling)) != 1:
            raise ValueError(f"{spelling} is not one token of this model")
        return tokens[0]

    grammar = grammar_of(sampling, token_of)
    if form and (tools := form.options.callable_tools):
        if sampling.grammar is not None:
            raise SettingsError("`grammar` and `tools` cannot both bind a reply. Leave one of them out.")
        lark = CallGrammar(words.special_in_grammars)
        ways = [lark.calls(format, tools, form.options.may_call_several) for format in form.formats]
        if sampling.json_schema is not None and not form.options.must_call:
            opening = lark.literal(form.marks.answer_opening if form.marks and form.begun is None else "")
            ways.append(f"{opening} {answer_rule(lark.lark, sampling)}")
        is_bound, grammar = (
            bool(grammar) or form.options.must_call,
            lark_grammar(lark.text(" | ".join(ways)), "schemas in `tools`"),
        )
    else:
        is_bound = bool(grammar)
    matcher = (
        GrammarConstraint(grammar, words.for_grammars, words.ends, sampling.grammar is not None) if grammar else None
    )
    has_budget = form and form.budget is not None and (form.is_thinking or form.may_think)
    return (
        ReplyConstraint(form, words, matcher, is_bound) if form and (matcher or has_budget or form.formats) else matcher
    )


class ReplyConstraint:
    """Serves one reply. What it allows depends only on the tokens that it is given."""

    def __init__(self, form: ReplyForm, words: Words, matcher: GrammarConstraint | None, is_bound: bool) -> None:
        self._form, self._words, self._matcher, self._is_bound = form, words, matcher, is_bound
        self._spelled, encode = words.controls_in(form.texts), words.encode_following
        self._reply: list[int] = []
        self._text, self._offsets = bytearray(), [0]  # where each token begins, and then where the last ends
        self._mask: Mask | None = None  # after that reply
        self._no_end = ~self._only(words.ends)
        self._lead_ins: dict[bytes, list[int] | None] = {}

        marks, is_fresh = form.marks, form.is_thinking or form.begun is None
        self._may_open = form.may_think_before_a_schema if is_bound else form.begun is None
        self._opening = encode(marks.opening) if marks else []
        self._closing = encode(marks.padding + marks.closing) if marks else []
        self._after = encode(marks.after) if marks else []
        self._answer_opening = encode(marks.answer_opening) if marks and is_fresh and not form.triggers else []
        self._begun = [] if is_fresh else encode(form.begun or "")
        self._triggers = [(trigger.encode(), format.is_bare) for trigger, format in form.triggers.items()]
        # Under tool_choice none, a call may not begin. A trigger of several tokens is barred only at the start.
        barred = [encode(trigger) for format in form.formats for trigger in format.triggers([""]) if not form.triggers]
        self._no_call = ~self._only([tokens[0] for tokens in barred if len(tokens) == 1]) if barred else None
        self._no_call_first = ~self._only([tokens[0] for tokens in barred if tokens[:1] != self._opening[:1]])
        if is_bound and self._begun and not self._accepts(self._begun):
            raise NoContinuationError(
                "`messages` end with an answer that the schema or the call cannot continue. Drop it."
            )
        self._mask = self._compute()

    def allowed(self, reply: list[int]) -> Mask | None:
        if reply != self._reply:
            self._follow(reply)
            try:
                self._mask = None if reply and not self._no_end[reply[-1]] else self._compute()
            except BaseException:
                self._follow([])
                self._mask = self._compute()
                raise
        return self._mask

    def _follow(self, reply: list[int]) -> None:
        shared = shared_length(self._reply, reply)
        del self._offsets[shared + 1 :], self._text[self._offsets[shared] :]
        for token in reply[shared:]:
            self._text += self._spelled.get(token) or self._words.piece(token)
            self._offsets.append(len(self._text))
        self._reply = reply

    def _compute(self) -> Mask | None:
        reply, marks, budget = self._reply, self._form.marks, self._form.budget
        if not marks or (start := self._start_of_reasoning(marks.opening.encode())) is None:
            return self._at_start() if self._is_bound else self._free(0)
        is_closed = (end := self._text.find(marks.closing.encode(), start)) >= 0
        answer = self._tokens_up_to(end + len(marks.closing.encode())) if is_closed else len(reply)
        beyond = -1 if budget is None else answer - self._tokens_up_to(start) - budget
        if not is_closed:
            if beyond >= 0:
                return self._only(self._closing[min(beyond, len(self._closing) - 1) :][:1])
            return self._no_end if self._is_bound else None
        if self._is_bound or beyond > 0:  # a model that was cut short may otherwise begin to reason again
            return self._after_lead(answer, self._after + self._answer_opening)
        return self._free(answer)

    def _start_of_reasoning(self, opening: bytes) -> int | None:
        """In the text."""
        if self._form.is_thinking:
            return 0
        start = self._text.find(opening, 0, len(opening) + 8) if self._may_open else -1
        return start + len(opening) if start >= 0 and not self._text[:start].strip() else None

    def _at_start(self) -> Mask | None:
        """Of a bound reply, which may still be spelling the opening of its reasoning."""
        length = len(self._reply)
        if not (self._may_open and length < len(self._opening) and self._reply == self._opening[:length]):
            return self._after_lead(0, self._answer_opening)
        mask = self._only([self._opening[length]])
        try:
            answer = self._after_lead(0, self._answer_opening)
        except GrammarError:
            if not length:
                raise
            return mask
        return mask if answer is None else mask | answer

    def _after_lead(self, start: int, lead: list[int]) -> Mask | None:
        """The tokens from `start` on must begin with `lead`."""
        written = self._reply[start:]
        if written[: len(lead)] != lead[: len(written)]:
            raise GrammarError("The reply has left its form.")
        if len(written) < len(lead):
            return self._only([lead[len(written)]])
        if self._is_bound and self._matcher:
            return self._matcher.allowed(self._begun + written[len(lead) :])
        return self._free(start + len(lead))

    def _free(self, start: int) -> Mask | None:
        """For an answer that begins with that token, and may turn into calls."""
        text, at = self._text, self._offsets[start]
        if self._no_call is not None:
            return self._no_call if text[at:].strip() else self._no_call_first
        first = len(text) - len(text[at:].lstrip()) if not self._begun else -1
        while self._matcher:
            found = [(text.find(t, at, first + len(t) if is_bare else len(text)), t) for t, is_bare in self._triggers]
            if not (hits := [hit for hit in found if hit[0] >= 0]):
                break
            at, trigger = min(hits)
            end = self._tokens_up_to(at + len(trigger))
            if (lead_in := self._lead_in(bytes(text[at : self._offsets[end]]))) is not None:
                return self._matcher.allowed(lead_in + self._reply[end:])
            at += len(trigger)
        return None

    def _lead_in(self, text: bytes) -> list[int] | None:
        """Tokens for a trigger and the rest of its last token. None if no call can begin so."""
        if text not in self._lead_ins:
            spelled = text.decode(errors="replace")
            ways = map(self._words.encode_following, (spelled, spelled.rstrip()))
            self._lead_ins[text] = next(filter(self._accepts, ways), None)
        return self._lead_ins[text]

    def _accepts(self, tokens: list[int]) -> bool:
        try:
            return self._matcher is not None and self._matcher.allowed(tokens) is not None
        except GrammarError:
            return False

    def _tokens_up_to(self, offset: int) -> int:
        """How many it takes to write the text up to there."""
        return bisect.bisect_left(self._offsets, offset)

    def _only(self, tokens: list[int]) -> Mask:
        mask: Mask = np.zeros(self._words.size, np.bool_)
        mask[tokens] = True
        return mask
