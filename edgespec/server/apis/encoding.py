"""What the routes that embed and the routes that rerank have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from edgespec.llama.encoder import Encoded, Floats
from edgespec.llama.files.purpose import Purpose
from edgespec.server.apis.arrival import Arrival
from edgespec.server.apis.fields import Fields
from edgespec.server.apis.other_fields import WITHOUT_EFFECT
from edgespec.server.apis.shape import Json
from edgespec.server.errors import ApiError
from edgespec.server.service import EmbeddingService

MAX_TOKENS = 1 << 22  # of one request


class EncodingBody(Fields):
    harmless = ("model", *WITHOUT_EFFECT)

    truncate: Any = None  # true or false; Cohere says END or NONE
    truncation: bool | None = None  # Jina's and Voyage's name
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM's, with the value for the model's own limit
    truncation_direction: Literal["Right", "right"] | None = None

    def truncates(self, service: EmbeddingService) -> bool:
        if self.truncate not in (None, True, False, "END", "NONE"):
            raise ApiError(400, "truncate must be true or false. Only the end of a text can be cut.", "truncate")
        wishes = {
            wish in (True, "END", -1)
            for wish in (self.truncate, self.truncation, self.truncate_prompt_tokens)
            if wish is not None
        }
        if len(wishes) > 1:
            raise ApiError(400, "Its fields disagree on whether to cut a long text. Keep only truncate.", "truncate")
        return wishes.pop() if wishes else service.truncates


class Encoding(ABC):
    """One call of such a route. Making one tokenises its texts, so the server uses another thread."""

    purpose: ClassVar[Purpose]
    arrival: Arrival  # of its request. The web layer sets it

    def __init__(self, service: EmbeddingService, data: bytes) -> None:
        self._service, self.tokens = service, 0
        self.texts: list[Encoded] = []
        for text in self._read(data):
            self.texts.append(text)
            self.tokens += len(text.tokens)
            if self.tokens > MAX_TOKENS:
                raise ApiError(400, f"The texts have more than {MAX_TOKENS:,} tokens together. Send fewer at once.")

    @abstractmethod
    def _read(self, data: bytes) -> Iterable[Encoded]: ...

    @abstractmethod
    def response(self, outputs: Floats) -> Json | list[Json]:
        """`outputs` are the model's, for `texts`."""

    def _listing(self, key: str, items: list[Json]) -> Json:
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        return {"object": "list", "model": self._service.name, key: items, "usage": usage}
