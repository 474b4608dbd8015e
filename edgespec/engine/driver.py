"""Lets threads share a scheduler. There is no thread of its own: one of those that wait runs the steps for all."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edgespec.cancellation import Cancelled, cancelled_by
from edgespec.engine.request import Request
from edgespec.engine.scheduler import Scheduler
from edgespec.errors import EdgespecError


class Driver:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.steps = 0
        self.is_closed = False
        self._changed = threading.Condition()
        self._owner: int | None = None  # the thread that has the scheduler
        self._urgent = 0  # threads that want it for something other than a step, and go first
        self._readers = 0  # threads that are using the vocabulary
        self._arrived = threading.Event()  # a request has, since work for idle times began

    def add(self, request: Request) -> None:
        with self._changed:
            self.check_open()
            self.scheduler.add(request)
            self._arrived.set()

    def cancel(self, request: Request) -> None:
        with self._changed:
            request.is_cancelled = True
            self._changed.notify_all()

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Returns early if the engine is closed. The condition must come true as steps are run."""
        self._refuse_callback("generate", "Load a second one.")
        try:
            while self._take_turn(lambda: is_done() or self.is_closed, is_urgent=False):
                self.scheduler.step()
                self._end_turn()
        finally:
            self._end_turn()

    @property
    def is_wanted(self) -> bool:
        """For something other than a step. Work for idle times must then stop."""
        return self.is_closed or bool(self._urgent)

    @contextmanager
    def while_idle(self) -> Iterator[None]:
        """For work in Python that can wait. It ends with Cancelled if a request is open, or arrives."""
        self._arrived.clear()
        if self._has_work():
            raise Cancelled
        with cancelled_by(self._arrived):
            yield

    @contextmanager
    def idle_turn(self) -> Iterator[None]:
        """For a pass that can wait. Raises Cancelled if a request is open."""
        try:
            if not self._take_turn(self._has_work, is_urgent=False):
                raise Cancelled
            self.scheduler.admission.retire()  # a cancelled request still has its slot
            yield
        finally:
            self._end_turn()

    def check_open(self) -> None:
        if self.is_closed:
            raise EdgespecError("This engine is closed. Load the model again.")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Keeps the engine open. It does not wait for a step, or hold one up."""
        with self._changed:
            self.check_open()
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For what changes the KV caches. Running requests are set aside, and go on afterwards."""
        self._refuse_callback("empty its caches", "Do that after the reply.")
        try:
            self._take_turn(lambda: False, is_urgent=True)
            self.check_open()
            self.scheduler.set_all_aside()
            yield
        finally:
            self._end_turn()

    def close(self, free: Callable[[], object]) -> None:
        """Cancels every request, and calls `free` once no thread is using the models."""
        self._refuse_callback("be closed", "Cancel the stream.")
        with self._changed:
            self.is_closed = True
            while True:
                for request in self.scheduler.requests():
                    request.is_cancelled = True
                self._changed.notify_all()
                if self._owner is None and not self._readers:
                    break
                self._changed.wait()
            try:
                self.scheduler.admission.retire()  # so that their texts are saved, without their guesses
            finally:
                free()

    def _has_work(self) -> bool:
        return self.is_closed or bool(self.scheduler.open_requests())

    def _take_turn(self, is_needless: Callable[[], bool], is_urgent: bool) -> bool:
        def is_free() -> bool:
            return self._owner is None and (is_urgent or not self._urgent)

        with self._changed:
            self._urgent += is_urgent
            try:
                self._changed.wait_for(lambda: is_needless() or is_free())
            finally:
                self._urgent -= is_urgent
                if is_urgent:
                    self._changed.notify_all()
            if is_needless():
                return False
            self._owner = threading.get_ident()
            return True

    def _end_turn(self) -> None:
        with self._changed:
            if self._owner == threading.get_ident():
                self._owner = None
                self.steps += 1
                self._changed.notify_all()

    def _refuse_callback(self, action: str, remedy: str) -> None:
        if self._owner == threading.get_ident():
            raise EdgespecError(f"An engine cannot {action} from inside one of its own callbacks. {remedy}")
