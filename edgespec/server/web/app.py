"""The routes."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response

from edgespec.llama.files.purpose import Purpose
from edgespec.server.apis import responses
from edgespec.server.apis.lookups import EMBEDDING_LOOKUPS, LOOKUPS, Answer
from edgespec.server.apis.shape import Json
from edgespec.server.completion import ROUTES
from edgespec.server.encodings import ENCODINGS, wrong_model
from edgespec.server.errors import ApiError
from edgespec.server.service import EmbeddingService, Service
from edgespec.server.web.answering import Generating, LookingUp
from edgespec.server.web.encoding import Encodes
from edgespec.server.web.guards import Access, Guard, response_to
from edgespec.server.web.jobs import Jobs
from edgespec.server.web.metrics import EncodingMetrics
from edgespec.server.web.open_requests import OpenRequests

Endpoint = Callable[[Request], Awaitable[Response]]
POSTED = (*ROUTES, *ENCODINGS)


class Routes:
    """It begins with those that every model has."""

    def __init__(self, name: str, file: Path, requests: OpenRequests, registry: CollectorRegistry) -> None:
        self._app, self._name, self._requests = FastAPI(openapi_url=None), name, requests
        self._known: list[str] = []
        model = {"id": name, "object": "model", "created": int(file.stat().st_mtime), "owned_by": "edgespec"}

        async def models(_: Request) -> Response:
            return JSONResponse({"object": "list", "data": [model]})

        async def one_model(request: Request) -> Response:
            if request.path_params["name"] != name:
                raise ApiError(404, f"This server has only the model {name}.", "model", "model_not_found")
            return JSONResponse(model)

        async def health(_: Request) -> Response:
            return JSONResponse({"status": "ok", "requests": len(requests.open)})

        async def metrics(_: Request) -> Response:
            return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

        for path, endpoint in {"/health": health, "/metrics": metrics, "/v1/models": models}.items():
            self.add("GET", path, endpoint)
        self.add("GET", "/v1/models/{name:path}", one_model)

    def add(self, method: str, path: str, endpoint: Endpoint, is_listed: bool = True) -> None:
        """Clients differ in whether the address that they are given includes /v1."""
        self._known += [f"{method} {path}"] * is_listed
        bare = path.removeprefix("/v1")
        for alias in {path, bare, f"/v1{bare}"} - (set(POSTED) - {path}):
            self._app.add_route(alias, endpoint, [method])

    def add_answers(self, paths: Iterable[str], answering: Callable[[str], Response]) -> None:
        for path in paths:
            self.add("POST", path, endpoint_of(partial(answering, path)))

    def add_lookup(self, path: str, look_up: Callable[[bytes], Answer]) -> None:
        endpoint = endpoint_of(partial(LookingUp, look_up, self._requests, path))
        self.add("GET" if path == "/props" else "POST", path, endpoint)

    def app(self, purpose: Purpose, access: Access) -> FastAPI:
        """The routes that were not added are for another kind of model, and say so."""
        app, known = self._app, self._known

        async def refuse(request: Request, error: Exception) -> Response:
            if isinstance(error, HTTPException):
                error = ApiError(error.status_code, f"{error.detail}. The routes are {', '.join(known)}.")
            return response_to(ApiError.of(error), request.scope["path"])

        for path in (*POSTED, *LOOKUPS):
            if f"POST {path}" not in known and f"GET {path}" not in known:
                refusal = partial(response_to, wrong_model(self._name, purpose, path), path)
                self.add("POST", path, endpoint_of(refusal), is_listed=False)
        for kind in (ApiError, HTTPException):
            app.add_exception_handler(kind, refuse)
        app.add_middleware(Guard, access=access)
        if access.origins:  # outside the guard, because a browser asks first, and without the key
            app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
        return app


def endpoint_of(respond: Callable[[], Response]) -> Endpoint:
    async def answer(_: Request) -> Response:
        return respond()

    return answer


def make_app(service: Service, jobs: Jobs, access: Access) -> FastAPI:
    def of_stored(look_up: Callable[[Service, str, Mapping[str, str]], Json]) -> Endpoint:
        async def answer(request: Request) -> Response:
            id, query = request.path_params["id"], request.query_params
            return await run_in_threadpool(lambda: JSONResponse(look_up(service, id, query)))

        return answer

    routes = Routes(service.name, service.engine.model, jobs, jobs.metrics.registry)
    routes.add_answers(ROUTES, partial(Generating, service, jobs))
    for path, look_up in LOOKUPS.items():
        routes.add_lookup(path, partial(look_up, service))
    routes.add("GET", "/v1/responses/{id}", of_stored(responses.retrieve))
    routes.add("DELETE", "/v1/responses/{id}", of_stored(responses.delete))
    routes.add("GET", "/v1/responses/{id}/input_items", of_stored(responses.input_items))
    return routes.app("generation", access)


def make_embedding_app(service: EmbeddingService, requests: OpenRequests, access: Access) -> FastAPI:
    purpose, metrics = service.core.purpose, EncodingMetrics()
    routes = Routes(service.name, service.core.model, requests, metrics.registry)
    own = (path for path, kind in ENCODINGS.items() if kind.purpose == purpose)
    routes.add_answers(own, partial(Encodes, service, requests, metrics))
    for path, look_up in EMBEDDING_LOOKUPS.items():
        routes.add_lookup(path, partial(look_up, service))
    return routes.app(purpose, access)
