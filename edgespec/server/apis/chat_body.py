"""What the three APIs for conversations have in common: tools and reasoning."""

from typing import Annotated, Any

from pydantic import Field

from edgespec import ChatOptions
from edgespec.server.apis.body import Body

Budget = Annotated[int, Field(ge=-1)]  # -1 is none


class ConversationBody(Body):
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    # As llama-server has them.
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_budget_tokens: Budget | None = None
    thinking_budget_tokens: Budget | None = None

    def own_options(self, defaults: ChatOptions) -> dict[str, Any]:
        """Fields of ChatOptions that the API has its own names or defaults for. None says nothing."""
        return {}

    def chat_options(self, defaults: ChatOptions) -> ChatOptions:
        budgets = [b for b in (self.reasoning_budget_tokens, self.thinking_budget_tokens) if b not in (None, -1)]
        given = {name: getattr(self, name) for name in ("tools", "tool_choice", "parallel_tool_calls")}
        given |= {"reasoning_effort": self.reasoning_effort, "reasoning_budget": next(iter(budgets), None)}
        stated = [*given.items(), *self.own_options(defaults).items()]
        given = {name: value for name, value in stated if value is not None}
        kept, variables = dict(vars(defaults)), dict(defaults.chat_template_kwargs)
        # What a request says about reasoning replaces the server's flags. A budget stays unless it names its own.
        if given.keys() & {"reasoning_effort", "reasoning_budget"}:
            kept["reasoning_budget"] = None
        if given.keys() & {"reasoning", "reasoning_effort", "reasoning_budget"} or self._switches_thinking:
            kept |= {"reasoning": None, "reasoning_effort": None, "reasoning_budget": kept["reasoning_budget"] or None}
            variables.pop("enable_thinking", None)
        given["chat_template_kwargs"] = variables | (self.chat_template_kwargs or {})
        return ChatOptions(**kept | given)

    @property
    def _switches_thinking(self) -> bool:
        return "enable_thinking" in (self.chat_template_kwargs or {})
