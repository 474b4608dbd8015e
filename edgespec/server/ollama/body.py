"""What /api/chat and /api/generate have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from edgespec import ChatOptions, Sampling
from edgespec.chat.prompt import Prompt
from edgespec.engine.engine_request import EngineRequest
from edgespec.engine.prompt_encoder import Promptable
from edgespec.server.apis.chat_body import ConversationBody
from edgespec.server.errors import ApiError
from edgespec.server.ollama import unknown_keys
from edgespec.server.ollama.window import Window
from edgespec.server.service import Service
from edgespec.settings import seconds_to_keep

Penalty = Annotated[float, Field(ge=-100, le=100)]


class OllamaBody(ConversationBody):
    """The keys of `options` are among its fields."""

    streams_by_default = True
    most_stops = 64  # editors send many

    options: dict[str, Any] | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool | None = None
    shift: bool | None = None
    keep_alive: Any = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    # With wider ranges than OpenAI's.
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    num_predict: int | None = None
    _window: Window | None = None

    @property
    def is_empty(self) -> bool:
        """Such a request only has its model loaded."""
        raise NotImplementedError

    def prompt(self, service: Service) -> Promptable:
        raise NotImplementedError

    def takes(self, name: str, value: object) -> bool:
        return True  # `prompts` tells of those that it does not know

    def prompts(self, service: Service) -> Sequence[Promptable]:
        for notice in unknown_keys.notices(self):
            service.engine.notify(notice)
        if self.keep_alive is not None and not seconds_to_keep(self.keep_alive) and self.is_empty:
            message = f"This server was started for {service.name}, which stays until the server ends."
            raise ApiError(400, message, "keep_alive")  # a server of all models has answered by itself
        return [] if self.is_empty else [self.prompt(service)]

    def limits(self) -> dict[str, int]:
        return {name: limit for name, limit in super().limits().items() if limit > 0}  # 0 is no limit either

    def own_settings(self, defaults: Sampling) -> dict[str, Any]:
        return {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}

    def own_options(self, defaults: ChatOptions) -> dict[str, Any]:
        return {"reasoning_effort" if isinstance(self.think, str) else "reasoning": self.think}

    def prepare(self, given: Promptable, options: ChatOptions, service: Service) -> Prompt:
        if self.truncate is False or not isinstance(given, list):
            return super().prepare(given, options, service)
        self._window = Window(given, options, service.engine)
        return self._window.prompt()

    def request(self, prompt: Prompt, sampling: Sampling, service: Service) -> EngineRequest:
        make_room = self._window.with_room_for if self._window and self.shift is not False else None
        return replace(super().request(prompt, sampling, service), make_room=make_room)
