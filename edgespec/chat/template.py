"""Renders a conversation with a model's own template, and says what form the reply will have.

It gives the tokens that llama-server gives; scripts/check/templates.py compares the two. Three templates differ:
llama.cpp turns Apertus's reasoning off and trims Step 3.5's messages, and TranslateGemma needs language codes.
"""

import functools
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from edgespec.chat import history, reasoning
from edgespec.chat.abilities import Abilities
from edgespec.chat.calls.discovery import ToolSupport, discover
from edgespec.chat.escaping import Escaper, any_of
from edgespec.chat.image_places import ImagePlaces
from edgespec.chat.jinja import Jinja, Json
from edgespec.chat.mark_discovery import find_marks
from edgespec.chat.options import EFFORTS, NO_OPTIONS, ChatOptions
from edgespec.chat.reasoning import Marks
from edgespec.chat.reply_form import ReplyForm
from edgespec.chat.spelling import usual
from edgespec.chat.tool_listing import ToolListing
from edgespec.chat.tools import Tool
from edgespec.chat.unfinished import is_finished
from edgespec.errors import EdgespecError
from edgespec.image import Image
from edgespec.message import Message

# Laguna and Ling sometimes end a turn with these in ordinary tokens. Others that spell an end token mean the text.
SPELLED_ENDS = ("</assistant>", "<|role_end|>")


