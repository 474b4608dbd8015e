"""The routes."""

from collections.abc import Awaitable, Callable, Mapping

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response

from edgespec.server.apis import responses
from edgespec.server.apis.lookups import LOOKUPS
from edgespec.server.apis.shape import Json
from edgespec.server.completion import ROUTES
from edgespec.server.errors import ApiError
from edgespec.server.service import Service
from edgespec.server.web.answering import Generating, LookingUp
from edgespec.server.web.guards import Access, Guard, response_to
from edgespec.server.web.jobs import Jobs

Endpoint = Callable[[Request], Awaitable[Response]]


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

    def answering(kind: type[Generating | LookingUp], path: str) -> Endpoint:
        async def answer(_: Request) -> Response:
            return kind(service, jobs, path)

        return answer

    def of_stored(look_up: Callable[[Service, str, Mapping[str, str]], Json]) -> Endpoint:
        async def answer(request: Request) -> Response:
            id, query = request.path_params["id"], request.query_params
            return await run_in_threadpool(lambda: JSONResponse(look_up(service, id, query)))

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
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}. The routes are {', '.join(known)}.")
        return response_to(ApiError.of(error), request.scope["path"])

    for path, endpoint in {"/health": health, "/metrics": metrics, "/v1/models": models}.items():
        route("GET", path, endpoint)
    route("GET", "/v1/models/{name:path}", one_model)
    for path in ROUTES:
        route("POST", path, answering(Generating, path))
    for path in LOOKUPS:
        route("GET" if path == "/props" else "POST", path, answering(LookingUp, path))
    route("GET", "/v1/responses/{id}", of_stored(responses.retrieve))
    route("DELETE", "/v1/responses/{id}", of_stored(responses.delete))
    route("GET", "/v1/responses/{id}/input_items", of_stored(responses.input_items))
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, access=access)
    if access.origins:  # outside the guard, because a browser asks first, and without the key
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app
