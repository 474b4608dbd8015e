"""Between the event loop and the model, which runs on a thread of its own."""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from edgespec import Stream
from edgespec.engine.stream import Multiplexer, Update
from edgespec.server.completion import Completion
from edgespec.server.errors import ApiError
from edgespec.server.web.metrics import Meter, Metrics

Result = TypeVar("Result")
STOPPING = ApiError(503, "The server is stopping.")
PREPARING_THREADS = 4  # that parse, tokenise and compile grammars


class Choice(NamedTuple):
    job: "Job"
    number: int
    meter: Meter
    is_streamed: bool


class Job:
    """One HTTP request. It is used on the event loop's thread alone."""

    def __init__(self, jobs: "Jobs") -> None:
        self._jobs, self._arrived = jobs, time.perf_counter()
        self.loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[tuple[int, Update] | ApiError] = asyncio.Queue()  # no longer than its replies
        self._streams: dict[int, Stream] = {}  # that are open, by choice
        self._failure: ApiError | None = None
        self._preparing: asyncio.Future[Any] | None = None

    def cancel(self, reason: ApiError) -> None:
        self._failure = self._failure or reason
        if self._preparing:
            self._preparing.cancel()
        for stream in self._streams.values():
            stream.cancel()
        self.events.put_nowait(reason)

    async def prepare(self, work: Callable[[], Result]) -> Result:
        """Runs it on another thread, unless the job is cancelled first."""
        if not self._failure:
            self._preparing = self.loop.run_in_executor(self._jobs.preparing, work)
            await asyncio.wait([self._preparing])
        if self._failure or not self._preparing:
            raise self._failure or STOPPING
        result: Result = self._preparing.result()
        return result

    async def open_choices(self, completion: Completion) -> None:
        """No more than could run at once, so that other requests can get a turn between them."""
        while completion.has_unopened and len(self._streams) < self._jobs.parallel:
            number, stream = await self.prepare(completion.open_next)
            self._streams[number] = stream
            meter = Meter(self._jobs.metrics, self._arrived)
            self._jobs.start(stream, Choice(self, number, meter, completion.is_streamed))

    async def updates(self, completion: Completion) -> AsyncIterator[tuple[int, Update]]:
        """Until every choice has ended. Raises ApiError if one fails."""
        while self._streams:
            event = await self.events.get()
            if self._failure or isinstance(event, ApiError):
                raise self._failure or STOPPING
            number, update = event
            if update.error:
                raise ApiError.of(update.error, is_the_requests_fault=False)
            yield event
            if update.has_ended:
                del self._streams[number]
                await self.open_choices(completion)


class Jobs:
    """Those that run and those that wait."""

    def __init__(self, parallel: int, max_waiting: int, metrics: Metrics) -> None:
        self.parallel, self._max_waiting, self.metrics = parallel, max_waiting, metrics
        self.open: set[Job] = set()
        self.preparing = ThreadPoolExecutor(PREPARING_THREADS, "prepare")
        self._inbox: queue.SimpleQueue[tuple[Stream, Choice] | None] = queue.SimpleQueue()
        self._is_closed = False
        threading.Thread(target=self._run_model, name="model", daemon=True).start()

    @contextmanager
    def join(self) -> Iterator[Job]:
        if self._is_closed:
            raise STOPPING
        if len(self.open) >= self.parallel + self._max_waiting:
            message = f"{self._max_waiting} requests are waiting already. Try again later."
            raise ApiError(429, message, code="queue_full")
        self.open.add(job := Job(self))
        try:
            yield job
        finally:
            self.leave(job)

    def leave(self, job: Job) -> None:
        job.cancel(ApiError(400, "The client hung up."))
        self.open.discard(job)

    def start(self, stream: Stream, choice: Choice) -> None:
        self._inbox.put((stream, choice))

    def close(self) -> None:
        self._is_closed = True
        for job in self.open:
            job.cancel(STOPPING)
        self._inbox.put(None)

    def _run_model(self) -> None:
        reader = Multiplexer[Choice]()
        while True:
            try:
                while not reader.streams or not self._inbox.empty():
                    if not (arrival := self._inbox.get()):
                        return
                    reader.add(*arrival)
                self._pass_on(list(reader.step()))
            except BaseException as error:  # no single request is to blame, so none can go on
                self._pass_on(reader.fail(ApiError.of(error, is_the_requests_fault=False)))

    def _pass_on(self, updates: list[tuple[Choice, Update]]) -> None:
        """All at once, because waking the event loop takes a core from the model."""
        for choice, update in updates:
            choice.meter.count(update)
        wanted = [(choice, update) for choice, update in updates if choice.is_streamed or update.has_ended]

        def deliver() -> None:
            for choice, update in wanted:
                choice.job.events.put_nowait((choice.number, update))

        if wanted:
            with suppress(RuntimeError):  # the loop has closed
                wanted[0][0].job.loop.call_soon_threadsafe(deliver)
