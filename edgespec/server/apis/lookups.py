"""The routes that generate nothing: llama-server's for tokens, templates and properties, and the counts of tokens."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from edgespec.server.apis.body import Fields, parse
from edgespec.server.apis.chat_completions import ChatBody
from edgespec.server.apis.llama_completions import settings_of
from edgespec.server.apis.messages import MessagesBody
from edgespec.server.apis.responses import ResponsesBody
from edgespec.server.apis.shape import Json
from edgespec.server.service import Service


class Text(Fields):
    content: Any = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Tokens(Fields):
    tokens: list[Any] = []  # noqa: RUF012 - pydantic copies it


def tokenize(service: Service, data: bytes) -> Json:
    def with_piece(token: int, piece: bytes) -> Json:
        is_text = piece.decode(errors="ignore").encode() == piece
        return {"id": token, "piece": piece.decode() if is_text else list(piece)}

    body, engine = parse(Text, data), service.engine
    tokens = engine.special_tokens.start * body.add_special
    tokens += engine.tokenize(body.content, "content", body.parse_special)
    if not body.with_pieces:
        return {"tokens": tokens}
    return {"tokens": list(map(with_piece, tokens, engine.pieces(tokens, with_controls=True)))}


def detokenize(service: Service, data: bytes) -> Json:
    return {"content": service.engine.decode(parse(Tokens, data).tokens, with_controls=True)}


def apply_template(service: Service, data: bytes) -> Json:
    body = parse(ChatBody, data)
    return {"prompt": service.engine.render(body.prompts(service)[0], body.chat_options(service.options))}


def count_tokens(kind: type[ChatBody | MessagesBody | ResponsesBody], service: Service, data: bytes) -> Json:
    body = parse(kind, data)
    count = service.engine.count_tokens(body.prompts(service)[0], body.chat_options(service.options))
    return {"input_tokens": count} | ({} if kind is MessagesBody else {"object": "response.input_tokens"})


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
        "modalities": {"vision": False, "audio": False},
        "build_info": f"edgespec {version('edgespec')}",
    }


LOOKUPS: dict[tuple[str, str], Callable[[Service, bytes], Json]] = {
    ("POST", "/tokenize"): tokenize,
    ("POST", "/detokenize"): detokenize,
    ("POST", "/apply-template"): apply_template,
    ("POST", "/v1/messages/count_tokens"): partial(count_tokens, MessagesBody),
    ("POST", "/v1/responses/input_tokens"): partial(count_tokens, ResponsesBody),
    ("POST", "/v1/chat/completions/input_tokens"): partial(count_tokens, ChatBody),
    ("GET", "/props"): properties,
}
