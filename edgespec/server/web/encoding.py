"""One request to an embedding model or a reranker, from its body to its response."""

import asyncio

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import ASGIApp, Send

from edgespec.server.encodings import ENCODINGS
from edgespec.server.errors import ApiError
from edgespec.server.service import EmbeddingService
from edgespec.server.web.answering import Answering
from edgespec.server.web.metrics import EncodingMetrics
from edgespec.server.web.open_requests import OpenRequest, OpenRequests

PARALLEL = 16  # requests that count as running, against the limit of those that wait


class Encodes(Answering[OpenRequest]):
    def __init__(self, service: EmbeddingService, requests: OpenRequests, metrics: EncodingMetrics, route: str) -> None:
        super().__init__(requests, OpenRequest(requests), route)
        self._service, self._metrics = service, metrics

    async def _answer(self, job: OpenRequest, data: bytes, send: Send) -> ASGIApp:
        self._requests.line_up(job)
        await job.unless_cancelled(job.turn.wait)
        call = await job.prepare(lambda: ENCODINGS[self._route](self._service, data))
        call.arrival = self.arrival
        try:
            outputs = await job.unless_cancelled(lambda: asyncio.wrap_future(self._service.core.submit(call.texts)))
        except Exception as error:
            raise ApiError.of(error, is_the_requests_fault=False) from error
        self.entry.prompt_tokens = call.tokens
        self._metrics.texts.inc(len(call.texts))
        self._metrics.prompt_tokens.inc(call.tokens)
        return await job.prepare(lambda: Response(to_json(call.response(outputs)), media_type="application/json"))
