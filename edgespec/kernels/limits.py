"""Measures the two limits of a pass: how fast the machine reads memory, and how fast it multiplies int8."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from edgespec.kernels.loader import Kernels

WAYS_TO_READ = 5  # see src/compute/probes.h


class Limits:
    def __init__(self, kernels: Kernels, threads: int, size: int = 1 << 30) -> None:
        """`size` bytes are read each time. It must be far more than the CPU's caches hold."""
        self._library = kernels.library
        self._library.edgespec_multiply_add.restype = ctypes.c_int64
        self._isa = ctypes.c_void_p(kernels.instruction_sets[kernels.chosen_set()])
        self._threads = threads
        self._memory = np.ones((threads, size // threads), np.uint8)  # NumPy asks for huge pages, as the kernels do

    def bandwidth(self, way: int) -> float:
        """Bytes a second."""

        def read(thread: int) -> int:
            part = self._memory[thread]
            start = -part.ctypes.data % 64
            address, size = ctypes.c_void_p(part.ctypes.data + start), ctypes.c_size_t(len(part) - start)
            self._library.edgespec_read_memory(self._isa, address, size, way)
            return size.value

        return self._rate(read)

    def int8_peak(self) -> float:
        """Multiply-adds a second."""
        return self._rate(lambda _: self._library.edgespec_multiply_add(self._isa, ctypes.c_int64(2_000_000)))

    def _rate(self, work: Callable[[int], int]) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            started = time.perf_counter()
            return sum(pool.map(work, range(self._threads))) / (time.perf_counter() - started)
