"""Renders a conversation with a model's own template, and says what form the reply will have.

It gives the tokens that llama-server gives; scripts/check_templates.py compares the two.
"""

import functools
import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from edgespec.chat import history, reasoning
from edgespec.chat.abilities import FIRST, SECOND, Abilities, said, with_reasoning
from edgespec.chat.calls.discovery import ToolSupport, discover
from edgespec.chat.escaping import Escaper, any_of
from edgespec.chat.jinja import Jinja, Json
from edgespec.chat.options import EFFORTS, NO_OPTIONS, ChatOptions
from edgespec.chat.reply_form import ReplyForm
from edgespec.chat.tools import Tool
from edgespec.errors import EdgespecError
from edgespec.message import Message


@dataclass(frozen=True)
class Rendered:
    """A prompt as text. If a message held a special token's text, `parts` tells the template's own apart."""

    text: str
    parts: list[str] | None  # plain text at even indices, the template's special tokens at odd ones
    hidden: frozenset[str] = frozenset()  # the spellings that must stay text
    form: ReplyForm | None = None


class ChatTemplate:
    def __init__(
        self,
        source: str,
        bos: str,
        eos: str,
        controls: Collection[str],
        added: Collection[str] = (),
        ends: Collection[str] = (),
    ) -> None:
        """`added` are the tokens that llama.cpp finds in any text, and `ends` those that end a reply."""
        self.source, self._abilities = source, Abilities(Jinja(source, bos, eos))
        self._specials, self._ends = {*controls, *added}, ends
        tags = [text for text in added if re.fullmatch(r"<.+>|\[.+\]", text)]
        reserved = [*controls, *(tag for tag in tags if "|" in tag)]
        self._reserved = any_of(reserved)
        self._structural = any_of([*reserved, *(t for t in tags if t in source or t in reasoning.VISIBLE_TOKENS)])

    @property
    def shows_messages(self) -> bool:
        return self._abilities.shows_messages

    @functools.cached_property
    def tool_support(self) -> ToolSupport:
        return discover(self._abilities, self._specials, self._ends)

    @functools.cached_property
    def marks(self) -> reasoning.Marks | None:
        named = (marks for marks in reasoning.KNOWN if marks.opening in self.source)
        known = (m for m in reasoning.KNOWN if m.opening in self._specials and m.closing in self._specials)
        if not (marks := next(named, None) or next(known, None)) or marks.after.strip():
            return marks
        # The space after the reasoning is the template's, where it shows any.
        reply = with_reasoning(said("assistant", SECOND), self._abilities.reasoning_key or "reasoning_content", FIRST)
        shown = self._abilities.attempt([said("user"), reply], add_generation_prompt=False)
        space = re.search(rf"{re.escape(marks.closing)}(\s*){SECOND}", shown)
        return marks._replace(after=space[1]) if space else marks

    @functools.cached_property
    def generation_prompt(self) -> str:
        """The end of a prompt, which the next turn's may spell differently."""
        return self._abilities.attempt([said("user", FIRST)]).rpartition(FIRST)[2]

    def render(self, messages: Sequence[Message], options: ChatOptions = NO_OPTIONS) -> Rendered:
        escaper, opened = Escaper(self._reserved, self._structural), self._abilities.left_open
        given = [escaper.message(reasoning.apart(m, opened) if m.role == "assistant" else m) for m in messages]
        tools, variables = list(map(escaper.tool, options.listed_tools)), escaper.value(self._variables(options))

        may_continue = options.continue_final_message is not False
        last = given[-1] if may_continue and given and given[-1].role == "assistant" else None
        if last and last.tool_calls:
            raise EdgespecError("`messages` end with a tool call. Add its result, as a message with the role tool.")
        if last and last.content:
            end = secrets.token_hex(16)
            given[-1] = replace(last, content=last.content + end)
            text, found, _ = self._fill(given, tools, variables | {"add_generation_prompt": False}).partition(end)
            text = text if found else self._fill(given[:-1], tools, variables) + last.content
            marks, is_thinking, may_think, begun = self.marks, False, False, escaper.unescape(last.content)
        else:
            text, begun = self._fill(given[:-1] if last else given, tools, variables), None
            is_thinking, marks = bool(opened := reasoning.left_open(text)), self.marks
            marks = marks if marks and (not opened or marks.opening == opened.opening) else opened
            if marks and last and last.reasoning_content:
                text += ("" if is_thinking else marks.opening + marks.padding) + last.reasoning_content
                is_thinking, begun = True, escaper.unescape(last.reasoning_content)
            if marks and is_thinking and options.wants_reasoning is False:
                text, is_thinking = text + marks.padding + marks.closing + marks.after, False
            may_think = bool(marks and not is_thinking and not text.rstrip().endswith(marks.closing))

        formats = self.tool_support.formats if tools else ()
        form = ReplyForm(options, marks, is_thinking, may_think, self._budget(options), begun, formats)
        parts = list(map(escaper.unescape, self._structural.split(text))) if escaper.hidden else None
        return Rendered(escaper.unescape(text), parts, frozenset(escaper.hidden), form)

    def _variables(self, options: ChatOptions) -> Json:
        variables: Json = {}
        if (wanted := options.wants_reasoning) is not None:
            variables |= {"enable_thinking": wanted, "thinking": wanted}
        if options.reasoning_effort not in (None, "none"):
            variables["reasoning_effort"] = options.reasoning_effort
        return variables | dict(options.chat_template_kwargs)

    def _budget(self, options: ChatOptions) -> int | None:
        if options.wants_reasoning is False:
            return 0
        if options.reasoning_budget is None and options.reasoning_effort and "reasoning_effort" not in self.source:
            return EFFORTS[options.reasoning_effort]
        return options.reasoning_budget

    def _fill(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Json) -> str:
        if not tools and not any(message.tool_calls for message in messages):
            return self._fill_fitted(messages, None, variables)
        support = self.tool_support
        messages = list(history.with_calls_shown(messages, support, self.marks))
        if not tools:
            return self._fill_fitted(messages, support, variables)
        if support.lists_tools:
            try:
                return self._fill_fitted(messages, support, variables | {"tools": [tool.as_json() for tool in tools]})
            except EdgespecError:
                pass  # some fail on a schema that lacks a description or a type
        return self._fill_fitted(history.with_tools_listed(messages, tools, support), support, variables)

    def _fill_fitted(self, messages: Sequence[Message], support: ToolSupport | None, variables: Json) -> str:
        fitted = history.with_roles_fitted(messages, self._abilities, support)
        return self._abilities.fill([history.for_template(m, self._abilities, support) for m in fitted], variables)
