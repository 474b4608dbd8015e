"""The library: loads a model, and guards it against any order of calls from any thread."""

import numbers
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from edgespec.chat.messages import Message, is_text, parse_messages
from edgespec.engine import timing
from edgespec.engine.pipeline import Pipeline
from edgespec.errors import EdgespecError, SettingsError
from edgespec.llama.context import Watch
from edgespec.progress import Progress, no_progress
from edgespec.replies import Chunk, Reply
from edgespec.settings import Loading, Sampling, Speculation, check_range
from edgespec.store import names

Messages = Sequence[Message | Mapping[str, object]]
Prompt = str | Sequence[int] | Messages
LOADING, SAMPLING, SPECULATION = Loading(), Sampling(), Speculation()


def load(
    model: str | os.PathLike[str],
    draft: str | os.PathLike[str] | None = "auto",
    loading: Loading = LOADING,
    *,
    on_notice: Callable[[str], None] | None = None,
    on_progress: Progress | None = None,
) -> "Engine":
    """Loads a model, by its path or by any name that `edgespec run` takes. A named one is pulled if need be.

    `draft` is a second such model, None, or "auto" for the best one on this machine. `on_notice` hears what was
    chosen for you, and `on_progress` a stage's name, how much of it is done, and its size.
    """
    progress, named = on_progress or no_progress, [] if draft is None or draft in ("auto", "none") else [draft]
    target, *drafts = names.fetch([os.fspath(name) for name in (model, *named)], progress)
    chosen: Path | Literal["auto"] | None = drafts[0] if drafts else "auto" if draft == "auto" else None
    return Engine(Pipeline(target, chosen, loading, on_notice or (lambda _: None), progress))


