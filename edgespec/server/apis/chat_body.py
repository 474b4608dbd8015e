"""What the three APIs for conversations have in common: tools and reasoning."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from edgespec import ChatOptions
from edgespec.server.apis.body import Body
from edgespec.server.apis.offered_tools import OfferedTools
from edgespec.server.service import Service

Budget = Annotated[int, Field(ge=-1)]  # -1 is none
Verbosity = Literal["low", "medium", "high"]


class ConversationBody(Body):
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    # As llama-server and vLLM have them.
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_budget_tokens: Budget | None = None
    thinking_budget_tokens: Budget | None = None
    enable_thinking: bool | None = None
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None

    @cached_property
    def offered(self) -> OfferedTools:
        return OfferedTools(self.tools or [])

    def own_options(self, defaults: ChatOptions) -> dict[str, Any]:
        """Fields of ChatOptions that the API has its own names or defaults for. None says nothing."""
        return {}

    def own_variables(self) -> dict[str, Any]:
        """Likewise, for the template."""
        return {}

    def chat_options(self, service: Service) -> ChatOptions:
        defaults, stated_variables = service.options, self._variables()
        budgets = [b for b in (self.reasoning_budget_tokens, self.thinking_budget_tokens) if b not in (None, -1)]
        given = self.offered.chosen(self.tool_choice)
        given["parallel_tool_calls"] = self.parallel_tool_calls
        given |= {"reasoning_effort": self.reasoning_effort, "reasoning_budget": next(iter(budgets), None)}
        stated = [*given.items(), *self.own_options(defaults).items()]
        given = {name: value for name, value in stated if value is not None}
        if self.continue_final_message is not None:
            given["continue_final_message"] = bool(self.continue_final_message)
        kept, variables = dict(vars(defaults)), dict(defaults.chat_template_kwargs)
        # What a request says about reasoning replaces the server's flags. A budget stays unless it names its own.
        if given.keys() & {"reasoning_effort", "reasoning_budget"}:
            kept["reasoning_budget"] = None
        if (
            given.keys() & {"reasoning", "reasoning_effort", "reasoning_budget"}
            or "enable_thinking" in stated_variables
        ):
            kept |= {"reasoning": None, "reasoning_effort": None, "reasoning_budget": kept["reasoning_budget"] or None}
            variables.pop("enable_thinking", None)
        given["chat_template_kwargs"] = variables | stated_variables
        options = ChatOptions(**kept | given)
        for notice in self.offered.notices:
            service.engine.notify(notice)
        if stated_variables.get("verbosity", "medium") != "medium" and "verbosity" not in (
            service.engine.chat_template or ""
        ):
            service.engine.notify(f"{service.name} has no setting for verbosity. Say in the prompt how much to write.")
        return options

    def _variables(self) -> dict[str, Any]:
        own = self.own_variables() | {"enable_thinking": self.enable_thinking}
        return {name: value for name, value in own.items() if value is not None} | (self.chat_template_kwargs or {})
