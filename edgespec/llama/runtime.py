"""llama.cpp's process-wide state: its log, its start-up, and our kernels inside it."""

import ctypes
import functools
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import llama_cpp

from edgespec.kernels.loader import Kernels, KernelsUnavailableError

log = logging.getLogger("edgespec.llama")  # llama.cpp's lines go here, at DEBUG level
LIBRARY: ctypes.CDLL = llama_cpp.llama_cpp._lib
ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR


@dataclass
class NativeCall:
    """What happened while llama.cpp had control."""

    errors: list[str] = field(default_factory=list)
    interrupted: bool = False

    @property
    def reason(self) -> str:
        return self.errors[0].split(": ", 1)[-1] if self.errors else "llama.cpp gave no reason"


class CurrentCall(threading.local):
    call: NativeCall | None = None


current = CurrentCall()


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace")
    log.debug("%s", line)
    if level == ERROR_LEVEL and current.call:
        current.call.errors.append(line.strip())


@contextmanager
def native_call(chatty: bool = True) -> Iterator[NativeCall]:
    """Collects llama.cpp's errors. If the call logs even when all is well, Ctrl-C waits for its end.

    That is because an exception raised inside a callback is lost.
    """
    current.call = call = NativeCall()
    defers = (
        chatty
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if defers:
        signal.signal(signal.SIGINT, lambda *_: setattr(call, "interrupted", True))
    try:
        yield call
    finally:
        current.call = None
        if defers:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if call.interrupted:
            raise KeyboardInterrupt


@functools.cache
def start() -> Kernels | KernelsUnavailableError:
    """Starts llama.cpp, once. Returns our kernels, or why they cannot run."""
    llama_cpp.llama_log_set(on_log, None)
    with native_call():
        llama_cpp.llama_backend_init()
    try:
        return Kernels(LIBRARY, llama_cpp.__version__)
    except KernelsUnavailableError as error:
        return error


def has_gpu() -> bool:
    start()
    # The RPC backend also counts as support for offloading, so look for a device: GPU (1) or integrated GPU (2).
    LIBRARY.ggml_backend_dev_by_type.restype = ctypes.c_void_p
    return any(LIBRARY.ggml_backend_dev_by_type(kind) for kind in (1, 2))


@functools.cache  # keeps the callback alive
def on_abort(handler: Callable[[str], None]) -> object:
    """Has `handler` called when one of llama.cpp's assertions fails. The process aborts if it returns."""
    callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda message: handler(message.decode(errors="replace")))
    LIBRARY.ggml_set_abort_callback(callback)
    return callback
