"""The socket, and uvicorn on it."""

import socket

import uvicorn
from starlette.types import ASGIApp

from edgespec.machine import ports
from edgespec.server.line import Line


def listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once. Requests wait in its backlog meanwhile."""
    return ports.listen(host, port, socket.AF_INET6 if ":" in host else socket.AF_INET)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, line: Line) -> None:
        options = {"lifespan": "off", "ws": "none", "log_level": "error", "timeout_graceful_shutdown": 5}
        options["timeout_keep_alive"] = 75  # longer than clients keep an idle connection, so that none meets its end
        super().__init__(uvicorn.Config(app, **options))  # type: ignore[arg-type]
        self._line = line

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._line.close()  # uvicorn would wait for every reply to end
        await super().shutdown(sockets)
