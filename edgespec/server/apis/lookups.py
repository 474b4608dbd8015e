"""The routes that generate nothing: llama-server's for tokens, templates and properties, and the counts of tokens."""

import json
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

from edgespec.server.apis.chat_completions import ChatBody
from edgespec.server.apis.fields import Fields, parse, whole, with_whole_numbers
from edgespec.server.apis.llama_completions import settings_of
from edgespec.server.apis.messages import MessagesBody
from edgespec.server.apis.responses import ResponsesBody
from edgespec.server.apis.shape import Json
from edgespec.server.errors import ApiError
from edgespec.server.service import EmbeddingService, Service

AT_ONCE = 8192  # tokens in each part of a response
Answer = Json | Iterator[bytes]  # or its JSON in parts, if it may be far larger than the request


class Text(Fields):
    harmless = ("model",)

    content: Any = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Tokens(Fields):
    harmless = ("model",)

    tokens: list[Any] = []  # noqa: RUF012 - pydantic copies it


def tokenize(service: Service, data: bytes) -> Answer:
    def with_piece(token: int, piece: bytes) -> str:
        is_text = piece.decode(errors="ignore").encode() == piece
        return json.dumps({"id": token, "piece": piece.decode() if is_text else list(piece)})

    body, engine = parse(Text, data), service.engine
    tokens = array("i", engine.special_tokens.start * body.add_special)
    tokens.extend(engine.tokenize(with_whole_numbers(body.content), "content", body.parse_special))
    distinct = list(set(tokens))
    entries = map(with_piece, distinct, engine.pieces(distinct, True)) if body.with_pieces else map(str, distinct)
    return listed(tokens, dict(zip(distinct, entries, strict=True)))


def listed(tokens: "array[int]", entries: dict[int, str]) -> Iterator[bytes]:
    yield b'{"tokens":['
    for start in range(0, len(tokens), AT_ONCE):
        yield ("," * bool(start) + ",".join(map(entries.__getitem__, tokens[start : start + AT_ONCE]))).encode()
    yield b"]}"


def detokenize(service: Service, data: bytes) -> Answer:
    tokens = map(whole, parse(Tokens, data).tokens)
    return {"content": service.engine.decode(tokens, with_controls=True)}


def apply_template(service: Service, data: bytes) -> Json:
    body = parse(ChatBody, data)
    return {"prompt": service.engine.render(body.prompts(service)[0], body.chat_options(service))}


def count_tokens(kind: type[ChatBody | MessagesBody | ResponsesBody], service: Service, data: bytes) -> Json:
    body, count = parse(kind, data), service.engine.count_tokens
    messages, options = body.prompts(service)[0], body.chat_options(service)
    counted: Json = {"input_tokens": count(messages, options)}
    if not isinstance(body, MessagesBody):
        return counted | {"object": "response.input_tokens"}
    if body.context_management:
        counted["context_management"] = {"original_input_tokens": count(body.unedited(service), options)}
    return counted


def properties(service: Service, _: bytes) -> Json:
    engine, template = service.engine, service.engine.chat_template
    settings = settings_of(service.sampling, engine.context_size)
    return {
        "default_generation_settings": {"n_ctx": engine.context_size, "params": settings},
        "total_slots": engine.parallel,
        "model_alias": service.name,
        "model_path": service.name,
        "bos_token": engine.special_tokens.bos,
        "eos_token": engine.special_tokens.eos,
        "chat_template": template or "",
        "chat_template_caps": dict.fromkeys(("supports_tools", "supports_tool_calls"), bool(template)),
        "modalities": {"vision": engine.sees, "audio": False},
        "build_info": f"edgespec {version('edgespec')}",
    }


def tokenize_for_embedding(service: EmbeddingService, data: bytes) -> Answer:
    """As the model would read it, so no text yields a control token."""
    body, core = parse(Text, data), service.core
    if not isinstance(body.content, str) or body.with_pieces:
        raise ApiError(400, "For this model, content must be a text, and with_pieces is not supported.", "content")
    start, _, end = core.marks
    tokens = array("i", start * body.add_special + core.tokenize(body.content) + end * body.add_special)
    return listed(tokens, {token: str(token) for token in set(tokens)})


def embedding_properties(service: EmbeddingService, _: bytes) -> Json:
    return {
        "default_generation_settings": {"n_ctx": service.core.context_size},
        "model_alias": service.name,
        "model_path": service.name,
        "modalities": {"vision": False, "audio": False},
        "build_info": f"edgespec {version('edgespec')}",
    }


EMBEDDING_LOOKUPS: dict[str, Callable[[EmbeddingService, bytes], Answer]] = {
    "/tokenize": tokenize_for_embedding,
    "/props": embedding_properties,
}
LOOKUPS: dict[str, Callable[[Service, bytes], Answer]] = {
    "/tokenize": tokenize,
    "/detokenize": detokenize,
    "/apply-template": apply_template,
    "/v1/messages/count_tokens": partial(count_tokens, MessagesBody),
    "/v1/responses/input_tokens": partial(count_tokens, ResponsesBody),
    "/v1/chat/completions/input_tokens": partial(count_tokens, ChatBody),
    "/props": properties,
}
