"""The fields of sampling that come in several forms, or may be long, and so are read by hand."""

import re
from typing import Any

from edgespec.chat.messages import parse_text
from edgespec.server.apis.fields import whole
from edgespec.server.errors import ApiError
from edgespec.server.service import Service
from edgespec.settings import SAMPLERS

MAX_STOPS = 16
MAX_BIASED_TEXTS, MAX_BIASED_CHARACTERS = 4096, 65_536  # of the texts in logit_bias, which must each be tokenised


def grammar_of_choices(choices: list[Any] | None, place: str) -> str | None:
    def literal(text: object) -> str:
        return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02x}", parse_text(text, place)) + '"'

    return "root ::= " + " | ".join(map(literal, choices)) if choices else None


def names_of_samplers(given: object) -> list[str] | None:
    if given is None:
        return None
    names = given.split(";") if isinstance(given, str) else given
    if not isinstance(names, list) or names != [name for name in SAMPLERS if name in names]:
        message = f"samplers must be some of {', '.join(SAMPLERS)}, in that order. No other order is supported."
        raise ApiError(400, message, "samplers")
    return names


def settings_of_samplers(given: object) -> dict[str, Any]:
    if (names := names_of_samplers(given)) is None:
        return {}
    return {field: value for name in SAMPLERS if name not in names for field, value in SAMPLERS[name].items()}


def stops_of(given: object, name: str, most: int = MAX_STOPS) -> tuple[str, ...] | None:
    stops: list[Any] = given if isinstance(given, list) else [given]
    if len(stops) > most:
        raise ApiError(400, f"{name} has {len(stops):,} texts, and the limit is {most}. Send fewer.", name)
    if given is not None and not all(isinstance(stop, str) for stop in stops):
        raise ApiError(400, f"{name} must be a text, or a list of texts.", name)
    return None if given is None else tuple(filter(None, stops))  # an empty one is a form's blank line


def stops_of_tokens(given: list[Any], service: Service) -> list[str]:
    """A stop string may spell a control token. Any other token's text could also be written by other tokens."""
    tokens = list(map(whole, given))
    spellings = service.engine.pieces(tokens, with_controls=True)
    for token, spelling, piece in zip(tokens, spellings, service.engine.pieces(tokens), strict=True):
        if piece == spelling:
            message = f"stop_token_ids has {token}, which is no control token. Give its text in stop."
            raise ApiError(400, message, "stop_token_ids")
    return [spelling.decode(errors="replace") for spelling in spellings]


def biases_of(given: object, service: Service) -> dict[int, float]:
    """llama-server also takes a list of pairs, a text for its tokens, and false for a ban."""
    pairs: Any = list(given.items()) if isinstance(given, dict) else given
    refusal = ApiError(400, "logit_bias must map token ids to numbers from -100 to 100.", "logit_bias")
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise refusal
    if not all(bias is False or (type(bias) in (int, float) and -100 <= bias <= 100) for _, bias in pairs):
        raise refusal
    if isinstance(given, dict):
        keys = [int(key) if re.fullmatch("-?[0-9]{1,18}", key) else key for key in given]
    else:
        keys = [whole(key) for key, _ in pairs]
    texts = [key for key in keys if isinstance(key, str)]
    if len(texts) > MAX_BIASED_TEXTS or sum(map(len, texts)) > MAX_BIASED_CHARACTERS:
        limit = f"{MAX_BIASED_TEXTS:,} texts with {MAX_BIASED_CHARACTERS:,} characters in all"
        raise ApiError(400, f"logit_bias has more than the limit of {limit}. Give token ids.", "logit_bias")
    biases: dict[int, float] = {}
    for key, (_, bias) in zip(keys, pairs, strict=True):
        tokens = [key] if type(key) is int else service.engine.tokenize(parse_text(key, "logit_bias"), "logit_bias")
        biases |= dict.fromkeys(tokens, -100 if bias is False else bias)
    return biases
