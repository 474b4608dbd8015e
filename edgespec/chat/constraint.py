"""Holds a reply to its form: reasoning to its budget, an answer to its schema, and calls to their grammar.

reasoning   free until the budget is spent, when its closing is forced. A call inside it is bound to the call's end
answer      bound from its first token by a schema or a required call. Otherwise it is free until a call begins
"""

import codecs
import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from edgespec.chat.calls.grammar import CallGrammar
from edgespec.chat.calls.heads import binding_heads
from edgespec.chat.reply_form import ReplyForm
from edgespec.chat.sections import Part, Place, Sections
from edgespec.chat.spelling import HOLES, TAG, has_holes, usual, variants
from edgespec.errors import SettingsError
from edgespec.model import shared_length
from edgespec.sampling.grammar import GrammarError, grammar_of, lark_grammar
from edgespec.sampling.matcher import GrammarConstraint
from edgespec.sampling.sampler import Constraint, Mask
from edgespec.settings import Sampling

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Tokens = tuple[int, ...]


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

    answer = calls = None
    if grammar := grammar_of(sampling, token_of):
        answer = GrammarConstraint(grammar, words.for_grammars, words.ends, sampling.grammar is not None)
    if form and (tools := form.options.callable_tools):
        if sampling.grammar is not None:
            raise SettingsError("`grammar` and `tools` cannot both bind a reply. Leave one of them out.")
        text = CallGrammar(words.special_in_grammars, form.formats).text(tools, form.options.may_call_several)
        calls = GrammarConstraint(lark_grammar(text, "schemas in `tools`"), words.for_grammars, words.ends)
    has_budget = form and form.budget is not None and (form.is_thinking or form.may_think)
    return ReplyConstraint(form, words, answer, calls) if form and (answer or has_budget or form.formats) else answer


class Way(NamedTuple):
    """In which a bound reply may go on: some fixed tokens, and then a grammar. Without one it is free after them."""

    lead: Tokens
    grammar: GrammarConstraint | None = None
    start: int = 0  # the first token of the reply that the grammar reads
    before: Tokens = ()  # that it reads before those
    is_last: bool = False  # the reply ends after the lead

    @property
    def is_free(self) -> bool:
        return not (self.lead or self.grammar or self.is_last)


class State(NamedTuple):
    """After some tokens of a reply."""

    place: Place
    ways: tuple[Way, ...]  # none while the reply is free
    length: int  # of the text
    undecoded: bytes = b""  # the start of a character
    thoughts: int = 0  # tokens of reasoning
    has_called: bool = False  # from inside the reasoning


