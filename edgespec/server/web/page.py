"""Serves the chat page, whose files are in server/page/."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from edgespec.server.errors import ApiError
from edgespec.server.web.endpoints import Route

FOLDER = Path(__file__).parents[1] / "page"
# Not from `mimetypes`, which asks the system, and some call a script plain text.
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}
# Even if a reply's text became markup, it could run nothing and fetch nothing.
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # or a link's host would be looked up as soon as it is shown
    "referrer-policy": "same-origin",  # under no-referrer, some browsers give a POST the origin `null`
    "cache-control": "no-cache",  # a browser asks each time, so it never mixes the files of two releases
    "vary": "accept",
}


def routes() -> Iterator[Route]:
    """They need no key, and are / and paths below /page/."""
    files = {path.relative_to(FOLDER).as_posix(): path for path in FOLDER.rglob("*") if path.suffix in MEDIA_TYPES}

    async def file(request: Request) -> Response:
        if (name := request.path_params.get("name", "index.html")) not in files:
            raise ApiError(404, "The chat page has no such file. The page itself is at /.")
        data = await run_in_threadpool(files[name].read_bytes)
        headers = HEADERS | {"etag": f'"{hashlib.sha256(data).hexdigest()[:32]}"'}
        if headers["etag"] in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(data, 200, headers, MEDIA_TYPES[files[name].suffix])

    async def root(request: Request) -> Response:
        """Only a browser that opens a page asks for XHTML. Java's client asks for HTML, whatever it wants."""
        if "application/xhtml+xml" in request.headers.get("accept", ""):
            return await file(request)
        return PlainTextResponse("Ollama is running", headers={"vary": "accept"})  # apps compare these very words

    yield Route("GET", "/", root)  # each answers HEAD too
    yield Route("GET", "/page/{name:path}", file)
