"""The routes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec.server.apis.lookups import LOOKUPS
from edgespec.server.apis.shape import Json
from edgespec.server.completion import ROUTES, Completion
from edgespec.server.errors import ApiError
from edgespec.server.service import Service
from edgespec.server.web.guards import Access, Guard, read_body, response_to
from edgespec.server.web.jobs import Job, Jobs

EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
Endpoint = Callable[[Request], Awaitable[Response]]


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
            return response_to(ApiError.of(error), self._route)
        ending = await self._stream(job, completion, send)
        return lambda *_: send({"type": "http.response.body", "body": ending})

    async def _stream(self, job: Job, completion: Completion, send: Send) -> bytes:
        """Sends the events as they come, and returns the last ones."""

        async def emit(events: Sequence[Json]) -> None:
            await send({"type": "http.response.body", "body": shape.encode(events), "more_body": True})

        shape = completion.shape
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        await emit(shape.opening(completion.choices, completion.replies[0]))
        try:
            async for index, update in job.updates(completion):
                await emit(shape.pieces(index, update.chunks, update.stream.reply if update.has_ended else None))
                await asyncio.sleep(0)  # with rounds queued up nothing else yields, and a hang-up would go unnoticed
        except Exception as error:
            return shape.encode(shape.failure(ApiError.of(error)))
        return shape.encode(shape.closing(completion.replies)) + shape.last_line


def make_app(service: Service, jobs: Jobs, access: Access) -> FastAPI:
    app, name = FastAPI(openapi_url=None), service.name
    created = int(service.engine.model.stat().st_mtime)
    model = {"id": name, "object": "model", "created": created, "owned_by": "edgespec"}

    known: list[str] = []

    def route(method: str, path: str, endpoint: Endpoint) -> None:
        """Clients differ in whether the address that they are given includes /v1."""
        known.append(f"{method} {path}")
        bare = path.removeprefix("/v1")
        for alias in {path, bare, f"/v1{bare}"} - (ROUTES.keys() - {path}):
            app.add_route(alias, endpoint, [method])

    def generating(path: str) -> Endpoint:
        async def complete(request: Request) -> Response:
            return Answering(service, jobs, path, await read_body(request))

        return complete

    def looking_up(look_up: Callable[[Service, bytes], Json]) -> Endpoint:
        async def answer(request: Request) -> Response:
            data = await read_body(request)
            with jobs.join() as job:
                try:
                    return await job.prepare(lambda: JSONResponse(look_up(service, data)))
                except Exception as error:
                    raise ApiError.of(error) from error

        return answer

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    async def one_model(request: Request) -> Response:
        if request.path_params["name"] != name:
            raise ApiError(404, f"This server has only the model {name}.", "model", "model_not_found")
        return JSONResponse(model)

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok", "requests": len(jobs.open)})

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(jobs.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=400)
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}. The routes are {', '.join(known)}.")
        return response_to(ApiError.of(error), request.scope["path"])

    for path, endpoint in {"/health": health, "/metrics": metrics, "/v1/models": models}.items():
        route("GET", path, endpoint)
    route("GET", "/v1/models/{name:path}", one_model)
    for path in ROUTES:
        route("POST", path, generating(path))
    for (method, path), look_up in LOOKUPS.items():
        route(method, path, looking_up(look_up))
    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, access=access)
    if access.origins:  # outside the guard, because a browser asks first, and without the key
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app
