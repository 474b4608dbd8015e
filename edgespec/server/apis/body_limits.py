"""How large a request's body may be. Images may fill far more of it than text, which costs more for each byte."""

import string
from collections.abc import Collection, Mapping

from pydantic_core import to_json

from edgespec.server.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_BYTES_WITH_IMAGES = 64 << 20
# These, and those below them.
ROUTES_WITH_IMAGES = "/chat/completions", "/responses", "/messages", "/apply-template", "/api/chat", "/api/generate"
BASE64 = f"{string.ascii_letters}{string.digits}+/-_=\\".encode()  # JSON may escape some of it


def limit_for(path: str) -> int:
    return MAX_BYTES_WITH_IMAGES if path.removeprefix("/v1").startswith(ROUTES_WITH_IMAGES) else MAX_BODY_BYTES


def too_large(limit: int, what: str = "The body") -> ApiError:
    return ApiError(413, f"{what} is larger than the limit of {limit >> 20} MiB. Send less.")


def check_beside_base64(data: bytes) -> None:
    """Before it is parsed. This counts every bracket and comma, so it bounds the memory that parsing takes."""
    if len(data) > MAX_BODY_BYTES and len(data.translate(None, BASE64)) > MAX_BODY_BYTES:
        raise too_large(MAX_BODY_BYTES, "Without its images, the body")


def check_fields(given: Mapping[str, object], size: int, may_hold_images: Collection[str]) -> None:
    """`size` is the whole body's. The text of a conversation has a limit of its own, in the engine."""
    if size <= MAX_BODY_BYTES:
        return
    if len(to_json({name: value for name, value in given.items() if name not in may_hold_images})) > MAX_BODY_BYTES:
        raise too_large(MAX_BODY_BYTES, "Without its images, the body")
