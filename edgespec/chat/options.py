"""What a conversation offers the model, beside its messages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgespec.chat.messages import as_json_text, parse_text
from edgespec.chat.tools import Tool, parse_tools
from edgespec.errors import SettingsError
from edgespec.message import ToolCall
from edgespec.settings import check_choice, check_count, check_type

CHOICES = ("auto", "none", "required")
# The budget for each effort, where the template does not know efforts.
EFFORTS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": None, "xhigh": None, "max": None}
OWN_VARIABLES = ("messages", "tools")


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """Tools and reasoning. The fields are named as in OpenAI's Chat Completions, or else as in llama-server."""

    tools: Sequence[Mapping[str, Any] | Callable[..., object] | Tool] = ()  # a function needs type hints
    tool_choice: str | Mapping[str, Any] = "auto"  # or "none", "required", or the name of a tool
    parallel_tool_calls: bool = True
    reasoning: bool | None = None  # None leaves it to the template
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # tokens
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # further variables of the template
    continue_final_message: bool | None = None  # if that is the assistant's. None continues only an unfinished one

    def __post_init__(self) -> None:
        object.__setattr__(self, "tools", parse_tools(self.tools))
        check_type("parallel_tool_calls", self.parallel_tool_calls, bool, "true or false")
        for name in ("reasoning", "continue_final_message"):
            check_type(name, getattr(self, name), bool | None, "True, False or None")
        check_count("`reasoning_budget`", self.reasoning_budget, 0)
        if self.reasoning_effort is not None:
            check_choice("`reasoning_effort`", self.reasoning_effort, tuple(EFFORTS))
        self._check_variables()
        if self.tool_choice == "required" and not self.tools:
            raise SettingsError("`tool_choice` is required, and there are no tools. Give `tools`.")
        if self.tool_choice not in CHOICES and not self.callable_tools:
            names = ", ".join([*CHOICES, *(tool.name for tool in self.listed_tools)])
            raise SettingsError(f"`tool_choice` must be or name one of {names}, not {self.tool_choice!r}.")

    def call(self, call: ToolCall) -> Any:  # noqa: ANN401 - whatever the function returns
        """Runs the function among `tools` that a reply calls, and returns its result. Await that of an async one.

        The arguments are checked, and converted to the types of its hints.
        """
        check_type("call", call, ToolCall, "an edgespec.ToolCall")
        if not (function := next((tool.function for tool in self.listed_tools if tool.name == call.name), None)):
            raise SettingsError(f"`tools` has no Python function {call.name}. Give it there, or run the call yourself.")
        return function.call(call.arguments)

    @property
    def listed_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if isinstance(tool, Tool)]

    @property
    def callable_tools(self) -> list[Tool]:
        if (choice := self.tool_choice) in CHOICES:
            return [] if choice == "none" else self.listed_tools
        if isinstance(choice, Mapping) and isinstance(function := choice.get("function", choice), Mapping):
            choice = function.get("name", {})
        return [tool for tool in self.listed_tools if tool.name == choice]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and self.tool_choice in CHOICES

    @property
    def wants_reasoning(self) -> bool | None:
        """By all the ways of saying so. None if none of them does."""
        switch = self.chat_template_kwargs.get("enable_thinking", self.reasoning)
        if switch is False or self.reasoning_effort == "none" or self.reasoning_budget == 0:
            return False
        return True if switch or self.reasoning_effort or self.reasoning_budget else None

    def _check_variables(self) -> None:
        check_type("chat_template_kwargs", variables := self.chat_template_kwargs, Mapping, "a dictionary")
        as_json_text(dict(variables), "chat_template_kwargs")
        for name in variables:
            if parse_text(name, "chat_template_kwargs") in OWN_VARIABLES:
                raise SettingsError(f"`chat_template_kwargs` cannot set {name}. Give those as themselves.")
        check_type(
            "chat_template_kwargs.enable_thinking", variables.get("enable_thinking", True), bool, "true or false"
        )


NO_OPTIONS = ChatOptions()
