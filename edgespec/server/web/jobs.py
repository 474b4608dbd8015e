"""Between the event loop and the model, which runs on a thread of its own."""

import asyncio
import itertools
import queue
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from edgespec import Stream
from edgespec.cancellation import cancelled_by
from edgespec.engine.idle_prefill import IdlePrefill
from edgespec.engine.stream import Multiplexer, Update, announce
from edgespec.server.completion import Completion
from edgespec.server.errors import ApiError
from edgespec.server.web.metrics import Meter, Metrics

Result = TypeVar("Result")
STOPPING = ApiError(503, "The server is stopping.")
PREPARING_AT_ONCE = 4  # requests that are parsed, tokenised or given their grammars
ABANDONED_AT_ONCE = 4  # further threads, in which native code may finish for a client that has left
READY_AHEAD = 16  # waiting requests that are prepared. The others are kept as their bodies, which take far less memory
LARGE_BODY = 1 << 20  # bytes. Larger ones are prepared in turns: llama.cpp tokenises in 80 times the text's memory
MAX_HELD_BYTES = 128 << 20  # of the bodies of all open requests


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
        self._awaited: asyncio.Future[Any] | None = None
        self._is_cancelled = threading.Event()  # for the thread that prepares it
        self.turn = asyncio.Event()  # is set once it is near enough to the head of the line
        self.held_bytes = 0

    def cancel(self, reason: ApiError) -> None:
        self._failure = self._failure or reason
        self._is_cancelled.set()
        if self._awaited:
            self._awaited.cancel()
        for stream in self._streams.values():
            stream.cancel()
        self.events.put_nowait(reason)

    def hold(self, size: int) -> None:
        """Counts a part of its body against the limit of memory."""
        if self._jobs.held_bytes + size > MAX_HELD_BYTES:
            message = f"The open requests have {MAX_HELD_BYTES >> 20} MiB together, which is the limit."
            raise ApiError(429, f"{message} Try again later.", code="queue_full")
        self.held_bytes += size
        self._jobs.held_bytes += size

    async def prepare(self, work: Callable[[], Result]) -> Result:
        """Runs it on another thread, where it ends early if the job is cancelled."""

        def cancellable() -> Result:
            with cancelled_by(self._is_cancelled):
                return work()

        async def run() -> Result:
            if self.held_bytes > LARGE_BODY:
                return await self.loop.run_in_executor(self._jobs.thread_for_large, cancellable)
            async with self._jobs.preparing:
                return await self.loop.run_in_executor(self._jobs.threads, cancellable)

        return await self._unless_cancelled(run)

    async def take_turn(self, make: Callable[[], Completion]) -> Completion:
        """Far back in the line, a request is prepared twice: at once to find its faults, and again in its turn."""
        self._jobs.line_up(self)
        if not self.turn.is_set():
            with self._jobs.metrics.far_back():
                await self.prepare(lambda: make().check())
                await self._unless_cancelled(self.turn.wait)
        completion = await self.prepare(make)
        await self.open_choices(completion)
        return completion

    async def _unless_cancelled(self, start: Callable[[], Awaitable[Result]]) -> Result:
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

    def __init__(self, parallel: int, max_waiting: int, metrics: Metrics, prefill: IdlePrefill | None) -> None:
        self.parallel, self._max_waiting, self.metrics, self._prefill = parallel, max_waiting, metrics, prefill
        self.open: set[Job] = set()
        self.held_bytes = 0
        self.preparing = asyncio.Semaphore(PREPARING_AT_ONCE)
        self.threads = ThreadPoolExecutor(PREPARING_AT_ONCE + ABANDONED_AT_ONCE, "prepare")
        self.thread_for_large = ThreadPoolExecutor(1, "prepare-large")
        self._line: dict[Job, None] = {}  # those that generate, in the order of their arrival
        self._inbox: queue.SimpleQueue[tuple[Stream, Choice] | None] = queue.SimpleQueue()  # None only wakes the thread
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

    def line_up(self, job: Job) -> None:
        if job in self.open:
            self._line[job] = None
            self._give_turns()

    def leave(self, job: Job) -> None:
        job.cancel(ApiError(400, "The client hung up."))
        if job in self.open:
            self.open.remove(job)
            self.held_bytes -= job.held_bytes
            self._line.pop(job, None)
            self._give_turns()

    def start(self, stream: Stream, choice: Choice) -> None:
        announce(stream)
        self._inbox.put((stream, choice))

    def expect_after(self, completion: Completion) -> None:
        """Has the next turn of its conversation read, once no request is left."""
        if self._prefill and (turn := completion.next_turn()):
            self._prefill.expect(turn)
            self._inbox.put(None)

    def close(self) -> None:
        self._is_closed = True
        for job in self.open:
            job.cancel(STOPPING)
        self._inbox.put(None)

    def _give_turns(self) -> None:
        for job in itertools.islice(self._line, self.parallel + READY_AHEAD):
            job.turn.set()

    def _run_model(self) -> None:
        reader = Multiplexer[Choice]()
        while True:
            try:
                while not reader.streams or not self._inbox.empty():
                    if self._inbox.empty() and self._prefill and self._prefill.step():
                        continue
                    if arrival := self._inbox.get():
                        reader.add(*arrival)
                    elif self._is_closed:
                        return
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