class ReplyConstraint:
    """Serves one reply. What it allows depends only on the tokens that it is given."""

    def __init__(
        self, form: ReplyForm, words: Words, answer: GrammarConstraint | None, calls: GrammarConstraint | None
    ) -> None:
        self._form, self._marks, self._words, self._answer, self._calls = form, form.marks, words, answer, calls
        self._is_bound = bool(answer) or form.options.must_call
        self._spelled = words.controls_in(form.texts)
        self._encode = functools.cache(lambda text: tuple(words.encode_following(text)))
        self._sections = Sections(form, binding_heads(form.formats, form.tool_names), self._is_bound)
        # Under tool_choice none, a model that marks its answers is led to one.
        self._is_led = self._is_bound or bool(form.formats and not calls and form.marks.wraps_answer)
        self._no_end = ~self._only(words.ends)
        self._reply: list[int] = []
        self._text = form.begun or ""
        self._states = [State(self._sections.beginning, self._first_ways(), len(self._text))]
        self._states[0] = self._within_budget(self._states[0])
        self._mask = self._compute()  # after that reply

    def allowed(self, reply: list[int]) -> Mask | None:
        if reply and not self._no_end[reply[-1]]:
            return None
        if reply != self._reply:
            try:
                self._follow(reply)
                self._mask = self._compute()
            except BaseException:
                self._follow([])
                self._mask = self._compute()
                raise
        return self._mask

    def _follow(self, reply: list[int]) -> None:
        shared = shared_length(self._reply, reply)
        del self._states[shared + 1 :]
        self._reply, self._text = reply[:shared], self._text[: self._states[-1].length]
        for token in reply[shared:]:
            self._states.append(self._after(self._states[-1], token))

    def _after(self, state: State, token: int) -> State:
        """It adds the token to the reply."""
        ways = tuple(later for way in state.ways for later in self._ways_after(way, token, len(state.ways) == 1))
        if state.ways and not ways:
            raise GrammarError("The reply has left its form.")
        data = state.undecoded + (self._spelled.get(token) or self._words.piece(token))
        text, used = codecs.utf_8_decode(data, "replace")
        self._reply.append(token)
        self._text += text
        is_thinking, end = state.place.part is Part.REASONING, len(self._text)
        state = state._replace(ways=ways, length=end, undecoded=data[used:], thoughts=state.thoughts + is_thinking)
        if is_thinking and ways and ways[0].grammar and self._may_end(ways[0]):
            state = state._replace(place=state.place._replace(start=end, at=end), ways=(), has_called=True)
        elif not ways or any(way.is_free for way in ways):
            state = self._after_marks(state._replace(ways=()))
        return self._within_budget(state)

    def _ways_after(self, way: Way, token: int, is_only: bool) -> list[Way]:
        if way.lead:
            return [way._replace(lead=way.lead[1:], start=len(self._reply) + 1)] if token == way.lead[0] else []
        closing = self._closing_of_answer(way)
        ways = [Way(closing[1:], is_last=True)] if closing and token == closing[0] and self._may_end(way) else []
        # A grammar that is alone refuses a wrong token itself, and says why.
        return ways + [way] * bool((is_only and not ways and way.grammar) or self._by_grammar(way)[token])

    def _after_marks(self, state: State) -> State:
        """Follows the free text, as far as a sign that binds the reply again."""
        place, text = state.place, self._text
        while (found := self._sections.find(text, place)).sign:
            if found.sign.format:
                way = Way((), self._calls, len(self._reply), tuple(self._words.encode_following(text[found.at :])))
                if not state.undecoded and self._accepts(way):
                    return state._replace(place=place, ways=(way,))
                place = place._replace(at=found.at + 1)
                continue
            ends_with_call = state.has_called and not text[place.start : found.at].strip()
            was_thinking, place = place.part is Part.REASONING, found.place_after()
            is_spent = self._form.budget is not None and state.thoughts > self._form.budget
            # A model that was cut short may otherwise begin to reason again.
            if was_thinking and place.part is not Part.REASONING and (self._is_led or is_spent):
                after = self._marks.after if text[found.at : found.end] != self._marks.after.strip() else ""
                after = after.removeprefix(text[found.end :])  # the mark's last token may have some of it
                may_think = bool(self._marks.after.strip()) and not is_spent  # in another message
                ways = self._ways_to_answer(after, place.part is Part.ANSWER, may_think)
                ways += (Way((), is_last=True), Way(self._encode(after), is_last=True)) * ends_with_call
                return state._replace(place=place, ways=() if any(way.is_free for way in ways) else ways)
        return state._replace(place=place._replace(at=found.at))

    def _within_budget(self, state: State) -> State:
        budget, marks = self._form.budget, state.place.marks
        if state.ways or state.place.part is not Part.REASONING or budget is None or state.thoughts < budget:
            return state
        return state._replace(ways=(Way(self._encode(marks.padding + marks.closing)),))

    def _first_ways(self) -> tuple[Way, ...]:
        form = self._form
        if form.is_thinking or not (self._is_led if form.begun is None else self._is_bound):
            return ()
        if form.begun is None:
            ways = self._ways_to_answer("", form.is_answering, form.may_think_before_a_schema)
            return () if any(way.is_free for way in ways) else ways
        if form.options.must_call or not self._accepts(way := Way((), self._answer, 0, self._encode(form.begun))):
            raise NoContinuationError(
                "`messages` end with an answer that the schema or the call cannot continue. Drop it."
            )
        return (way,)

    def _ways_to_answer(self, after: str, is_open: bool, may_think: bool) -> tuple[Way, ...]:
        """Or to calls. They begin with the text `after`, unless the answer `is_open` already."""
        marks, start = self._marks, len(self._reply)
        lead = () if is_open else self._encode(after)
        openings = [""] if is_open else [text for text in variants(marks.answer_opening) if not has_holes(text)]
        ways = [Way(lead + self._encode(marks.opening))] if may_think and not is_open else []
        if not self._form.options.must_call:
            ways += [Way(lead + self._encode(text), self._answer, start) for text in openings]
        if self._calls:
            ways.append(Way(lead, self._calls, start))
        if self._calls and marks.wraps_answer and marks.answer_closing:  # an empty answer may stand before the calls
            empty = self._encode(openings[0] + marks.answer_closing + marks.after)
            ways.append(Way(lead + empty, self._calls))
        return tuple(ways)

    def _compute(self) -> Mask | None:
        state = self._states[-1]
        if state.ways:
            return functools.reduce(np.logical_or, map(self._mask_of, state.ways))
        if state.place.part is Part.REASONING:
            return self._no_end if self._is_bound and not state.has_called else None
        is_spent = self._form.budget is not None and state.thoughts > self._form.budget
        barred = self._no_call[bool(self._text[state.place.start :].strip())] + self._no_reasoning * is_spent
        return ~self._only(barred) if barred else None

    def _mask_of(self, way: Way) -> Mask:
        if way.lead:
            return self._only(way.lead[:1])
        closing = self._closing_of_answer(way)
        return (
            self._by_grammar(way) | self._only(closing[:1]) if closing and self._may_end(way) else self._by_grammar(way)
        )

    def _by_grammar(self, way: Way) -> Mask:
        mask = way.grammar.allowed([*way.before, *self._reply[way.start :]]) if way.grammar else None
        return ~self._no_end if mask is None else mask

    def _closing_of_answer(self, way: Way) -> Tokens:
        """A model that is used to ending with it would otherwise go on, as with more digits."""
        is_answer = way.grammar is not None and way.grammar is self._answer and self._marks.wraps_answer
        return self._encode(self._marks.answer_closing) if is_answer else ()

    def _may_end(self, way: Way) -> bool:
        return bool(self._by_grammar(way)[self._words.ends].any())

    def _accepts(self, way: Way) -> bool:
        try:
            self._by_grammar(way)
        except GrammarError:
            return False
        return True

    @functools.cached_property
    def _no_call(self) -> tuple[Tokens, Tokens]:
        """What tool_choice none bars before any text of an answer, and later: then only a tag that is one token."""
        if self._calls or not self._form.formats:
            return (), ()
        openings = [re.sub(f"[{''.join(HOLES)}]", "", text).strip() for text in variants(self._form.formats[0].opening)]
        own = "\0".join(self._marks.texts)
        tags = [next((tag for tag in re.findall(TAG, opening) if tag not in own), "") for opening in openings]
        later = tuple(tokens[0] for tag in tags if len(tokens := self._encode(tag)) == 1)
        needed = self._encode(self._marks.opening)[:1] + self._encode(usual(self._marks.answer_opening))[:1]
        return later + tuple(t for opening in openings for t in self._encode(opening)[:1] if t not in needed), later

    @functools.cached_property
    def _no_reasoning(self) -> Tokens:
        """The token that would begin it again, where nothing else begins with that."""
        tag = re.match(TAG, self._marks.opening)
        tokens = self._encode(tag[0]) if tag and "|" in tag[0] and not self._marks.answer_opening else ()
        return tokens if len(tokens) == 1 else ()

    def _only(self, tokens: Iterable[int]) -> Mask:
        mask: Mask = np.zeros(self._words.size, np.bool_)
        mask[list(tokens)] = True
        return mask
