"""Renders a conversation with a model's own Jinja template, so that what people typed stays text.

It gives the tokens that llama-server gives; scripts/check_templates.py compares the two.
"""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edgespec.chat import reasoning
from edgespec.chat.messages import Message
from edgespec.errors import EdgespecError

PROBE = "A message to find again"
# llama.cpp's defaults: a model reasons if it can, and earlier reasoning stays, which keeps the cache valid.
REASONING_SWITCHES = {
    **dict.fromkeys(("enable_thinking", "preserve_reasoning", "preserve_thinking"), True),
    **dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), False),
}


@dataclass(frozen=True)
class Rendered:
    """A prompt as text. If a message held a control token's text, `parts` tells the template's own apart."""

    text: str
    parts: list[str] | None  # plain text at even indices, the template's control tokens at odd ones


class Form(NamedTuple):
    """In which a template wants its messages."""

    content_in_parts: bool = False
    reasoning_field: bool = False

    def of(self, message: Message) -> dict[str, object]:
        content = [{"type": "text", "text": message.content}] if self.content_in_parts else message.content
        return {"role": message.role, "content": content} | ({"reasoning_content": ""} if self.reasoning_field else {})


class Blank(jinja2.Undefined):
    """llama.cpp's Jinja joins an undefined name to a text as an empty one."""

    def __add__(self, text: str) -> str:  # type: ignore[override]
        return text

    __radd__ = __add__  # type: ignore[assignment]


def refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def to_json(value: object, indent: int | None = None, ensure_ascii: bool = False) -> str:
    """Jinja's own filter escapes for HTML, which templates written for Transformers do not expect."""
    return json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)


def compile_template(source: str, bos: str, eos: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], undefined=Blank
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(REASONING_SWITCHES, bos_token=bos, eos_token=eos, raise_exception=refuse)
    # Transformers marks the assistant's text with this tag, for training. It renders its body.
    source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", source)
    try:
        return environment.from_string(source)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise EdgespecError(
            f"The chat template is not valid ({error}). Give another with --chat-template-file, or use --raw."
        ) from error


class ChatTemplate:
    def __init__(self, source: str, bos: str, eos: str, controls: Collection[str]) -> None:
        self._template = compile_template(source, bos, eos)
        longest_first = sorted(controls, key=len, reverse=True)
        self._controls = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")
        # What a template can do is found out by trying, as in llama.cpp.
        exchange = [Message("user", PROBE), Message("assistant", "!"), Message("user", PROBE)]
        forms = Form(), Form(content_in_parts=True), Form(reasoning_field=True)
        self._form = next((form for form in forms if self._shows_probe(exchange, form)), forms[0])
        self._has_system_role = self._shows_probe([Message("system", PROBE), Message("user", "?")], self._form)

    @property
    def shows_messages(self) -> bool:
        return self._shows_probe([Message("user", PROBE)], self._form)

    def render(self, messages: Sequence[Message]) -> Rendered:
        # A typed control token travels through the template as a mark that no message can contain.
        mark = secrets.token_hex(16)
        typed: list[str] = []

        def hide(match: re.Match[str]) -> str:
            typed.append(match[0])
            return f"\ue000{mark}{len(typed) - 1}\ue000"

        def restore(text: str) -> str:
            return re.sub(f"\ue000{mark}(\\d+)\ue000", lambda match: typed[int(match[1])], text)

        hidden = [Message(m.role, self._controls.sub(hide, reasoning.as_history(m.role, m.content))) for m in messages]
        if len(hidden) > 1 and hidden[0].role == "system" and not self._has_system_role:
            hidden[:2] = [Message(hidden[1].role, f"{hidden[0].content}\n{hidden[1].content}")]
        try:
            text = self._fill(hidden, self._form)
        except Exception as error:  # a template is a program from the model's file, and may raise anything
            raise EdgespecError(
                f"The chat template refused this conversation ({error}). Change the messages, or use --raw."
            ) from error
        return Rendered(restore(text), [restore(part) for part in self._controls.split(text)] if typed else None)

    def _fill(self, messages: Sequence[Message], form: Form) -> str:
        today = datetime.now()
        dates = {"strftime_now": today.strftime, "date_string": f"{today:%d %b %Y}", "datetime": f"{today:%b %d %Y}"}
        return self._template.render(dates, messages=list(map(form.of, messages)), add_generation_prompt=True)

    def _shows_probe(self, messages: Sequence[Message], form: Form) -> bool:
        try:
            return PROBE in self._fill(messages, form)
        except Exception:
            return False
