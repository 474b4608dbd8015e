"""The routes."""

import asyncio
import json
from collections.abc import Sequence

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec.server.completion import ROUTES, Completion, Service
from edgespec.server.errors import ApiError
from edgespec.server.guards import Access, Guard, read_body, response_to
from edgespec.server.jobs import Job, Jobs
from edgespec.server.shapes import Json

EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
KNOWN_ROUTES = "GET /health, GET /metrics, GET /v1/models, POST /v1/chat/completions and POST /v1/completions"


class Answering(Response):
    """Its status waits until the request has been found good. A client that hangs up gives up its place at once."""

    def __init__(self, service: Service, jobs: Jobs, route: str, data: bytes) -> None:
        super().__init__()
        self._service, self._jobs, self._route, self._data = service, jobs, route, data

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._jobs.join() as job:
            watcher = asyncio.create_task(self._watch(job, receive))
            try:
                response = await self._answer(job, send)
            finally:
                watcher.cancel()
        await response(scope, receive, send)  # the job has left before the client hears of it, and sends its next

    async def _watch(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._jobs.leave(job)

    async def _answer(self, job: Job, send: Send) -> ASGIApp:
        """Returns what is still to be sent."""
        try:
            completion = await job.prepare(lambda: Completion(self._service, self._route, self._data))
            await job.open_choices(completion)
            if not completion.is_streamed:
                async for _ in job.updates(completion):
                    pass
                return await asyncio.to_thread(lambda: JSONResponse(completion.shape.whole(completion.replies)))
        except Exception as error:
            return response_to(ApiError.of(error))
        ending = await self._stream(job, completion, send)
        return lambda *_: send({"type": "http.response.body", "body": ending})

    async def _stream(self, job: Job, completion: Completion, send: Send) -> bytes:
        """Sends the events as they come, and returns the last ones."""

        async def emit(events: Sequence[Json]) -> None:
            await send({"type": "http.response.body", "body": encode(events), "more_body": True})

        shape = completion.shape
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        await emit(shape.opening(completion.choices))
        try:
            async for index, update in job.updates(completion):
                await emit(shape.pieces(index, update.chunks, update.stream.reply if update.has_ended else None))
                await asyncio.sleep(0)  # with rounds queued up nothing else yields, and a hang-up would go unnoticed
        except Exception as error:
            return encode([ApiError.of(error).body()])
        return encode(shape.closing(completion.replies)) + b"data: [DONE]\n\n"


def encode(events: Sequence[Json]) -> bytes:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def make_app(service: Service, jobs: Jobs, access: Access) -> FastAPI:
    app, name = FastAPI(openapi_url=None), service.name
    created = int(service.engine.model.stat().st_mtime)
    model = {"id": name, "object": "model", "created": created, "owned_by": "edgespec"}

    async def complete(request: Request) -> Response:
        return Answering(service, jobs, request.scope["path"], await read_body(request))

    for route in ROUTES:
        app.post(route)(complete)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @app.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        if wanted != name:
            raise ApiError(404, f"This server has only the model {name}.", "model", "model_not_found")
        return JSONResponse(model)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok", "requests": len(jobs.open)})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(jobs.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return response_to(ApiError(error.status_code, f"{error.detail}. The routes are {KNOWN_ROUTES}."))
        return Response(status_code=400) if isinstance(error, ClientDisconnect) else response_to(ApiError.of(error))

    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, access=access)
    if access.origins:  # outside the guard, because a browser asks first, and without the key
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app
