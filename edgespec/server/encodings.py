"""The routes that embed or rerank, and the error for a route that the loaded model is not for."""

from edgespec.llama.files.purpose import IN_WORDS, Purpose
from edgespec.server.apis.embeddings import EitherEmbeddings, Embeddings, LlamaEmbeddings
from edgespec.server.apis.encoding import Encoding
from edgespec.server.apis.rerank import Rerank
from edgespec.server.errors import ApiError
from edgespec.server.ollama.embeddings import Embed, OldEmbed

ENCODINGS: dict[str, type[Encoding]] = {
    "/v1/embeddings": Embeddings,
    "/embeddings": EitherEmbeddings,
    "/embedding": LlamaEmbeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,
    "/v1/reranking": Rerank,
    "/api/embed": Embed,
    "/api/embeddings": OldEmbed,
}
MAIN_ROUTES = {
    "generation": "/v1/chat/completions or /v1/completions",
    "embedding": "/v1/embeddings",
    "reranking": "/v1/rerank",
}
OLLAMAS_ROUTES = MAIN_ROUTES | {"generation": "/api/chat or /api/generate", "embedding": "/api/embed"}


def wrong_model(name: str, purpose: Purpose, route: str) -> ApiError:
    needed = ENCODINGS[route].purpose if route in ENCODINGS else "generation"
    message = f"{name} is {IN_WORDS[purpose]}, and {route} needs {IN_WORDS[needed]}."
    others = (OLLAMAS_ROUTES if route.startswith("/api/") else MAIN_ROUTES)[purpose]
    return ApiError(400, f"{message} Use {others}, or load another model.", "model", "wrong_model")
