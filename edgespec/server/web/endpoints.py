"""What a part of the server gives app.py, to have a route."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

Endpoint = Callable[[Request], Awaitable[Response]]


class Route(NamedTuple):
    method: str
    path: str
    endpoint: Endpoint
