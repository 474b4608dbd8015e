"""Lets coroutines wait for replies. One thread runs the passes for all of them, and lives only while they wait."""

import asyncio
import functools
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from edgespec.cancellation import cancelled_by
from edgespec.engine.stream import Stream, whole_reply
from edgespec.replies import Chunk, Reply

Result = TypeVar("Result")
LINGER = 1.0  # seconds that the thread waits for more work. A new one would have to start a new team of OpenMP


async def off_the_loop(work: Callable[[], Result]) -> Result:
    """For short work in Python, such as a template's or a grammar's. It ends early if the task is cancelled."""
    is_unwanted = threading.Event()

    def cancellable() -> Result:
        with cancelled_by(is_unwanted):
            return work()

    try:
        return await asyncio.to_thread(cancellable)
    finally:
        is_unwanted.set()


class Waiter(NamedTuple):
    stream: Stream
    is_ready: Callable[[], bool]
    future: "asyncio.Future[None]"

    def wake(self, error: BaseException | None) -> None:
        def settle() -> None:
            if not self.future.done():
                self.future.set_exception(error) if error else self.future.set_result(None)

        try:
            self.future.get_loop().call_soon_threadsafe(settle)
        except RuntimeError:  # its loop has closed
            self.stream.cancel()


class Waiters:
    """Of one engine, from any event loops."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: tuple[Waiter, ...] = ()  # it is replaced whole, so that it can be read without the lock
        self._has_thread = False

    async def whole(self, stream: Stream) -> Reply:
        """The loop is woken once, at the end."""
        await self._wait(stream, lambda: stream._request.is_over)
        return whole_reply(stream)

    async def next_chunk(self, stream: Stream) -> Chunk | None:
        if not stream._ended:
            stream._request.unseen_rounds = 0  # so it pauses if its reader leaves
            await self._wait(stream, stream._has_news)
        return next(stream, None)

    async def _wait(self, stream: Stream, is_ready: Callable[[], bool]) -> None:
        """Whatever ends the wait early cancels the reply."""
        try:
            stream._start()
            if is_ready():
                return await asyncio.sleep(0)  # other tasks get their turn all the same
            waiter = Waiter(stream, is_ready, asyncio.get_running_loop().create_future())
            with self._changed:
                self._waiting += (waiter,)
                self._changed.notify()
                if not self._has_thread:
                    threading.Thread(target=self._run, name="edgespec-async", daemon=True).start()
                    self._has_thread = True
            await waiter.future
        except BaseException:
            stream.cancel()
            raise

    def _run(self) -> None:
        while self._has_work():
            self._run_passes()

    def _has_work(self) -> bool:
        with self._changed:
            self._has_thread = bool(self._changed.wait_for(lambda: self._waiting, LINGER))
            return self._has_thread

    def _run_passes(self) -> None:
        """Until a coroutine has something to read."""
        driver, error = self._waiting[0].stream._driver, None
        try:
            driver.run_until(lambda: any(waiter.is_ready() for waiter in self._waiting))
        except BaseException as raised:  # no single request is to blame, so none can go on
            error = raised
        with self._changed:
            woken = {one.future: one for one in self._waiting if error or driver.is_closed or one.is_ready()}
            self._waiting = tuple(one for one in self._waiting if one.future not in woken)
        for waiter in woken.values():
            if error:
                waiter.stream.cancel()
            waiter.wake(error)


class AsyncStream:
    """Yields a reply's chunks to `async for`. It pauses soon after it is left, and a cancelled task cancels it."""

    def __init__(self, waiters: Waiters, open_stream: Callable[[], Stream]) -> None:
        self._waiters, self._open = waiters, open_stream
        self._stream: Stream | None = None
        self._is_cancelled = False

    @property
    def reply(self) -> Reply:
        """As far as it has been read."""
        return self._stream.reply if self._stream else Reply(0)

    async def __aenter__(self) -> "AsyncStream":
        await self._opened()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def __aiter__(self) -> "AsyncStream":
        return self

    async def __anext__(self) -> Chunk:
        if not self._is_cancelled and (chunk := await self._waiters.next_chunk(await self._opened())):
            return chunk
        raise StopAsyncIteration

    def cancel(self) -> None:
        """From any thread. The stream then ends, and its reply keeps the text so far, with no finish_reason."""
        self._is_cancelled = True
        if self._stream:
            self._stream.cancel()

    async def _opened(self) -> Stream:
        try:
            self._stream = self._stream or await off_the_loop(self._open)
        except BaseException:
            self.cancel()
            raise
        if self._is_cancelled:
            self._stream.cancel()
        return self._stream


async def read_all(waiters: Waiters, count: int, open_stream: Callable[[int], Stream], at_once: int) -> list[Reply]:
    """The replies in their order. If one fails, the others are cancelled."""
    replies: dict[int, Reply] = {}
    unopened = iter(range(count))

    async def read() -> None:
        for index in unopened:
            replies[index] = await waiters.whole(await off_the_loop(functools.partial(open_stream, index)))

    readers = [asyncio.ensure_future(read()) for _ in range(min(count, at_once))]
    try:
        await asyncio.gather(*readers)
    finally:
        for reader in readers:
            reader.cancel()
        await asyncio.gather(*readers, return_exceptions=True)  # so their replies are cancelled when this returns
    return [replies[index] for index in range(count)]
