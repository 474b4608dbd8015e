"""One request through the router: its model is found and loaded, and that model's response is passed on as it comes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, NamedTuple

import httpx
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec.server.apis.arrival import LOADING_HEADER
from edgespec.server.apis.fields import read_json, whole
from edgespec.server.apis.shape import Shape
from edgespec.server.completion import ROUTES
from edgespec.server.errors import ApiError
from edgespec.server.offered import Offered
from edgespec.server.ollama import unloading
from edgespec.server.router.pool import Pool
from edgespec.server.router.process import ModelProcess
from edgespec.server.web.answering import Answering, EventStream, meanwhile
from edgespec.server.web.open_requests import OpenRequest, OpenRequests
from edgespec.settings import seconds_to_keep

STREAMS = "text/event-stream", "application/x-ndjson"
PASSED_HEADERS = "content-type", "retry-after"
LAST_WORDS = 5.0  # seconds to learn why a process that hung up has ended


class Wish(NamedTuple):
    """What a request says to the router."""

    offered: Offered
    keep_alive: float | None
    context_size: int | None
    unloaded: dict[str, Any] | None  # the whole response, if it only asks for its model to leave


def read_wish(pool: Pool, route: str, query_model: str | None, data: bytes) -> Wish:
    body = read_json(data) if data else {}
    if not isinstance(name := body.get("model") or query_model, str) or not name:
        message = "model is required, since this server has several. Give a name from /v1/models."
        raise ApiError(400, message, "model", "model_required")
    offered, options = pool.find(name), body.get("options")
    keep_alive = next((seconds_to_keep(body[key]) for key in ("keep_alive", "ttl") if body.get(key) is not None), None)
    context_size = whole(options.get("num_ctx")) if isinstance(options, dict) else None
    if type(context_size) is not int or context_size < 2:
        context_size = None
    elif trained := pool.trained_context(offered):  # as in Ollama
        context_size = min(context_size, trained)
    return Wish(offered, keep_alive, context_size, unloading.response(route, body) if keep_alive == 0 else None)


class Forwarding(Answering[OpenRequest]):
    def __init__(self, pool: Pool, client: httpx.AsyncClient, requests: OpenRequests, route: str) -> None:
        super().__init__(requests, OpenRequest(requests), route)
        self._pool, self._client = pool, client
        self._kind: type[Shape] = ROUTES[route].shape_type if route in ROUTES else Shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request, self._arrived = Request(scope), time.perf_counter()
        await super().__call__(scope, receive, send)

    async def _answer(self, job: OpenRequest, data: bytes, send: Send) -> ASGIApp:
        named = self._request.query_params.get("model")
        wish = await job.prepare(lambda: read_wish(self._pool, self._route, named, data))
        self.entry.model = wish.offered.settings.name
        if wish.unloaded:
            await self._pool.unload(wish.offered.settings.name)
            return JSONResponse(wish.unloaded)
        stream = EventStream(send, self._kind)
        try:
            return await job.unless_cancelled(lambda: self._forward(wish, data, stream))
        except Exception as error:
            if not stream.has_begun:
                raise
            failure = ApiError.of(error)
            self.entry.failure = self.entry.failure or failure.status
            return stream.ending(self._kind.encode([self._kind.refusal(failure)]))

    async def _forward(self, wish: Wish, data: bytes, stream: EventStream) -> ASGIApp:
        # Other routes never stream, although they may be given the body of a chat that does.
        with meanwhile(stream.keep_alive(data if self._route in ROUTES else b"")) as pinging:
            async with self._pool.using(wish.offered, wish.keep_alive, wish.context_size) as process:
                self.entry.is_logged_elsewhere = True
                try:
                    async with self._sent(process, data) as response:
                        pinging.cancel()
                        return await self._pass_on(response, stream)
                except httpx.TransportError as error:
                    self.entry.is_logged_elsewhere = False
                    raise await cause_of_silence(process) from error

    def _sent(self, process: ModelProcess, data: bytes) -> Any:  # noqa: ANN401 - httpx's context manager
        url, headers = f"http://127.0.0.1:{process.port}{self._route}", {"x-api-key": self._pool.key}
        headers[LOADING_HEADER] = f"{time.perf_counter() - self._arrived:.6f}"
        return self._client.stream(self._request.method, url, content=data, headers=headers)

    async def _pass_on(self, response: httpx.Response, stream: EventStream) -> ASGIApp:
        if response.headers.get("content-type", "").startswith(STREAMS):
            async for events in whole_events(response.aiter_raw(), self._kind.separator):
                await stream.write(events)
            await stream.write(b"")
            return stream.ending(b"")
        await response.aread()
        if stream.has_begun:  # with pings, while the model loaded
            error = response.json()["error"]
            raise ApiError(response.status_code, error["message"], error.get("param"), error.get("code"))
        headers = {name: response.headers[name] for name in PASSED_HEADERS if name in response.headers}
        return Response(response.content, response.status_code, headers)


async def whole_events(parts: AsyncIterator[bytes], separator: bytes) -> AsyncIterator[bytes]:
    """So that an error can follow, wherever the model's process ends."""
    rest = b""
    async for part in parts:
        events, found, rest = (rest + part).rpartition(separator)
        if found:
            yield events + found


async def cause_of_silence(process: ModelProcess) -> ApiError:
    try:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(process.until(lambda: False), LAST_WORDS)
    except ApiError as failure:
        return failure
    return ApiError(500, f"The connection to {process.name} broke. Send the request again.", code="crashed")
