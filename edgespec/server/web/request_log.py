"""Gives each request its entry in the log."""

import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgespec.server.log_entry import Entry

POLLED = "/health", "/metrics", "/running", "/api/ps", "/page/"  # these get a line only if they fail
LONGEST_PATH = 80


def entry_of(scope: Scope) -> Entry:
    """Whoever answers a request fills it in."""
    entry: Entry = scope.setdefault("entry", Entry(scope["method"][:16], ascii(scope["path"][:LONGEST_PATH])[1:-1]))
    return entry


class RequestLog:
    def __init__(self, app: ASGIApp, write: Callable[[Entry], None]) -> None:
        self._app, self._write = app, write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry, began = entry_of(scope), time.perf_counter()

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            entry.seconds = time.perf_counter() - began
            is_routine = entry.status < 400 and entry.path.removeprefix("/v1").startswith(POLLED)
            if not (entry.is_logged_elsewhere or is_routine):
                self._write(entry)
