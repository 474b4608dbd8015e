"""Runs a chat template as Transformers and llama.cpp do."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from edgespec.cancellation import check_cancelled
from edgespec.errors import EdgespecError

Json = dict[str, Any]
# llama.cpp's defaults: a model reasons if it can, and earlier reasoning stays, which keeps the cache valid.
REASONING_SWITCHES = {
    **dict.fromkeys(("enable_thinking", "preserve_reasoning", "preserve_thinking"), True),
    **dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), False),
}
# A template may take this many turns of loops and calls, and more for each character that it is given.
MAX_STEPS, STEPS_PER_CHARACTER = 100_000, 20
steps_left = ContextVar("steps_left", default=MAX_STEPS)


def spend(steps: int) -> None:
    check_cancelled()
    steps_left.set(left := steps_left.get() - steps)
    if left < 0:
        raise jinja2.TemplateError("it takes more steps than the limit")


@jinja2.pass_context  # or Jinja would call it while it compiles
def counted(_: Context, items: Iterable[object]) -> list[object]:
    spend(len(listed := list(items)))
    return listed


@jinja2.pass_context
def bounded(_: Context, value: object) -> object:
    """A variable may double at each turn of a loop."""
    if isinstance(value, str | list) and len(value) > steps_left.get():
        spend(len(value))
    return value


class Metered(SandboxedEnvironment):
    """Ends a template that would run for ever, or fill the memory."""

    intercepted_binops = frozenset(("*", "**"))

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:  # noqa: ANN401
        spend(1)
        return super().call(context, function, *arguments, **named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:  # noqa: ANN401
        for one, count in ((left, right), (right, left)):
            if isinstance(count, int) and (isinstance(one, str | list) or operator == "**"):
                spend(max(0, count) * (len(one) if isinstance(one, str | list) else 1))
        return super().call_binop(context, operator, left, right)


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
        environment = Metered(  # the optimiser takes longer than all the renderings that it would speed up
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols"],
            undefined=Blank,
            optimized=False,
        )
        environment.filters.update(tojson=to_json, counted=counted, bounded=bounded)
        environment.globals.update(REASONING_SWITCHES, bos_token=bos, eos_token=eos, raise_exception=refuse)
        # Transformers marks the assistant's text with this tag, for training. It renders its body.
        source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", source)
        try:
            for node in list((tree := environment.parse(source)).find_all((nodes.For, nodes.Assign))):
                if isinstance(node, nodes.For):
                    node.iter = nodes.Filter(node.iter, "counted", [], [], None, None, environment=environment)
                elif isinstance(node, nodes.Assign):
                    node.node = nodes.Filter(node.node, "bounded", [], [], None, None, environment=environment)
            self._template = environment.from_string(tree)
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise EdgespecError(
                f"The chat template is not valid ({error}). Give another with `Loading.chat_template`, or use "
                "`Engine.generate`."
            ) from error

    def fill(self, messages: Sequence[Json], variables: Mapping[str, object]) -> str:
        check_cancelled()
        today = datetime.now()
        dates = {"strftime_now": today.strftime, "date_string": f"{today:%d %b %Y}", "datetime": f"{today:%b %d %Y}"}
        given = json.loads(text := json.dumps({**variables, "messages": messages}))  # a copy, which it may change
        steps_left.set(MAX_STEPS + STEPS_PER_CHARACTER * len(text))
        try:
            return self._template.render(dates | {"add_generation_prompt": True} | given)
        except Exception as error:  # a template is a program from the model's file, and may raise anything
            raise EdgespecError(
                f"The chat template refused this conversation ({error}). Change the messages."
            ) from error
