"""Ollama's /api/embed, and the older /api/embeddings."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from edgespec import PromptTooLongError
from edgespec.llama.encoder import Encoded, Floats
from edgespec.server.apis.encoding import Encoding
from edgespec.server.apis.fields import Fields, parse
from edgespec.server.apis.shape import Json
from edgespec.server.errors import ApiError
from edgespec.server.ollama import unknown_keys
from edgespec.server.ollama.body import OllamaBody
from edgespec.server.ollama.shapes import durations

MAX_NUMBERS = 1 << 23  # in the vectors of one response. Frameworks send all their texts at once


class EmbedBody(Fields):
    harmless = tuple(OllamaBody.names())  # frameworks send the options of sampling here too

    model: str | None = None
    input: Any = None
    prompt: str | None = None
    truncate: bool | None = None
    dimensions: Annotated[int, Field(ge=0)] | None = None

    def takes(self, name: str, value: object) -> bool:
        return True


class Embed(Encoding):
    """A request without a text only has its model loaded."""

    purpose = "embedding"

    def _read(self, data: bytes) -> Iterator[Encoded]:
        self._body, core = parse(EmbedBody, data), self._service.core
        for notice in unknown_keys.notices(self._body):
            core.notify(notice)
        core.check_dimensions(self._body.dimensions or None)
        for name, text in self._texts().items():
            try:
                yield core.prepare(text, name, truncate=False)
            except PromptTooLongError:
                if self._body.truncate is False:
                    raise
                core.notify(
                    f"A text is cut to the {core.context_size:,} tokens that {self._service.name} reads, as in Ollama. "
                    "Send `truncate` as false to get an error instead."
                )
                yield core.prepare(text, name, truncate=True)

    def _texts(self) -> dict[str, str]:
        """By their names in an error."""
        if self._body.prompt:
            raise ApiError(400, "prompt is for /api/embeddings. Give the texts in input.", "prompt")
        if isinstance(given := self._body.input, str | None):
            return {"input": given} if given else {}
        if not isinstance(given, list) or not all(isinstance(text, str) for text in given):
            raise ApiError(400, "input must be a text, or a list of texts.", "input")
        if len(given) > (most := MAX_NUMBERS // self._service.core.dimensions):
            raise ApiError(400, f"input has {len(given):,} texts. Send at most {most:,} at once.", "input")
        return {f"input[{index}]": text for index, text in enumerate(given)}

    def response(self, outputs: Floats) -> Json:
        vectors = self._service.core.vectors(outputs, self._body.dimensions or None, normalize=True)
        counts = {"prompt_eval_count": self.tokens, **durations(self.arrival)} if self.texts else {}
        return {"model": self._body.model or self._service.name, "embeddings": vectors.tolist(), **counts}


class OldEmbed(Embed):
    def _texts(self) -> dict[str, str]:
        if self._body.input:
            raise ApiError(400, "input is for /api/embed. Give the text in prompt.", "input")
        return {"prompt": self._body.prompt} if self._body.prompt else {}

    def response(self, outputs: Floats) -> Json:
        vectors = self._service.core.vectors(outputs, self._body.dimensions or None, normalize=None)
        return {"embedding": vectors.ravel().tolist()}
