"""What a request must pass before it is looked at."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec.server.apis.body_limits import limit_for, too_large
from edgespec.server.errors import ApiError

# Pages on this machine, and desktop apps' own. No site on the web can give itself such an origin.
LOCAL_ORIGINS = re.compile(
    r"https?://(localhost|tauri\.localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d+)?"
    r"|(app|tauri|vscode-webview|vscode-file)://[^/\s]*"
)
WITHOUT_KEY = re.compile(r"/|(/v1)?/health|/page/.*")  # the chat page holds no secret, and asks for the key


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: tuple[str, ...] = ()  # names by which the server may be called, beside its own
    origins: tuple[str, ...] = ()  # of web pages that may call it; "*" is all
    beyond_loopback: bool = False

    def knows_host(self, header: str) -> bool:
        """A web page can point a name of its own at this machine. It cannot do that with an address."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
            own = ["localhost", *([socket.gethostname()] if self.beyond_loopback else []), *self.hosts]
            if {name, header.lower()} & {host.lower() for host in own} or "*" in own:
                return True
            return ipaddress.ip_address(name).is_loopback or self.beyond_loopback
        except ValueError:
            return False

    def knows_origin(self, origin: str, host: str) -> bool:
        """The server's own page has the `host` by which it was called."""
        is_own = origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
        return is_own or bool(LOCAL_ORIGINS.fullmatch(origin) or {origin, "*"} & set(self.origins))

    def check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if not self.knows_host(host := headers.get("host", "")):
            raise ApiError(403, f"This server does not answer to {host!r}. Start it with --allow-host for that name.")
        if (origin := headers.get("origin")) is not None and not self.knows_origin(origin, host):
            raise ApiError(403, f"Pages from {origin!r} may not call this server. Start it with --allow-origin.")
        if self.api_key and not WITHOUT_KEY.fullmatch(scope["path"]):
            scheme, _, key = headers.get("authorization", "").partition(" ")
            keys = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
            if not any(secrets.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in keys):
                message = "Send the server's key as `Authorization: Bearer KEY`, or as `x-api-key: KEY`."
                raise ApiError(401, message, code="invalid_api_key")


def response_to(error: ApiError, path: str) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    if path.removeprefix("/v1").startswith("/api/"):
        return JSONResponse(error.ollama_body(), error.status, headers)
    is_anthropics = path.removeprefix("/v1").startswith("/messages")
    return JSONResponse(error.anthropic_body() if is_anthropics else error.body(), error.status, headers)


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._access.check(scope)
        except ApiError as error:
            return await response_to(error, scope["path"])(scope, receive, send)
        await self._app(scope, receive, send)


async def read_body(request: Request, hold: Callable[[int], None]) -> bytes:
    """`hold` is told the size of each part, and may refuse it."""
    limit = limit_for(request.scope["path"])
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large(limit)
    body = bytearray()
    async for part in request.stream():
        if len(body) + len(part) > limit:
            raise too_large(limit)
        hold(len(part))
        body += part
    return bytes(body)
