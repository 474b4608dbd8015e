"""Requests wait in line for the model, which runs on a thread of its own."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from edgespec import Chunk, Reply, Stream
from edgespec.server.errors import ApiError

# An empty list says that the request was found good, and has begun. Then come rounds, and then a reply or an error.
Event = list[Chunk] | Reply | ApiError
STOPPING = ApiError(503, "The server is stopping.")


def refuse_to_start() -> Stream:
    raise STOPPING


class Job:
    def __init__(self, start: Callable[[], Stream], streams: bool) -> None:
        self._start, self._streams = start, streams
        self._loop = asyncio.get_running_loop()
        self._stream: Stream | None = None
        self._cancelled = threading.Event()
        self.events: asyncio.Queue[Event] = asyncio.Queue()  # a reply is no longer than the context
        self.future: Future[None] | None = None

    def cancel(self, reason: ApiError) -> None:
        """Whether it waits or runs. On the event loop's thread."""
        self._cancelled.set()
        if self.future and self.future.cancel():
            self._start = refuse_to_start  # the executor holds the job until its turn; it need not hold the request
        if self._stream:
            self._stream.cancel()
        self.events.put_nowait(reason)

    def run(self) -> None:
        try:
            with self._start() as self._stream:
                if not self._cancelled.is_set():
                    self._write(self._stream)
        except Exception as error:
            self._tell(ApiError.of(error, is_the_requests_fault=not self._stream))

    def _write(self, stream: Stream) -> None:
        self._tell([])
        chunks = []
        for chunk in stream:
            chunks.append(chunk)
            if self._streams and chunk.ends_round:  # each wakes the event loop, which takes a core from the model
                self._tell(chunks)
                chunks = []
        if self._streams and chunks:
            self._tell(chunks)
        if stream.reply.finish_reason:
            self._tell(stream.reply)

    def _tell(self, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)


class Line:
    """It is used on the event loop's thread alone."""

    def __init__(self, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self._model_thread = ThreadPoolExecutor(1, "model")
        self.jobs: set[Job] = set()  # the one that runs, and those that wait
        self._is_open = True

    def join(self, job: Job) -> None:
        if not self._is_open:
            raise STOPPING
        if len(self.jobs) > self._max_waiting:
            raise ApiError(
                429, f"{self._max_waiting} requests are waiting already. Try again later.", code="queue_full"
            )
        self.jobs.add(job)
        job.future = self._model_thread.submit(job.run)

    def leave(self, job: Job) -> None:
        job.cancel(ApiError(400, "The client hung up."))
        self.jobs.discard(job)

    def close(self) -> None:
        self._is_open = False
        for job in self.jobs:
            job.cancel(STOPPING)
