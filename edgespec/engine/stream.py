"""The reader's side of a request: one stream at a time, or many from one thread."""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from edgespec.engine.driver import Driver
from edgespec.engine.output import TextOutput
from edgespec.engine.request import Request
from edgespec.replies import Chunk, Reply
from edgespec.sampling.grammar import InvalidReplyError, parsed_answer

Tag = TypeVar("Tag")


class Stream:
    """Yields a reply's chunks. Its work begins when it is first asked for one, and pauses soon after it is left."""

    def __init__(self, engine: object, driver: Driver, request: Request, output: TextOutput) -> None:
        self.reply: Reply = output.reply  # as far as it has been read
        self._engine = engine  # which would free the models if it were dropped
        self._driver, self._request, self._output = driver, request, output
        self._started = self._ended = False

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self._request.is_cancelled = True

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Chunk:
        if self._ended:
            raise StopIteration
        self._driver.check_open()
        self._request.unseen_rounds = 0
        try:
            self._start()
            if not self._has_news():
                self._driver.run_until(self._has_news)
        except BaseException:
            self.cancel()
            raise
        if chunk := self._take():
            return chunk
        raise StopIteration

    def cancel(self) -> None:
        """From any thread. The stream then ends, and its reply keeps the text so far, with no finish_reason."""
        self._ended = True
        self._driver.cancel(self._request)

    def _start(self) -> None:
        if not self._started:
            self._started = True
            self._driver.add(self._request)

    def _has_news(self) -> bool:
        return bool(self._output.ready) or self._request.is_over

    def _take(self) -> Chunk | None:
        """The next chunk, if there is one now."""
        request = self._request
        is_over = request.is_over  # first, because another thread may add the last chunks and then end the request
        if self._ended:
            return None
        if self._output.ready and not request.is_cancelled:
            return self._output.take()
        self._ended = is_over
        if not is_over or request.is_cancelled:
            return None
        if request.error:
            raise request.error
        rest = self._output.finish(request.finish_reason or "length")
        self._check_schema()
        return rest

    def _check_schema(self) -> None:
        """Of an answer that the model ended itself. One that a limit or a stop string cut short says so."""
        reply, form, sampling = self.reply, self._request.prompt.form, self._request.sampler.settings
        if sampling.json_schema is None or reply.finish_reason != "stop" or reply.stop_string is not None:
            return
        begun = form.begun if form and not form.is_thinking else None
        try:
            reply.parsed = parsed_answer((begun or "") + reply.content, sampling)
        except InvalidReplyError:
            reply.finish_reason = None
            raise


def announce(stream: Stream) -> None:
    """Before another thread begins to read it. Work for idle times gives way to it from now on."""
    stream._start()


def whole_reply(stream: Stream) -> Reply:
    """Reads it to its end."""
    for _ in stream:
        pass
    return stream.reply


class Update(NamedTuple):
    stream: Stream
    chunks: list[Chunk]
    has_ended: bool
    error: Exception | None  # that ended it


class Multiplexer(Generic[Tag]):
    """Reads many streams of one engine from one thread. Each is known by a tag of the caller's choice."""

    def __init__(self) -> None:
        self.streams: dict[Stream, Tag] = {}  # that have not ended

    def __enter__(self) -> "Multiplexer[Tag]":
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self.streams:
            stream.cancel()

    def add(self, stream: Stream, tag: Tag) -> None:
        self.streams[stream] = tag
        stream._start()

    def fail(self, error: Exception) -> list[tuple[Tag, Update]]:
        """Ends every stream with this error."""
        streams, self.streams = self.streams, {}
        for stream in streams:
            stream.cancel()
        return [(tag, Update(stream, [], True, error)) for stream, tag in streams.items()]

    def step(self) -> Iterator[tuple[Tag, Update]]:
        """Has one pass run, and then gives what is new."""
        if not self.streams:
            return
        driver = next(iter(self.streams))._driver
        before = driver.steps
        driver.run_until(lambda: driver.steps > before)
        for stream in [stream for stream in self.streams if stream._has_news()]:
            chunks, error = [], None
            try:
                while chunk := stream._take():
                    chunks.append(chunk)
            except Exception as raised:
                error = raised
            has_ended = stream._ended
            yield (
                self.streams.pop(stream) if has_ended else self.streams[stream],
                Update(stream, chunks, has_ended, error),
            )
