"""Between the event loop and the model, which runs on a thread of its own."""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from edgespec import Stream
from edgespec.engine.idle_prefill import IdlePrefill
from edgespec.engine.stream import Multiplexer, Update, announce
from edgespec.server.apis.shape import Reading
from edgespec.server.completion import Completion
from edgespec.server.errors import ApiError
from edgespec.server.web.metrics import Meter, Metrics
from edgespec.server.web.open_requests import STOPPING, OpenRequest, OpenRequests

# Waking the event loop and a client takes a core from the model, for as long as a small model's whole pass. So a
# stream's chunks are passed on no more often than this, which the eye does not notice.
DELIVERY_SECONDS = 0.1
Event = tuple[int, Update | Reading]  # of the choice with that number


class Choice(NamedTuple):
    job: "Job"
    number: int
    meter: Meter
    is_streamed: bool


class Job(OpenRequest):
    """A request that generates."""

    def __init__(self, jobs: "Jobs") -> None:
        super().__init__(jobs)
        self._jobs, self._arrived = jobs, time.perf_counter()
        self.events: asyncio.Queue[Event | ApiError] = asyncio.Queue()  # no longer than its prompts and replies
        self._streams: dict[int, Stream] = {}  # that are open, by choice

    def cancel(self, reason: ApiError) -> None:
        super().cancel(reason)
        for stream in self._streams.values():
            stream.cancel()
        self.events.put_nowait(reason)

    async def take_turn(self, make: Callable[[], Completion]) -> Completion:
        """Far back in the line, a request is prepared twice: at once to find its faults, and again in its turn."""
        self._jobs.line_up(self)
        if not self.turn.is_set():
            with self._jobs.metrics.far_back():
                await self.prepare(lambda: make().check())
                await self.unless_cancelled(self.turn.wait)
        completion = await self.prepare(make)
        await self.open_choices(completion)
        return completion

    async def open_choices(self, completion: Completion) -> None:
        """No more than could run at once, so that other requests can get a turn between them."""
        while completion.has_unopened and len(self._streams) < self._jobs.parallel:
            is_watched = completion.is_streamed and completion.shape.shows_reading
            watcher = self._watcher(len(completion.replies)) if is_watched else None
            number, stream = await self.prepare(partial(completion.open_next, watcher))
            self._streams[number] = stream
            meter = Meter(self._jobs.metrics, self._arrived)
            self._jobs.start(stream, Choice(self, number, meter, completion.is_streamed))

    async def updates(self, completion: Completion) -> AsyncIterator[Event]:
        """Until every choice has ended. Raises ApiError if one fails."""
        while self._streams:
            event = await self.events.get()
            if self._failure or isinstance(event, ApiError):
                raise self._failure or STOPPING
            number, update = event
            if isinstance(update, Update) and update.error:
                raise ApiError.of(update.error, is_the_requests_fault=False)
            yield event
            if isinstance(update, Update) and update.has_ended:
                del self._streams[number]
                await self.open_choices(completion)

    def _watcher(self, number: int) -> Callable[[int, int], None]:
        """The model's thread calls it before each pass that reads a choice's prompt."""
        began = 0.0

        def tell(done: int, total: int) -> None:
            nonlocal began
            began = began or time.perf_counter()
            event = number, Reading(done, total, time.perf_counter() - began)
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self.events.put_nowait, event)

        return tell


class Jobs(OpenRequests):
    def __init__(self, parallel: int, max_waiting: int, metrics: Metrics, prefill: IdlePrefill | None) -> None:
        super().__init__(parallel, max_waiting)
        self.metrics, self._prefill = metrics, prefill
        self._inbox: queue.SimpleQueue[tuple[Stream, Choice] | None] = queue.SimpleQueue()  # None only wakes the thread
        self._held: dict[Choice, Update] = {}  # of streams
        self._delivered = 0.0
        threading.Thread(target=self._run_model, name="model", daemon=True).start()

    def start(self, stream: Stream, choice: Choice) -> None:
        announce(stream)
        self._inbox.put((stream, choice))

    def expect_after(self, completion: Completion) -> None:
        """Has the next turn of its conversation read, once no request is left."""
        if self._prefill and (turn := completion.next_turn()):
            self._prefill.expect(turn)
            self._inbox.put(None)

    def close(self) -> None:
        super().close()
        self._inbox.put(None)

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
        """All at once. A reply's first chunk and its end never wait."""
        is_due = time.perf_counter() >= self._delivered + DELIVERY_SECONDS
        for choice, update in updates:
            choice.meter.count(update)
            if choice.is_streamed or update.has_ended:
                earlier = self._held[choice].chunks if choice in self._held else []
                self._held[choice] = update._replace(chunks=earlier + update.chunks)
                is_due |= update.has_ended or len(update.stream.reply.tokens) == len(update.chunks)
        if not (is_due and self._held):
            return
        wanted, self._held, self._delivered = list(self._held.items()), {}, time.perf_counter()

        def deliver() -> None:
            for choice, update in wanted:
                choice.job.events.put_nowait((choice.number, update))

        with suppress(RuntimeError):  # the loop has closed
            wanted[0][0].job.loop.call_soon_threadsafe(deliver)
