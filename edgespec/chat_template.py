"""Renders a conversation with a model's own Jinja template, so that what people typed stays text."""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edgespec.errors import EdgespecError


@dataclass(frozen=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True)
class Rendered:
    """A prompt as text. If a message held a control token's text, `parts` tells the template's own apart."""

    text: str
    parts: list[str] | None  # plain text at even indices, the template's control tokens at odd ones


def refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def to_json(value: object, indent: int | None = None, ensure_ascii: bool = False) -> str:
    """Jinja's own filter escapes for HTML, which templates written for Transformers do not expect."""
    return json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)


class ChatTemplate:
    def __init__(self, source: str, bos: str, eos: str, controls: Collection[str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = to_json
        environment.globals.update(
            bos_token=bos, eos_token=eos, raise_exception=refuse, strftime_now=datetime.now().strftime
        )
        # Transformers marks the assistant's text with this tag, for training. It renders its body.
        source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise EdgespecError(f"The model's chat template is not valid ({error}). Use --raw instead.") from error
        longest_first = sorted(controls, key=len, reverse=True)
        self._controls = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

    def render(self, messages: Sequence[Message]) -> Rendered:
        # A typed control token travels through the template as a mark that no message can contain.
        mark = secrets.token_hex(16)
        typed: list[str] = []

        def hide(match: re.Match[str]) -> str:
            typed.append(match[0])
            return f"\ue000{mark}{len(typed) - 1}\ue000"

        def restore(text: str) -> str:
            return re.sub(f"\ue000{mark}(\\d+)\ue000", lambda match: typed[int(match[1])], text)

        hidden = [{"role": message.role, "content": self._controls.sub(hide, message.content)} for message in messages]
        try:
            text = self._template.render(messages=hidden, add_generation_prompt=True)
        except Exception as error:  # a template is a program from the model's file, and may raise anything
            raise EdgespecError(
                f"The model's chat template refused this conversation ({error}). Change the messages, or use --raw."
            ) from error
        return Rendered(restore(text), [restore(part) for part in self._controls.split(text)] if typed else None)
