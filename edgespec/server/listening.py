"""The socket, and uvicorn on it."""

import socket

import uvicorn
from starlette.types import ASGIApp

from edgespec import EdgespecError
from edgespec.server.line import Line


def listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once. Requests wait in its backlog meanwhile."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise EdgespecError(f"Cannot listen on {host}:{port}: {reason}. Choose another --host or --port.") from error


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, line: Line) -> None:
        options = {"lifespan": "off", "ws": "none", "log_level": "error", "timeout_graceful_shutdown": 5}
        super().__init__(uvicorn.Config(app, **options))  # type: ignore[arg-type]
        self._line = line

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._line.close()  # uvicorn would wait for every reply to end
        await super().shutdown(sockets)
