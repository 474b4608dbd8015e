"""/v1/rerank, as Jina, Cohere and llama-server have it. `texts` asks for the form of Hugging Face's TEI."""

import json
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from pydantic import Field

from edgespec.engine.embedding.classifier import sigmoid
from edgespec.llama.encoder import Encoded, Floats
from edgespec.server.apis.encoding import Encoding, EncodingBody
from edgespec.server.apis.fields import parse
from edgespec.server.apis.shape import Json, new_id
from edgespec.server.errors import ApiError

MAX_DOCUMENTS = 10_000  # as at Cohere


class RerankBody(EncodingBody):
    query: str
    documents: Any = None
    texts: Any = None
    top_n: int | None = Field(None, ge=1)
    top_k: int | None = Field(None, ge=1)  # Voyage's name
    return_documents: bool | None = None
    return_text: bool | None = None
    raw_scores: bool | None = None
    rank_fields: Any = None
    max_tokens_per_doc: int | None = Field(None, ge=1)
    max_chunks_per_doc: Literal[1] | None = None  # a document is never scored in several parts


class Rerank(Encoding):
    purpose = "reranking"

    def _read(self, data: bytes) -> Iterator[Encoded]:
        self._body = body = parse(RerankBody, data)
        self._given = given = body.documents if body.texts is None else body.texts
        if (body.documents is None) == (body.texts is None) or not isinstance(given, list):
            raise ApiError(400, "Give documents: a list of texts.", "documents")
        if not 0 < len(given) <= MAX_DOCUMENTS:
            raise ApiError(400, f"There are {len(given):,} documents. Send 1 to {MAX_DOCUMENTS:,}.", "documents")
        fields = body.rank_fields or ["text"]
        if not isinstance(fields, list) or not all(isinstance(field, str) for field in fields):
            raise ApiError(400, "rank_fields must be a list of names.", "rank_fields")
        fields = list(dict.fromkeys(fields))
        self._documents = [text_of(document, fields, f"documents[{index}]") for index, document in enumerate(given)]
        truncates = body.truncates(self._service) or bool(body.max_tokens_per_doc or body.max_chunks_per_doc)
        return self._service.core.prepare_pairs(body.query, self._documents, truncates, body.max_tokens_per_doc)

    def response(self, outputs: Floats) -> Json | list[Json]:
        body, logits = self._body, outputs[:, 0]
        scores = (logits if body.raw_scores else sigmoid(logits)).tolist()
        order = np.argsort(-logits, kind="stable")[: body.top_n or body.top_k].tolist()
        is_returned, results = body.return_documents or body.return_text, []
        for index in order:
            text, given = {"text": self._documents[index]}, self._given[index]
            if body.texts is not None:
                results.append({"index": index, "score": scores[index]} | (text if is_returned else {}))
            else:
                document = {"document": text | given if isinstance(given, dict) else text} if is_returned else {}
                results.append({"index": index, "relevance_score": scores[index]} | document)
        return results if body.texts is not None else {"id": new_id()} | self._listing("results", results)


def text_of(document: object, fields: list[str], name: str) -> str:
    """Of several fields, each is a line under its name."""
    if isinstance(document, str):
        return document
    if isinstance(document, dict) and document.get("image"):
        raise ApiError(400, f"{name} has an image, and only texts are scored. Leave it out.", "documents")
    if not isinstance(document, dict) or any(document.get(field) is None for field in fields):
        raise ApiError(400, f"{name} must be a text, or an object with {' and '.join(fields):.200}.", "documents")
    values = [value if isinstance(value := document[f], str) else json.dumps(value, ensure_ascii=False) for f in fields]
    return values[0] if len(fields) == 1 else "\n".join(map("{}: {}".format, fields, values))
