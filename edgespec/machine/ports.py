"""A port for the server or a worker."""

import socket

from edgespec.errors import EdgespecError


def listen(host: str, port: int, family: socket.AddressFamily) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise EdgespecError(f"Cannot listen on {host}:{port}: {reason}. Choose another --host or --port.") from error
    # Its connections inherit this. Without it, a response's body waits 40 ms for the client to acknowledge its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
