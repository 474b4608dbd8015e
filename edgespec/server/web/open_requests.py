"""The HTTP requests that are open: their limits, their order, and the threads on which they are prepared."""

import asyncio
import itertools
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from edgespec.cancellation import cancelled_by
from edgespec.server.errors import ApiError

Result = TypeVar("Result")
STOPPING = ApiError(503, "The server is stopping.")
PREPARING_AT_ONCE = 4  # requests that are parsed, tokenised or given their grammars
ABANDONED_AT_ONCE = 4  # further threads, in which native code may finish for a client that has left
READY_AHEAD = 16  # waiting requests that are prepared. The others are kept as their bodies, which take far less memory
LARGE_BODY = 1 << 20  # bytes. Larger ones are prepared in turns: llama.cpp tokenises in 80 times the text's memory
MAX_HELD_BYTES = 128 << 20  # of the bodies of all open requests


class OpenRequest:
    """It is used on the event loop's thread alone."""

    def __init__(self, requests: "OpenRequests") -> None:
        self._requests, self.loop = requests, asyncio.get_running_loop()
        self._failure: ApiError | None = None
        self._awaited: asyncio.Future[Any] | None = None
        self._is_cancelled = threading.Event()  # for the thread that prepares it
        self.turn = asyncio.Event()  # is set once it is near enough to the head of the line
        self.held_bytes = 0

    def cancel(self, reason: ApiError) -> None:
        self._failure = self._failure or reason
        self._is_cancelled.set()
        if self._awaited:
            self._awaited.cancel()

    def hold(self, size: int) -> None:
        """Counts a part of its body against the limit of memory."""
        if self._requests.held_bytes + size > MAX_HELD_BYTES:
            message = f"The open requests have {MAX_HELD_BYTES >> 20} MiB together, which is the limit."
            raise ApiError(429, f"{message} Try again later.", code="queue_full")
        self.held_bytes += size
        self._requests.held_bytes += size

    async def prepare(self, work: Callable[[], Result]) -> Result:
        """Runs it on another thread, where it ends early if the request is cancelled."""

        def cancellable() -> Result:
            with cancelled_by(self._is_cancelled):
                return work()

        async def run() -> Result:
            if self.held_bytes > LARGE_BODY:
                return await self.loop.run_in_executor(self._requests.thread_for_large, cancellable)
            async with self._requests.preparing:
                return await self.loop.run_in_executor(self._requests.threads, cancellable)

        return await self.unless_cancelled(run)

    async def unless_cancelled(self, start: Callable[[], Awaitable[Result]]) -> Result:
        if self._failure:
            raise self._failure
        self._awaited = awaited = asyncio.ensure_future(start())
        await asyncio.wait([awaited])
        self._awaited = None
        if self._failure:
            if not awaited.cancelled():
                awaited.exception()  # or asyncio would log it as one that nobody saw
            raise self._failure
        return awaited.result()


Opened = TypeVar("Opened", bound=OpenRequest)


class OpenRequests:
    """Those that run and those that wait."""

    def __init__(self, parallel: int, max_waiting: int) -> None:
        self.parallel, self._max_waiting = parallel, max_waiting
        self.open: set[OpenRequest] = set()
        self.held_bytes = 0
        self.preparing = asyncio.Semaphore(PREPARING_AT_ONCE)
        self.threads = ThreadPoolExecutor(PREPARING_AT_ONCE + ABANDONED_AT_ONCE, "prepare")
        self.thread_for_large = ThreadPoolExecutor(1, "prepare-large")
        self._line: dict[OpenRequest, None] = {}  # those that need the model, in the order of their arrival
        self._is_closed = False

    @contextmanager
    def join(self, request: Opened) -> Iterator[Opened]:
        if self._is_closed:
            raise STOPPING
        if len(self.open) >= self.parallel + self._max_waiting:
            message = f"{self._max_waiting} requests are waiting already. Try again later."
            raise ApiError(429, message, code="queue_full")
        self.open.add(request)
        try:
            yield request
        finally:
            self.leave(request)

    def line_up(self, request: OpenRequest) -> None:
        if request in self.open:
            self._line[request] = None
            self._give_turns()

    def leave(self, request: OpenRequest) -> None:
        request.cancel(ApiError(400, "The client hung up."))
        if request in self.open:
            self.open.remove(request)
            self.held_bytes -= request.held_bytes
            self._line.pop(request, None)
            self._give_turns()

    def close(self) -> None:
        self._is_closed = True
        for request in self.open:
            request.cancel(STOPPING)

    async def closed(self) -> None:
        """After `close`, once the responses are sent."""

    def _give_turns(self) -> None:
        for request in itertools.islice(self._line, self.parallel + READY_AHEAD):
            request.turn.set()
