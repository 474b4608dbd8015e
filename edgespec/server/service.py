"""What every route works with."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from edgespec import ChatOptions, Message, Sampling, Speculation
from edgespec.chat.options import NO_OPTIONS
from edgespec.engine.core import EngineCore
from edgespec.engine.embedding.core import EmbeddingCore
from edgespec.server.stored_responses import StoredResponses


@dataclass(frozen=True)
class Service:
    """A loaded model, with the settings that a request gets unless it says otherwise."""

    engine: EngineCore
    name: str
    sampling: Sampling
    speculation: Speculation
    options: ChatOptions = NO_OPTIONS
    reasoning_format: str = "auto"
    opening: Sequence[Message] = ()  # with which the model's Modelfile begins every conversation
    responses: StoredResponses = field(default_factory=StoredResponses)

    def begun(self, messages: Sequence[Message]) -> list[Message]:
        """A request's own system prompt replaces the Modelfile's."""
        own = [message for message in messages[:1] if message.role == "system"]
        return [*own, *(m for m in self.opening if not own or m.role != "system"), *messages[len(own) :]]


@dataclass(frozen=True)
class EmbeddingService:
    """A loaded embedding model or reranker."""

    core: EmbeddingCore
    name: str
    truncates: bool = False  # a text that is too long, unless its request says otherwise
