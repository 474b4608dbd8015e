"""Packs the texts of all callers into passes, on a thread of its own. Callers take turns, a text at a time."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from edgespec.errors import EdgespecError
from edgespec.llama.encoder import Encoded, Encoder, Floats

CLOSED = "The model is closed. Load it again."


class Work:
    """One caller's texts. Cancelling its future drops those that are left."""

    def __init__(self, texts: Sequence[Encoded], width: int) -> None:
        self.texts, self.outputs = texts, np.empty((len(texts), width), np.float32)
        self.future: Future[Floats] = Future()
        self.taken = self.done = 0

    def end(self, error: BaseException | None = None) -> None:
        with suppress(InvalidStateError):  # it was cancelled, or has failed before
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(self.outputs)


class Packer:
    def __init__(self, encoder: Encoder, finish: Callable[[Floats], Floats | float], width: int) -> None:
        """`finish` turns a text's pooled state into its `width` outputs."""
        self._encoder, self._finish, self._width = encoder, finish, width
        self._line: deque[Work] = deque()
        self._lock, self._is_closed = threading.Lock(), False
        self._thread = ThreadPoolExecutor(1, "encoder")

    def submit(self, texts: Sequence[Encoded]) -> Work:
        work = Work(texts, self._width)
        with self._lock:
            if self._is_closed:
                raise EdgespecError(CLOSED)
            if texts:
                self._line.append(work)
                self._thread.submit(self._run)
            else:
                work.end()
        return work

    def close(self) -> None:
        """Returns once the encoder is idle. Callers who still wait get an error."""
        with self._lock:
            self._is_closed = True
            for work in self._line:
                work.end(EdgespecError(CLOSED))
        self._thread.shutdown()

    def _run(self) -> None:
        while places := self._take():
            self._run_pass(places)

    def _take(self) -> list[tuple[Work, int]]:
        """The texts of the next pass. The first that does not fit begins the pass after it."""
        places: list[tuple[Work, int]] = []
        tokens = 0
        with self._lock:
            while self._line:
                if (work := self._line[0]).future.done():
                    self._line.popleft()
                    continue
                tokens += len(work.texts[work.taken].tokens)
                if not self._encoder.has_room(len(places) + 1, tokens):
                    break
                places.append((self._line.popleft(), work.taken))
                work.taken += 1
                if work.taken < len(work.texts):
                    self._line.append(work)
        return places

    def _run_pass(self, places: list[tuple[Work, int]]) -> None:
        def is_unwanted() -> bool:
            return self._is_closed or all(work.future.done() for work, _ in places)

        try:
            states = self._encoder.run([work.texts[index] for work, index in places], is_unwanted)
            for (work, index), state in zip(places, states, strict=True):
                work.outputs[index] = self._finish(state)
                work.done += 1
                if work.done == len(work.texts):
                    work.end()
        except Exception as error:
            for work, _ in places:
                work.end(EdgespecError(CLOSED) if self._is_closed else error)
