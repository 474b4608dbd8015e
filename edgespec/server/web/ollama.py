"""The routes of Ollama's API that need no loaded model."""

from collections.abc import Iterator
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from edgespec.errors import EdgespecError
from edgespec.server.apis.fields import parse
from edgespec.server.errors import ApiError
from edgespec.server.offered import Models
from edgespec.server.ollama import descriptions
from edgespec.server.ollama.named import Named
from edgespec.server.web.endpoints import Route
from edgespec.server.web.guards import Access, read_body
from edgespec.server.web.open_requests import OpenRequests
from edgespec.server.web.pulling import Pulling, Pulls

VERSION = "0.24.0"  # of the Ollama whose API this follows. Apps choose their features by it
SETTINGS = "Give a model another name or settings of its own in models.toml, or put a GGUF file in the store."
NO_ACCOUNT = "edgespec runs models on this machine, and has no account at ollama.com."
# What each route would do, and what to do instead.
NOT_OFFERED = {
    "POST /api/create": ("create models", SETTINGS),
    "POST /api/copy": ("copy models", "Give the model an alias in models.toml."),
    "POST /api/blobs/{digest}": ("take files", SETTINGS),
    "HEAD /api/blobs/{digest}": ("take files", SETTINGS),
    "DELETE /api/delete": ("delete models", "Run `edgespec rm` on its machine."),
    "POST /api/push": ("push models", "Upload the file that `edgespec list --json` names to a hub."),
    "POST /api/me": ("sign in", NO_ACCOUNT),
    "POST /api/signout": ("sign out", NO_ACCOUNT),
    "POST /api/experimental/web_search": ("search the web", NO_ACCOUNT),
    "POST /api/experimental/web_fetch": ("fetch pages", NO_ACCOUNT),
}


async def refuse(action: str, remedy: str, _: Request) -> Response:
    raise ApiError(501, f"This server does not {action}. {remedy}")


def routes_for(models: Models, access: Access, requests: OpenRequests) -> Iterator[Route]:
    pulls = Pulls(models, access)

    async def version(_: Request) -> Response:
        return JSONResponse({"version": VERSION})

    async def tags(_: Request) -> Response:
        return await run_in_threadpool(lambda: JSONResponse(descriptions.tags(models.offered())))

    async def ps(_: Request) -> Response:
        return JSONResponse(await run_in_threadpool(descriptions.loaded, models.running()))

    async def show(request: Request) -> Response:
        body = await run_in_threadpool(parse, Named, await read_body(request, lambda _: None))
        running = models.running()
        try:
            return await run_in_threadpool(
                lambda: JSONResponse(descriptions.shown(models.find(body.meant), running, bool(body.verbose)))
            )
        except EdgespecError as error:
            raise ApiError.of(error, is_the_requests_fault=False) from error

    async def pull(_: Request) -> Response:
        return Pulling(pulls, requests)

    yield Route("GET", "/api/version", version)
    yield Route("GET", "/api/tags", tags)
    yield Route("GET", "/api/ps", ps)
    yield Route("POST", "/api/show", show)
    yield Route("POST", "/api/pull", pull)
    for route, reasons in NOT_OFFERED.items():
        method, path = route.split()
        yield Route(method, path, partial(refuse, *reasons))
