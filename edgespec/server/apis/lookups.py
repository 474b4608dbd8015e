"""The routes that generate nothing: llama-server's for tokens, templates and properties, and the counts of tokens."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from edgespec.chat.template import Rendered
from edgespec.engine.api import prompts_of
from edgespec.errors import SetupError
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
    def with_piece(token: int) -> Json:
        piece = encoder.vocabulary.written(token)
        is_text = piece.decode(errors="ignore").encode() == piece
        return {"id": token, "piece": piece.decode() if is_text else list(piece)}

    body = parse(Text, data)
    with prompts_of(service.engine) as encoder:
        tokens = encoder.vocabulary.start * body.add_special
        tokens += encoder.encode_mixed(body.content, "content", body.parse_special)
        return {"tokens": list(map(with_piece, tokens)) if body.with_pieces else tokens}


def detokenize(service: Service, data: bytes) -> Json:
    with prompts_of(service.engine) as encoder:
        tokens = encoder.token_ids(parse(Tokens, data).tokens)
        return {"content": b"".join(map(encoder.vocabulary.written, tokens)).decode(errors="replace")}


def rendered(service: Service, body: ChatBody | MessagesBody | ResponsesBody) -> Rendered:
    with prompts_of(service.engine) as encoder:
        return encoder.render(body.prompts(service)[0], body.chat_options(service.options))


def apply_template(service: Service, data: bytes) -> Json:
    return {"prompt": rendered(service, parse(ChatBody, data)).text}


def count_tokens(kind: type[ChatBody | MessagesBody | ResponsesBody], service: Service, data: bytes) -> Json:
    """Also of a conversation that would not fit."""
    with prompts_of(service.engine) as encoder:
        count = len(encoder.vocabulary.encode(rendered(service, parse(kind, data))))
    return {"input_tokens": count} | ({} if kind is MessagesBody else {"object": "response.input_tokens"})


def properties(service: Service, _: bytes) -> Json:
    engine = service.engine
    with prompts_of(engine) as encoder:
        vocabulary = encoder.vocabulary
        try:
            template = encoder.template.source
        except SetupError:
            template = ""
        settings = settings_of(service.sampling, engine.context_size)
        return {
            "default_generation_settings": {"n_ctx": engine.context_size, "params": settings},
            **{"total_slots": engine.parallel, "model_alias": service.name, "model_path": service.name},
            **{"bos_token": vocabulary.spelling(vocabulary.bos), "eos_token": vocabulary.spelling(vocabulary.eos)},
            "chat_template": template,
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
