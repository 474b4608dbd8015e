"""The routes."""

import asyncio
import json
from collections.abc import Sequence

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from edgespec import EdgespecError, Engine, Sampling, Speculation
from edgespec.server import requests
from edgespec.server.errors import ApiError
from edgespec.server.guards import Access, Guard, read_body
from edgespec.server.line import Job, Line
from edgespec.server.shapes import ChatShape, CompletionShape, Json, Shape

EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Answering(Response):
    """Its status waits until the model has looked at the request. A client that hangs up leaves the line at once."""

    def __init__(self, line: Line, job: Job, shape: Shape, streams: bool) -> None:
        super().__init__()
        self._line, self._job, self._shape, self._streams = line, job, shape, streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._line.join(self._job)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            event = await self._job.events.get()
            if self._streams and isinstance(event, list):
                return await self._stream(send)
            while isinstance(event, list):
                event = await self._job.events.get()
            self._line.leave(self._job)  # before the client hears of it, and sends its next
            response = event.response() if isinstance(event, ApiError) else JSONResponse(self._shape.whole(event))
            await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._line.leave(self._job)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._line.leave(self._job)

    async def _stream(self, send: Send) -> None:
        async def emit(events: Sequence[Json], ending: str | None = None) -> None:
            lines = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + (ending or "")
            await send({"type": "http.response.body", "body": lines.encode(), "more_body": ending is None})

        await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        await emit(self._shape.opening())
        while isinstance(event := await self._job.events.get(), list):
            text, logprobs = "".join(chunk.text for chunk in event), [chunk.logprob for chunk in event if chunk.logprob]
            await emit([self._shape.piece(text, logprobs)] if text or logprobs else [])
            await asyncio.sleep(0)  # with rounds queued up nothing else yields, and a hang-up would go unnoticed
        self._line.leave(self._job)
        if isinstance(event, ApiError):
            await emit([event.body()], "")
        else:
            await emit(self._shape.closing(event), "data: [DONE]\n\n")


def make_app(
    engine: Engine, name: str, sampling: Sampling, speculation: Speculation, line: Line, access: Access
) -> FastAPI:
    """`sampling` and `speculation` are what a request gets unless it says otherwise."""
    app = FastAPI(openapi_url=None)
    model = {"id": name, "object": "model", "created": int(engine.model.stat().st_mtime), "owned_by": "edgespec"}

    def answer(body: requests.Body, shape: type[Shape]) -> Response:
        prompt, settings, way = body.prompt_of(), body.sampling(sampling), body.speculation(speculation)
        job = Job(lambda: engine.stream(prompt, settings, way), streams := bool(body.stream))
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return Answering(line, job, shape(name, settings.logprobs is not None, with_usage), streams)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return answer(requests.parse(requests.ChatBody, await read_body(request)), ChatShape)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return answer(requests.parse(requests.CompletionBody, await read_body(request)), CompletionShape)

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
        return JSONResponse({"status": "ok", "requests": len(line.jobs)})

    async def refuse(_: Request, error: Exception) -> Response:
        return Response(status_code=400) if isinstance(error, ClientDisconnect) else ApiError.of(error).response()

    for kind in (ApiError, EdgespecError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, access=access)
    if access.origins:  # outside the guard, because a browser asks first, and without the key
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app
