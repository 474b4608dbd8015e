"""Lets long work in Python end early, when whoever wanted it has left."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_signal: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


class Cancelled(BaseException):
    """It is no Exception, so that code which tries something else after a failure lets it through."""


@contextmanager
def cancelled_by(signal: threading.Event) -> Iterator[None]:
    """For the work of this thread."""
    token = _signal.set(signal)
    try:
        yield
    finally:
        _signal.reset(token)


def check_cancelled() -> None:
    """A loop whose length a request decides calls this in each turn."""
    if (signal := _signal.get()) and signal.is_set():
        raise Cancelled
