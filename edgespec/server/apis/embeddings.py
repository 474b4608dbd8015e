"""OpenAI's /v1/embeddings, and llama-server's own form of it."""

import base64
from collections.abc import Iterator
from typing import Any, Literal

from edgespec.llama.encoder import Encoded, Floats
from edgespec.server.apis.encoding import Encoding, EncodingBody
from edgespec.server.apis.fields import parse, with_whole_numbers
from edgespec.server.apis.shape import Json
from edgespec.server.errors import ApiError

MAX_INPUTS = 2048  # as at OpenAI


class EmbeddingsBody(EncodingBody):
    input: Any = None
    content: Any = None  # llama-server's name, which asks for its form of the response
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    embd_normalize: Literal[-1, 2] | None = None  # llama-server's: not at all, or to a length of 1
    add_special_tokens: bool | None = None  # vLLM's


class Embeddings(Encoding):
    purpose = "embedding"

    def _read(self, data: bytes) -> Iterator[Encoded]:
        self._body = body = parse(EmbeddingsBody, data)
        core, truncates = self._service.core, body.truncates(self._service)
        core.check_dimensions(body.dimensions)
        self._normalize = body.normalize if body.embd_normalize is None else body.embd_normalize == 2
        if body.normalize not in (None, self._normalize):
            raise ApiError(400, "normalize and embd_normalize disagree. Keep one.", "normalize")
        if (body.input is None) == (body.content is None):
            raise ApiError(400, "Give input: a text, a list of texts, or lists of token ids.", "input")
        field, given = ("content", body.content) if body.input is None else ("input", body.input)
        is_list = isinstance(given, list) and not (given and isinstance(given[0], int | float))
        if is_list and not 0 < len(given) <= MAX_INPUTS:
            raise ApiError(400, f"{field} has {len(given):,} entries. Send 1 to {MAX_INPUTS:,} at once.", field)
        for index, entry in enumerate(given if is_list else [given]):
            name = f"{field}[{index}]" if is_list else field
            if isinstance(entry, list):
                entry = self._marked(with_whole_numbers(entry), name)
            elif body.add_special_tokens is False:
                raise ApiError(400, "A text always gets the model's marks. Send token ids.", "add_special_tokens")
            yield core.prepare(entry, name, truncates)

    def _marked(self, ids: Any, name: str) -> Any:  # noqa: ANN401 - the core checks them
        """Another tokenizer's ids would get a vector that means nothing. They are known by lacking the marks."""
        start, _, end = self._service.core.marks
        if self._body.add_special_tokens:
            return [*start, *ids, *end]
        is_marked = ids[: len(start)] == start if start else ids[len(ids) - len(end) :] == end
        if ids and not is_marked and self._body.add_special_tokens is None:
            mark = f"begin with {start[0]}" if start else f"end with {end[0]}"
            raise ApiError(
                400,
                f"The token ids of {name} do not {mark}, as this model's do, so they may be another tokenizer's. "
                "LangChain's OpenAIEmbeddings sends such ids unless it has check_embedding_ctx_length=False. If they "
                "are this model's, set add_special_tokens to true to add its marks, or to false to go without.",
                "input",
            )
        return ids

    def response(self, outputs: Floats) -> Json | list[Json]:
        vectors = self._service.core.vectors(outputs, self._body.dimensions, self._normalize)
        if self._body.encoding_format == "base64":
            written = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        else:
            written = vectors.tolist()
        if not self._is_openais():
            return [{"index": index, "embedding": [vector]} for index, vector in enumerate(written)]
        items = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(written)]
        return self._listing("data", items)

    def _is_openais(self) -> bool:
        return self._body.content is None


class LlamaEmbeddings(Embeddings):
    def _is_openais(self) -> bool:
        return False


class EitherEmbeddings(Embeddings):
    """/embeddings is llama-server's own route, and also where OpenAI's clients go if their address lacks /v1."""

    def _is_openais(self) -> bool:
        return self._body.content is None and "model" in (self._body.model_extra or {})
