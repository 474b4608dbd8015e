"""The routes."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from edgespec.llama.files.purpose import Purpose
from edgespec.server.apis import responses
from edgespec.server.apis.lookups import EMBEDDING_LOOKUPS, LOOKUPS, Answer
from edgespec.server.apis.shape import Json
from edgespec.server.completion import ROUTES
from edgespec.server.encodings import ENCODINGS, wrong_model
from edgespec.server.errors import ApiError
from edgespec.server.log_entry import Entry
from edgespec.server.model_facts import settings_in_use
from edgespec.server.offered import Models, OneModel
from edgespec.server.service import EmbeddingService, Service
from edgespec.server.stored_responses import StoredResponses
from edgespec.server.web import encoding, listing, ollama, page
from edgespec.server.web.answering import Generating, LookingUp
from edgespec.server.web.endpoints import Endpoint
from edgespec.server.web.guards import LOCAL_ORIGINS, Access, Guard, response_to
from edgespec.server.web.jobs import Jobs
from edgespec.server.web.metrics import EncodingMetrics, Metrics
from edgespec.server.web.open_requests import OpenRequests
from edgespec.server.web.request_log import RequestLog
from edgespec.store.model_settings import ModelSettings

POSTED = (*ROUTES, *ENCODINGS)
Log = Callable[[Entry], None]


class Served(NamedTuple):
    app: ASGIApp
    requests: OpenRequests


class Routes:
    """Of two for one path, the first counts. Those that every server has come last."""

    def __init__(self, models: Models, requests: OpenRequests, registry: CollectorRegistry, access: Access) -> None:
        self._app, self._models, self._requests = FastAPI(openapi_url=None), models, requests
        self._registry, self._access = registry, access
        self._known: dict[str, None] = {}

    def add(self, method: str, path: str, endpoint: Endpoint, is_listed: bool = True) -> None:
        """Clients differ in whether the address that they are given includes /v1."""
        self._known |= {f"{method} {path}": None} if is_listed else {}
        bare = path.removeprefix("/v1")
        for alias in {path, bare, f"/v1{bare}"} - (set(POSTED) - {path}):
            self._app.add_route(alias, endpoint, [method])

    def add_answers(self, paths: Iterable[str], answering: Callable[[str], Response]) -> None:
        for path in paths:
            self.add("POST", path, endpoint_of(partial(answering, path)))

    def add_lookup(self, path: str, look_up: Callable[[bytes], Answer]) -> None:
        endpoint = endpoint_of(partial(LookingUp, look_up, self._requests, path))
        self.add("GET" if path == "/props" else "POST", path, endpoint)

    def add_stored(self, store: StoredResponses) -> None:
        def endpoint(look_up: Callable[[StoredResponses, str, Mapping[str, str]], Json]) -> Endpoint:
            async def answer(request: Request) -> Response:
                id, query = request.path_params["id"], request.query_params
                return await run_in_threadpool(lambda: JSONResponse(look_up(store, id, query)))

            return answer

        self.add("GET", "/v1/responses/{id}", endpoint(responses.retrieve))
        self.add("DELETE", "/v1/responses/{id}", endpoint(responses.delete))
        self.add("GET", "/v1/responses/{id}/input_items", endpoint(responses.input_items))

    def refuse_others(self, name: str, purpose: Purpose) -> None:
        """The routes that were not added are for another kind of model, and say so."""
        for path in (*POSTED, *LOOKUPS):
            if f"POST {path}" not in self._known and f"GET {path}" not in self._known:
                refusal = partial(response_to, wrong_model(name, purpose, path), path)
                self.add("POST", path, endpoint_of(refusal), is_listed=False)

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def app(self, log: Log) -> ASGIApp:
        app, access = self._app, self._access

        async def health(_: Request) -> Response:
            return JSONResponse({"status": "ok", "requests": len(self._requests.open)})

        async def refuse(request: Request, error: Exception) -> Response:
            if isinstance(error, HTTPException):
                error = ApiError(error.status_code, f"{error.detail}. The routes are {', '.join(self._known)}.")
            return response_to(ApiError.of(error), request.scope["path"])

        self.add("GET", "/health", health)
        self.add("GET", "/metrics", self.metrics)
        for route in (*listing.routes_for(self._models), *ollama.routes_for(self._models, access, self._requests)):
            self.add(*route)
        for method, path, endpoint in page.routes():
            app.add_route(path, endpoint, [method])
        for kind in (ApiError, HTTPException):
            app.add_exception_handler(kind, refuse)
        app.add_middleware(Guard, access=access)
        # Outside the guard, because a browser asks first, and without the key.
        app.add_middleware(CORSMiddleware, access.origins, ["*"], ["*"], allow_origin_regex=LOCAL_ORIGINS.pattern)
        return RequestLog(app, log)


def endpoint_of(respond: Callable[[], Response]) -> Endpoint:
    async def answer(_: Request) -> Response:
        return respond()

    return answer


def generating(service: Service, access: Access, log: Log, max_queue: int, reads_ahead: bool = True) -> Served:
    engine = service.engine
    jobs = Jobs(engine.parallel, max_queue, Metrics(engine), engine.idle_prefill if reads_ahead else None)
    model = OneModel(settings_in_use(service), engine.model, engine.context_size, engine.draft, jobs.open, log)
    routes = Routes(model, jobs, jobs.metrics.registry, access)
    routes.add_answers(ROUTES, partial(Generating, service, jobs))
    for path, look_up in LOOKUPS.items():
        routes.add_lookup(path, partial(look_up, service))
    routes.add_stored(service.responses)
    routes.refuse_others(service.name, "generation")
    return Served(routes.app(model.log), jobs)


def embedding(service: EmbeddingService, access: Access, log: Log, max_queue: int) -> Served:
    core, metrics, requests = service.core, EncodingMetrics(), OpenRequests(encoding.PARALLEL, max_queue)
    model = OneModel(ModelSettings(service.name), core.model, core.context_size, None, requests.open, log)
    routes = Routes(model, requests, metrics.registry, access)
    own = (path for path, kind in ENCODINGS.items() if kind.purpose == core.purpose)
    routes.add_answers(own, partial(encoding.Encodes, service, requests, metrics))
    for path, look_up in EMBEDDING_LOOKUPS.items():
        routes.add_lookup(path, partial(look_up, service))
    routes.refuse_others(service.name, core.purpose)
    return Served(routes.app(model.log), requests)
