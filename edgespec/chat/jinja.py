"""Runs a chat template as Transformers and llama.cpp do."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from edgespec.errors import EdgespecError

Json = dict[str, Any]
# llama.cpp's defaults: a model reasons if it can, and earlier reasoning stays, which keeps the cache valid.
REASONING_SWITCHES = {
    **dict.fromkeys(("enable_thinking", "preserve_reasoning", "preserve_thinking"), True),
    **dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), False),
}


class Blank(jinja2.Undefined):
    """llama.cpp's Jinja joins an undefined name to a text as an empty one."""

    def __add__(self, text: str) -> str:  # type: ignore[override]
        return text

    __radd__ = __add__  # type: ignore[assignment]


def refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def to_json(
    value: object,
    indent: int | None = None,
    ensure_ascii: bool = False,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML, which templates written for Transformers do not expect."""
    return json.dumps(
        value, indent=indent, ensure_ascii=ensure_ascii, separators=separators, sort_keys=sort_keys, default=list
    )


class Jinja:
    def __init__(self, source: str, bos: str, eos: str) -> None:
        self.source = source
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], undefined=Blank
        )
        environment.filters["tojson"] = to_json
        environment.globals.update(REASONING_SWITCHES, bos_token=bos, eos_token=eos, raise_exception=refuse)
        # Transformers marks the assistant's text with this tag, for training. It renders its body.
        source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", source)
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise EdgespecError(
                f"The chat template is not valid ({error}). Give another with --chat-template-file, or use --raw."
            ) from error

    def fill(self, messages: Sequence[Json], variables: Mapping[str, object]) -> str:
        today = datetime.now()
        dates = {"strftime_now": today.strftime, "date_string": f"{today:%d %b %Y}", "datetime": f"{today:%b %d %Y}"}
        given = json.loads(json.dumps({**variables, "messages": messages}))  # a copy, which the template may change
        try:
            return self._template.render(dates | {"add_generation_prompt": True} | given)
        except Exception as error:  # a template is a program from the model's file, and may raise anything
            raise EdgespecError(
                f"The chat template refused this conversation ({error}). Change the messages."
            ) from error