class Engine:
    """A loaded model; `load` makes one. Close it, or use it in a `with` block.

    Any thread may call it, and calls wait for each other. It writes one reply at a time.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.model: Path = pipeline.file.path
        self.draft: Path | None = pipeline.draft_path
        self.context_size: int = pipeline.target.context_size
        self._lock = threading.RLock()
        self._busy = self._closing = False
        self._writing: Generator[Chunk, None, None] | None = None  # the reply that was last advanced
        self._free = weakref.finalize(self, pipeline.close)
        self._free.atexit = False  # another thread may be in the middle of a pass

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the models. A reply that another thread is writing is cancelled first."""
        self._closing = True
        with self._lock:
            if self._busy:
                self._closing = False
                raise EdgespecError("An engine cannot be closed from inside one of its callbacks. Cancel the stream.")
            self._switch_to(None)
            self._free()

    def generate(
        self, prompt: str | Sequence[int], sampling: Sampling = SAMPLING, speculation: Speculation = SPECULATION
    ) -> Reply:
        """Continues a text, or a list of token ids, without the chat template."""
        return self._whole(prompt, sampling, speculation)

    def chat(
        self, messages: str | Messages, sampling: Sampling = SAMPLING, speculation: Speculation = SPECULATION
    ) -> Reply:
        """Answers a conversation, or one message from the user."""
        return self._whole(
            [Message("user", messages)] if isinstance(messages, str) else messages, sampling, speculation
        )

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling = SAMPLING,
        speculation: Speculation = SPECULATION,
        *,
        on_reading: Callable[[int, int], None] | None = None,
        make_room: Callable[[int], Prompt | None] | None = None,
    ) -> "Stream":
        """As `generate` for a text or token ids, and as `chat` for messages. Bad input is refused here, at once.

        `on_reading` hears how many tokens of a long prompt are read, and how many there are. `make_room` is told the
        reply's length if the context fills, and may return a shorter prompt to go on from.
        """
        cancelled, this = threading.Event(), weakref.proxy(self)  # the pipeline must not keep its engine alive
        watch = Watch(on_reading or (lambda *_: None), lambda: cancelled.is_set() or this._closing)

        def shorter(length: int) -> list[int] | None:
            prompt = make_room(length) if make_room else None
            return None if prompt is None else this.encode(prompt)

        with self._open() as pipeline:
            return Stream(self, *pipeline.stream(self.encode(prompt), sampling, speculation, watch, shorter), cancelled)

    def encode(self, prompt: Prompt) -> list[int]:
        """The tokens that the model would read. Raises PromptTooLongError if they leave no room for a reply."""
        with self._open() as pipeline:
            if isinstance(prompt, str):
                if not is_text(prompt):
                    raise EdgespecError("The prompt holds a lone surrogate, which is not text. Remove it.")
                return pipeline.encode(prompt)
            if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
                raise SettingsError(
                    f"A prompt is a text, or a list of messages or token ids, not {type(prompt).__name__}."
                )
            if not prompt or isinstance(prompt[0], numbers.Integral):
                return pipeline.check_length(self._token_ids(prompt))
            return pipeline.encode(parse_messages(list(prompt)))

    def decode(self, tokens: Sequence[int]) -> str:
        with self._open() as pipeline:
            return b"".join(map(pipeline.vocabulary.piece, self._token_ids(tokens))).decode(errors="replace")

    def forget(self) -> None:
        """Empties the caches and the drafters' memories, as if no text had been seen."""
        with self._alone(None) as pipeline:
            pipeline.forget()

    def time_passes(self, widest: int = 8) -> dict[str, list[float]]:
        """Seconds for a pass of the "target" over 1 to `widest` tokens, and of a "draft" model (no head) over one."""
        check_range("The widest pass", widest, 1, min(timing.WIDEST, self.context_size - 1))
        with self._alone(None) as pipeline:
            return timing.time_passes(pipeline.target, pipeline.draft, widest)

    def _whole(self, prompt: Prompt, sampling: Sampling, speculation: Speculation) -> Reply:
        with self._lock, self.stream(prompt, sampling, speculation) as stream:
            for _ in stream:
                pass
        return stream.reply

    def _token_ids(self, tokens: Sequence[object]) -> list[int]:
        ids = [int(token) for token in tokens if isinstance(token, numbers.Integral)]
        if len(ids) < len(tokens):
            raise SettingsError("A list of token ids must hold whole numbers, and nothing else.")
        for token in (min(ids, default=0), max(ids, default=0)):
            check_range("A token id", token, 0, self._pipeline.vocabulary.size - 1)
        return ids

    def _switch_to(self, chunks: Generator[Chunk, None, None] | None) -> None:
        if self._writing and self._writing is not chunks:
            self._writing.close()
        self._writing = chunks

    @contextmanager
    def _open(self) -> Iterator[Pipeline]:
        with self._lock:
            if not self._free.alive:
                raise EdgespecError("This engine is closed. Load the model again.")
            yield self._pipeline

    @contextmanager
    def _alone(self, chunks: Generator[Chunk, None, None] | None) -> Iterator[Pipeline]:
        """For what changes the models' caches. It ends any reply but this one."""
        with self._open() as pipeline:
            if self._busy:
                raise EdgespecError(
                    "An engine cannot generate from inside one of its own callbacks. Load a second one."
                )
            try:
                self._busy = True
                self._switch_to(chunks)
                yield pipeline
            finally:
                self._busy = False


class Stream:
    """Yields a reply's chunks, and does the work only while it is asked for the next."""

    def __init__(
        self, engine: Engine, reply: Reply, chunks: Generator[Chunk, None, None], cancelled: threading.Event
    ) -> None:
        self.reply = reply  # as far as it has come
        self._engine, self._chunks, self._cancelled = engine, chunks, cancelled
        self._started = self._ended = False

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Chunk:
        if self._ended or self._cancelled.is_set():
            raise StopIteration
        with self._engine._open():
            if self._started and self._engine._writing is not self._chunks:
                raise EdgespecError("Another call took the engine from this stream. Finish one reply before the next.")
            with self._engine._alone(self._chunks):
                self._started = self._ended = True
                chunk = next(self._chunks)
                self._ended = False
        return chunk

    def cancel(self) -> None:
        """From any thread. The stream then ends, and its reply keeps the text so far, with no finish_reason."""
        self._cancelled.set()
