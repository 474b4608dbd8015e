"""ggml's devices: the CPU, GPUs, and those of remote workers."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from edgespec.llama import runtime
from edgespec.llama.runtime import function

CPU, GPU, INTEGRATED_GPU = 0, 1, 2  # ggml_backend_dev_type


@dataclass(frozen=True)
class Device:
    handle: int

    @property
    def description(self) -> str:
        """A GPU's name, or a worker's address."""
        return str(function("ggml_backend_dev_description", c_char_p, c_void_p)(self.handle).decode(errors="replace"))

    def free_memory(self) -> int:
        free, total = c_size_t(), c_size_t()
        ask = function("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
        ask(self.handle, free, total)
        return free.value


def of_kind(kind: int) -> list[Device]:
    """On this machine. Workers are never registered with ggml, so that only a model that names them gets them."""
    runtime.start()
    count = function("ggml_backend_dev_count", c_size_t)()
    handles = map(function("ggml_backend_dev_get", c_void_p, c_size_t), range(count))
    return [Device(handle) for handle in handles if function("ggml_backend_dev_type", c_int, c_void_p)(handle) == kind]


def gpus() -> list[Device]:
    """Integrated ones only where there are no others, as in llama.cpp."""
    return of_kind(GPU) or of_kind(INTEGRATED_GPU)


def as_list(devices: Sequence[Device]) -> c_void_p:
    """The null-terminated array that llama.cpp takes. The pointer keeps it alive."""
    return ctypes.cast((c_void_p * (len(devices) + 1))(*(device.handle for device in devices)), c_void_p)