@dataclass(frozen=True)
class Rendered:
    """A prompt as text. If a message held a special token's text, `parts` tells the template's own apart."""

    text: str  # without the images
    parts: list[str] | None  # plain text at even indices, the template's special tokens at odd ones
    hidden: frozenset[str] = frozenset()  # the spellings that must stay text
    form: ReplyForm | None = None
    images: tuple[Image, ...] = ()  # in the order in which the template shows them
    stretches: tuple["Rendered", ...] = ()  # before, between and after the images, if there are any

    def around_images(self) -> list["Rendered"]:
        """One more than there are images. Any may be empty."""
        return list(self.stretches) or [self]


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
        self._reserved, self._listing = any_of(reserved), ToolListing(self._abilities)
        self._structural = any_of([*reserved, *(t for t in tags if t in source or t in reasoning.VISIBLE_TOKENS)])

    @property
    def shows_messages(self) -> bool:
        return self._abilities.shows_messages

    @functools.cached_property
    def tool_support(self) -> ToolSupport:
        return discover(self._abilities, self.marks, self._specials, self._ends)

    @functools.cached_property
    def marks(self) -> Marks:
        return find_marks(self._abilities, self._specials, self._ends)

    @property
    def generation_prompt(self) -> str:
        """The end of a prompt, which the next turn's may spell differently."""
        return self._abilities.generation_prompt

    def render(self, messages: Sequence[Message], options: ChatOptions = NO_OPTIONS) -> Rendered:
        if messages and messages[-1].images and is_continued(messages, options):
            raise EdgespecError("A reply cannot go on from a message with an image. Put the image in a user's message.")
        escaper, places = Escaper(self._reserved, self._structural), ImagePlaces(messages)
        text, form = self._spell(places.in_place(), options, escaper)
        if left_out := places.left_out_of(text):
            text, form = self._spell(places.moved(left_out), options, escaper)
        texts, images = places.split(text)
        stretches = tuple(self._unescaped(text, escaper) for text in texts) if images else ()
        return replace(self._unescaped("".join(texts), escaper), form=form, images=images, stretches=stretches)

    def _spell(self, messages: Sequence[Message], options: ChatOptions, escaper: Escaper) -> tuple[str, ReplyForm]:
        is_open = self._opens_reasoning
        given = [reasoning.apart(m, self.marks, is_open) if m.role == "assistant" else m for m in messages]
        last = given.pop() if is_continued(given, options) else None
        earlier, variables = list(map(escaper.message, given)), escaper.value(self._variables(options))

        def fill(*more: Message, **flags: bool) -> str:
            return self._fill([*earlier, *more], options.listed_tools, variables | flags, escaper)

        if last and last.content:
            end, begun = secrets.token_hex(16), escaper.message(last)
            text, found, _ = fill(replace(begun, content=begun.content + end), add_generation_prompt=False).partition(
                end
            )
            text = text if found else fill() + begun.content
            is_unsure = options.continue_final_message is None and is_finished(last.content) is None
            form = ReplyForm(
                options, self.marks, is_answering=self.marks.wraps_answer, begun=last.content, may_be_finished=is_unsure
            )
        else:
            text, form = self._open_turn(fill(), last.reasoning_content if last else "", options, escaper)

        formats = self.tool_support.formats if options.tools else ()
        form = replace(form, budget=self._budget(options), formats=formats, notices=tuple(self._notices(options)))
        return text, replace(form, spelled_end=next((end for end in SPELLED_ENDS if end in self._ends), ""))

    def _unescaped(self, text: str, escaper: Escaper) -> Rendered:
        parts = list(map(escaper.unescape, self._structural.split(text))) if escaper.hidden else None
        return Rendered(escaper.unescape(text), parts, frozenset(escaper.hidden))

    @functools.cached_property
    def _opens_reasoning(self) -> bool:
        return bool(reasoning.left_open(self.generation_prompt, self.marks))

    def _open_turn(self, text: str, thoughts: str, options: ChatOptions, escaper: Escaper) -> tuple[str, ReplyForm]:
        """For a prompt that ends before the answer. `thoughts` are the reasoning that is to be continued."""
        marks = (opened := reasoning.left_open(text, self.marks)) or self.marks
        is_thinking, begun = bool(opened), None
        if marks.opening and thoughts:
            shown = escaper.message(Message("assistant", thoughts)).content
            text += ("" if is_thinking else marks.opening + marks.padding) + shown
            is_thinking, begun = True, thoughts
        if is_thinking and options.wants_reasoning is False:
            return text + marks.padding + marks.closing + marks.after, ReplyForm(options, marks)
        is_answering = marks.wraps_answer and text.endswith(usual(marks.answer_opening))
        may_think = bool(marks.opening) and not (is_thinking or is_answering or reasoning.is_closed(text, marks))
        return text, ReplyForm(
            options, marks, is_thinking=is_thinking, may_think=may_think, is_answering=is_answering, begun=begun
        )

    def _notices(self, options: ChatOptions) -> Iterator[str]:
        if options.tools and self.tool_support.is_generic:
            yield (
                "The chat template has no tools, so they are described in the system prompt. "
                "Calls will be valid, but a model that was trained for tools chooses them better."
            )
        for tool in options.listed_tools:
            if self.tool_support.lists_tools and not self._listing.of(tool).is_whole:
                yield (
                    f"The chat template hides a part of the parameters of {tool.name} from the model. "
                    "Calls will be valid. Describe the parameters in the system prompt, so that it knows them."
                )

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

    def _fill(self, messages: list[Message], tools: Sequence[Tool], variables: Json, escaper: Escaper) -> str:
        is_new_turn = messages and messages[-1].role == "assistant" and variables.get("add_generation_prompt", True)
        if is_new_turn and not self._abilities.begins_turn_after_assistant:
            messages = [*messages, Message("user", " ")]
        if not tools and not any(message.tool_calls for message in messages):
            return self._fill_fitted(messages, None, variables)
        support = self.tool_support
        messages = list(history.with_calls_shown(messages, support, self.marks))
        if not tools:
            return self._fill_fitted(messages, support, variables)
        if support.lists_tools:
            listed = [escaper.tool(self._listing.of(tool).tool).as_json() for tool in tools]
            with suppress(EdgespecError):  # some fail on a schema that lacks a description or a type
                return self._fill_fitted(messages, support, variables | {"tools": listed})
        messages = history.with_tools_listed(messages, list(map(escaper.tool, tools)), support)
        return self._fill_fitted(messages, support, variables)

    def _fill_fitted(self, messages: Sequence[Message], support: ToolSupport | None, variables: Json) -> str:
        fitted = history.with_roles_fitted(messages, self._abilities, support)
        return self._abilities.fill([history.for_template(m, self._abilities, support) for m in fitted], variables)


def is_continued(messages: Sequence[Message], options: ChatOptions) -> bool:
    """Whether the reply goes on from the last message."""
    if not messages or (last := messages[-1]).role != "assistant" or options.continue_final_message is False:
        return False
    if last.tool_calls:
        raise EdgespecError("`messages` end with a tool call. Add its result, as a message with the role tool.")
    return bool(options.continue_final_message or not is_finished(last.content))
