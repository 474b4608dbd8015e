"""One request, from its body to the last byte of its response. A client that hangs up gives up its place at once."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Generic

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from edgespec.server.apis.arrival import LOADING_HEADER, Arrival
from edgespec.server.apis.fields import read_json
from edgespec.server.apis.lookups import Answer
from edgespec.server.apis.shape import Reading, Shape
from edgespec.server.completion import ROUTES, Completion
from edgespec.server.errors import ApiError
from edgespec.server.log_entry import HUNG_UP
from edgespec.server.service import Service
from edgespec.server.web.guards import read_body, response_to
from edgespec.server.web.jobs import Job, Jobs
from edgespec.server.web.open_requests import Opened, OpenRequest, OpenRequests
from edgespec.server.web.request_log import entry_of

PING_SECONDS = 10.0  # of silence in a stream. Proxies and clients give up on one that stays silent for long


@contextmanager
def meanwhile(work: Coroutine[Any, Any, None]) -> Iterator["asyncio.Task[None]"]:
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()


class Answering(Response, Generic[Opened]):
    def __init__(self, requests: OpenRequests, job: Opened, route: str) -> None:
        super().__init__()
        self._requests, self._job, self._route = requests, job, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self.entry, self.arrival = entry_of(scope), Arrival.after(request.headers.get(LOADING_HEADER, ""))
        try:
            with self._requests.join(self._job) as job:
                data = await read_body(request, job.hold)
                with meanwhile(self._watch(job, receive)):
                    rest = await self._answer(job, data, send)
        except ClientDisconnect:
            rest = Response(status_code=400)
        except Exception as error:
            rest = response_to(ApiError.of(error), self._route)
        await rest(scope, receive, send)  # the job has left before the client hears of it, and sends its next

    async def _watch(self, job: Opened, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.entry.failure = HUNG_UP
        self._requests.leave(job)

    async def _answer(self, job: Opened, data: bytes, send: Send) -> ASGIApp:
        """Returns what is still to be sent."""
        raise NotImplementedError


class LookingUp(Answering[OpenRequest]):
    def __init__(self, look_up: Callable[[bytes], Answer], requests: OpenRequests, route: str) -> None:
        super().__init__(requests, OpenRequest(requests), route)
        self._look_up = look_up

    async def _answer(self, job: OpenRequest, data: bytes, send: Send) -> ASGIApp:
        def look_up() -> Response:
            answer = self._look_up(data)
            if isinstance(answer, dict):
                return JSONResponse(answer)
            return StreamingResponse(answer, media_type="application/json")

        return await job.prepare(look_up)


class EventStream:
    """Its status is sent with its first bytes, so that a request which fails before those still gets its own."""

    def __init__(self, send: Send, kind: type[Shape]) -> None:
        self._send, self._sending, self._kind = send, asyncio.Lock(), kind
        self._clock = asyncio.get_running_loop().time
        self._last_sent = self._clock()
        self.has_begun = False
        self.shape: Shape | None = None  # once its opening events are out

    async def write(self, data: bytes) -> None:
        if self.has_begun and not data:
            return
        async with self._sending:
            if not self.has_begun:
                self.has_begun = True
                headers = [(b"content-type", self._kind.media_type.encode()), (b"cache-control", b"no-cache")]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            self._last_sent = self._clock()

    def ending(self, data: bytes) -> ASGIApp:
        return lambda *_: self._send({"type": "http.response.body", "body": data})

    async def keep_alive(self, body: bytes) -> None:
        """A request may still wait to be parsed, so this looks for itself whether it asks for a stream."""
        await asyncio.sleep(PING_SECONDS)
        if not self._kind.comment or (not self.has_begun and not asks_for_stream(body)):
            return
        while True:
            if self._clock() - self._last_sent >= PING_SECONDS:
                await self.write(self._kind.comment + (self.shape.encode(self.shape.ping()) if self.shape else b""))
            await asyncio.sleep(self._last_sent + PING_SECONDS - self._clock())


def asks_for_stream(body: bytes) -> bool:
    try:
        return b'"stream"' in body and read_json(body).get("stream") is True
    except ApiError:
        return False


async def whole(job: Job, completion: Completion) -> ASGIApp:
    async for _ in job.updates(completion):
        pass
    return await asyncio.to_thread(lambda: JSONResponse(completion.shape.whole(completion.replies)))


class Generating(Answering[Job]):
    def __init__(self, service: Service, jobs: Jobs, route: str) -> None:
        super().__init__(jobs, Job(jobs), route)
        self._service, self._jobs = service, jobs
        self._answered: Completion | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await super().__call__(scope, receive, send)
        if self._answered:  # not before, or rendering the next turn would hold up the response
            self._jobs.expect_after(self._answered)

    async def _answer(self, job: Job, data: bytes, send: Send) -> ASGIApp:
        stream = EventStream(send, kind := ROUTES[self._route].shape_type)
        completion: Completion | None = None
        try:
            with meanwhile(stream.keep_alive(data)):
                completion = await job.take_turn(lambda: Completion(self._service, self._route, data))
                completion.shape.arrival = self.arrival
                rest = await (
                    self._stream(job, completion, stream) if completion.is_streamed else whole(job, completion)
                )
                self._answered = completion
                return rest
        except Exception as error:
            if not stream.has_begun:
                raise
            failure = ApiError.of(error)
            self.entry.failure = self.entry.failure or failure.status
            return stream.ending(
                kind.encode(stream.shape.failure(failure) if stream.shape else [kind.refusal(failure)])
            )
        finally:
            self.entry.count(completion.replies if completion else ())

    async def _stream(self, job: Job, completion: Completion, stream: EventStream) -> ASGIApp:
        shape, replies = completion.shape, completion.replies
        await stream.write(shape.encode(shape.opening(completion.choices, replies[0])))
        stream.shape = shape
        async for index, update in job.updates(completion):
            if isinstance(update, Reading):
                events = shape.reading(index, update, replies[index])
            else:
                events = shape.pieces(index, update.chunks, replies[index], update.has_ended)
            await stream.write(shape.encode(events))
            await asyncio.sleep(0)  # with rounds queued up nothing else yields, and a hang-up would go unnoticed
        return stream.ending(shape.encode(shape.closing(replies)) + shape.last_line)
