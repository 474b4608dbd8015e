"""What every route works with."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from edgespec import ChatOptions, Message, Sampling, Speculation
from edgespec.chat.messages import length_of
from edgespec.chat.options import NO_OPTIONS
from edgespec.engine.core import EngineCore

MAX_KEPT, MAX_KEPT_CHARACTERS = 256, 32 << 20


class Conversations:
    """The latest ones, by the id of their last response. They are kept in memory alone. Any thread may use this."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Sequence[Message], int]] = {}
        self._lock = threading.Lock()

    def get(self, id: str) -> Sequence[Message] | None:
        return self._kept.get(id, (None, 0))[0]

    def keep(self, id: str, messages: Sequence[Message]) -> None:
        with self._lock:
            self._kept[id] = messages, sum(map(length_of, messages))
            while len(self._kept) > MAX_KEPT or sum(size for _, size in self._kept.values()) > MAX_KEPT_CHARACTERS:
                del self._kept[next(iter(self._kept))]


@dataclass(frozen=True)
class Service:
    """A loaded model, with the settings that a request gets unless it says otherwise."""

    engine: EngineCore
    name: str
    sampling: Sampling
    speculation: Speculation
    options: ChatOptions = NO_OPTIONS
    reasoning_format: str = "none"
    opening: Sequence[Message] = ()  # with which the model's Modelfile begins every conversation
    conversations: Conversations = field(default_factory=Conversations)

    def begun(self, messages: Sequence[Message]) -> list[Message]:
        """A request's own system prompt replaces the Modelfile's."""
        own = [message for message in messages[:1] if message.role == "system"]
        return [*own, *(m for m in self.opening if not own or m.role != "system"), *messages[len(own) :]]
