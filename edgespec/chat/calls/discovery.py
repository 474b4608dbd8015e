"""Finds out how a template handles tools, by having it render sample calls. Nothing depends on a model's name."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from edgespec.chat import reasoning
from edgespec.chat.abilities import FIRST, SECOND, Abilities, common_start, said, with_reasoning
from edgespec.chat.calls.format import JSON_LIST, PYTHON_LIST, TAGGED_JSON, CallFormat, with_strays
from edgespec.chat.calls.notation import CDATA_OPEN, TYPE, Notation, Pairs
from edgespec.chat.calls.parser import read_calls
from edgespec.chat.jinja import Json
from edgespec.chat.reasoning import Marks
from edgespec.chat.spelling import ID, INDEX, WORD, either, usual
from edgespec.chat.tools import Tool

NAMES, IDS = ("probe_one", "probe_two", "probe_six"), ("idone1111", "idtwo2222", "idsix6666")
TYPES = {"key_a": "string", "key_b": "integer", "key_c": "string", "key_d": "array"}
PROPERTIES = {key: {"type": kind, "description": "A key", "items": {"type": "string"}} for key, kind in TYPES.items()}
TOOLS = [Tool(name, "A tool", {"type": "object", "properties": PROPERTIES, "required": []}) for name in NAMES]
SAMPLE = {"key_a": "text_a", "key_b": 987654, "key_c": "text_c"}
NESTED = {"key_b": 1, "key_d": ["text_d", "text_e"]}
INDENTED = re.compile(r'(.*){\s+"key_a".*"text_c"\s+}(.*)', re.DOTALL)  # JSON with a line for each key
AWKWARD = "text_'\\_a"


@dataclass(frozen=True)
class ToolSupport:
    """What the template does not do is written into the messages."""

    formats: tuple[CallFormat, ...]  # in which the model may call; earlier calls are written in the first
    lists_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False
    is_generic: bool = False  # nothing suggests that the model was trained for tools
    wants_text: bool = False  # arguments as JSON, and not as a dictionary
    unescaped_quote: str = ""  # that it puts around a string without escaping it inside
    shows_calls_after_content: bool = True
    takes_content_and_reasoning: bool = True  # both, in a message with calls
    takes_user_after_result: bool = True


def call_for_template(id: str, name: str, arguments: Json, as_text: bool) -> Json:
    written = json.dumps(arguments, ensure_ascii=False) if as_text else arguments
    return {"id": id, "type": "function", "function": {"name": name, "arguments": written}}


def discover(abilities: Abilities, marks: Marks, specials: Collection[str], ends: Collection[str]) -> ToolSupport:
    """`specials` are the vocabulary's special tokens, and `ends` those of them that end a reply."""
    samples = Samples(abilities, marks, ends)
    listing = samples.render([said("user")], is_prompt=True)
    lists_tools, renders_calls = all(name in listing for name in NAMES), False
    for samples.as_text in (False, True):
        renders_calls |= NAMES[0] in samples.reply([SAMPLE])
        if format := samples.checked_format():
            return samples.support(format, lists_tools)
    if "<tool_call>" in listing and "</tool_call>" in listing:
        format = TAGGED_JSON
    elif "<|tool_call|>" in abilities.source:
        format = JSON_LIST
    elif "<|tool_call_start|>" in specials:
        format = PYTHON_LIST
    shows_results = SECOND in samples.render([said("user"), said("assistant"), samples.result()], is_prompt=True)
    if format and not renders_calls:
        return ToolSupport(with_strays(format), lists_tools, shows_results=shows_results)
    return ToolSupport(with_strays(TAGGED_JSON), is_generic=format != TAGGED_JSON and "<tool_call>" not in specials)


class Samples:
    def __init__(self, abilities: Abilities, marks: Marks, ends: Collection[str]) -> None:
        self._abilities, self._marks, self._ends = abilities, marks, ends
        self.as_text = False
        self._answer_opening = usual(marks.answer_opening)

    def render(self, messages: Sequence[Json], is_prompt: bool = False) -> str:
        tools = [tool.as_json() for tool in TOOLS]
        return self._abilities.attempt(messages, tools=tools, add_generation_prompt=is_prompt)

    def calling(self, calls: Sequence[Json], content: str = "") -> Json:
        made = [call_for_template(IDS[i], NAMES[i], arguments, self.as_text) for i, arguments in enumerate(calls)]
        return said("assistant", content) | {"tool_calls": made}

    def result(self) -> Json:
        return said("tool", SECOND) | {"tool_call_id": IDS[0], "name": NAMES[0]}

    def reply(self, calls: Sequence[Json], content: str = "") -> str:
        """What the model would write: the assistant's turn, less what a turn without calls also has around it."""
        before, _, after = self.render([said("user"), said("assistant", FIRST)]).rpartition(FIRST)
        before, own = before.removesuffix(self._answer_opening), self._marks
        text = self.render([said("user"), self.calling(calls, content)])
        start = common_start(before, text)
        text = text[len(start if start == before else re.sub(r"[<\[][^<>\[\]]*\Z", "", start)) :]
        for marks in (own, *reasoning.KNOWN) if own.opening else reasoning.KNOWN:  # empty ones
            text = re.sub(rf"\A\s*({re.escape(marks.opening)})?\s*{re.escape(marks.closing)}\s*", "", text)
        if own.answer_closing and own.wraps_answer:
            text = text.removeprefix(self._answer_opening + own.answer_closing).removeprefix(own.after)
            after = after if text.endswith(after) else after.removeprefix(own.answer_closing)
        end = common_start(after[::-1], text[::-1])[::-1]
        text = text.removesuffix(end if end == after else re.sub(r"\A[^<\[]*", "", end))
        last = text.rfind(NAMES[len(calls) - 1])
        return text[: min((at for mark in self._ends if (at := text.find(mark, last)) >= 0), default=None)].rstrip()

    def checked_format(self) -> CallFormat | None:
        """Only if the parser then reads other samples right."""
        try:
            format = self._format()
        except ValueError:
            return None
        samples: list[list[Json]] = [[SAMPLE], [NESTED], [{}], [NESTED, {}, SAMPLE]]
        for calls in samples if format.between else samples[:-1]:
            if read_calls(self.reply(calls), format, TOOLS) != list(zip(NAMES, calls, strict=False)):
                return None
        return format

    def support(self, format: CallFormat, lists_tools: bool) -> ToolSupport:
        loop = [said("user"), self.calling([SAMPLE]), self.result()]
        key = self._abilities.reasoning_key or "reasoning_content"
        quote = re.search(f"([\"']){re.escape(AWKWARD)}", self.reply([{"key_a": AWKWARD}]))
        # The model may end the reply as it ends one without calls.
        own = self._marks
        endings = (own.answer_closing, *own.headers) if own.answer_closing and own.wraps_answer else ()
        format = replace(format, closing=format.closing + "".join(either("", text) for text in endings[:2]))
        return ToolSupport(
            with_strays(format),
            lists_tools,
            shows_calls=True,
            shows_results=SECOND in self.render(loop, is_prompt=True),
            wants_text=self.as_text,
            unescaped_quote=quote[1] if quote and format.notation.is_python else "",
            shows_calls_after_content=NAMES[0] in self.reply([SAMPLE], FIRST),
            takes_content_and_reasoning=bool(
                self.render([said("user"), with_reasoning(self.calling([SAMPLE], FIRST), key, SECOND)])
            ),
            takes_user_after_result=bool(self.render([*loop, said("user")], is_prompt=True)),
        )

    def _format(self) -> CallFormat:
        """Raises ValueError where a sample does not have the parts that it should."""
        one = with_holes(self.reply([SAMPLE]))
        opening, rest = one.split(NAMES[0])
        format = self._arguments(rest)
        body, tail = rest.removesuffix(format.call_end), format.call_end
        with_content = self.reply([SAMPLE], FIRST).partition(FIRST)[2]
        format = replace(format, opening=opening, gap=with_content[: len(with_content) - len(with_content.lstrip())])
        three = re.split("|".join(NAMES), with_holes(self.reply([SAMPLE] * 3)))
        if len(three) != 4 or len(three[1]) != len(three[2]):
            return format
        # What differs from one call to the next is its number.
        second = "".join(a if a == b else INDEX for a, b in zip(three[1], three[2], strict=True))
        between = second[len(body) :]
        shared = common_start(between, tail)
        call_end = up_to_a_mark(shared.rpartition(prefix)[0] if (prefix := format.notation.element_prefix) else shared)
        closing = tail.removeprefix(call_end)
        after_name, pairs = second[: len(format.after_name)], format.pairs
        if pairs:
            head = after_name[: len(common_start(pairs.nothing, format.after_name))]  # which may have the number too
            pairs = replace(pairs, nothing=head + pairs.nothing[len(head) :].removesuffix(closing))
        return replace(
            format,
            opening=numbered(opening, between, self._abilities.generation_prompt),
            after_name=after_name,
            call_end=call_end,
            between=between.removeprefix(call_end),
            closing=closing,
            pairs=pairs,
        )

    def _arguments(self, rest: str) -> CallFormat:
        """From all that follows the name of a lone call."""
        if prefix := "".join(re.findall("text_a(.+)</key_a>", rest)):
            notation = Notation(element_prefix=prefix)
            after_name, end = rest.split(notation.write(SAMPLE))
            return CallFormat("", after_name, end, None, notation=notation)
        first, string_open, to_second, value_open, to_third, _, tail = re.split(
            "|".join(str(word) for pair in SAMPLE.items() for word in pair), rest
        )
        if re.fullmatch(r'\s*"', string_open.removeprefix('":')) and (indented := INDENTED.fullmatch(rest)):
            return CallFormat("", indented[1], indented[2], None)
        delimited = Notation(to_third, value_open, delimiter=string_open.removeprefix(value_open))
        for notation in (Notation(), Notation(",", ":"), delimited):
            after_name, found, end = rest.partition(notation.write(SAMPLE))
            if found:
                return CallFormat("", after_name, end, None, notation=notation)
        after_value = with_holes(self.reply([{"key_b": 987654}])).partition("987654")[2]
        value_close = up_to_a_mark(common_start(to_third, after_value))
        string_close = up_to_a_mark(common_start(to_second, tail))
        nothing = with_holes(self.reply([{}])).partition(NAMES[0])[2]
        nested = self.reply([NESTED])
        if "number" in value_open and value_open.replace("number", "array") in nested:
            value_open = value_open.replace("number", TYPE)
        pairs = Pairs(to_third.removeprefix(value_close), value_open, value_close, nothing)
        if string_close:
            has_cdata = CDATA_OPEN in self.reply([{"key_a": "a < b"}])
            pairs = replace(pairs, string_open=string_open, string_close=string_close, has_cdata=has_cdata)
        notation = Notation(is_python=not string_close or "'text_d'" in nested)
        return CallFormat("", first, after_value.removeprefix(value_close), None, notation=notation, pairs=pairs)


def with_holes(text: str) -> str:
    """A call may name its tool twice, first as the recipient of its message."""
    for name in NAMES:
        text = text.replace(name, WORD, 1) if text.count(name) == 2 else text
    return re.sub("|".join(IDS), ID, text)


def numbered(opening: str, between: str, prompt: str) -> str:
    """With a hole for the call's number. Where the `prompt` has the sign that begins each call, it may come again."""
    if not opening and between and prompt.endswith(between):
        return either("", between)
    return INDEX.join(opening.rsplit("0", 1)) if INDEX in between else opening


def up_to_a_mark(text: str) -> str:
    """Cuts it after the last sign that closes something."""
    return re.sub(r"[^>})\]]*\Z", "", text)
