"""The native side of a context's recurrent layers; see src/ggml/states.h and src/compute/recurrence.h."""

import ctypes
import itertools
import mmap
from collections.abc import Sequence
from typing import NamedTuple

from edgespec.kernels.loader import Attachment, Kernels

LOG_ENTRIES = 96
NONE = -1
OWN = 0  # the copy that is a text's own state


class Step(NamedTuple):
    """One token's effect on a state."""

    row: int  # of the pass; NONE replays an update from the log
    entry: int  # of the log, to replay or to write; NONE for a token that will never be taken back
    source: int  # the copy of the state that it follows
    target: int  # the copy that it leaves; NONE if no token follows it


class Run(ctypes.Structure):
    _fields_ = (("state", ctypes.c_void_p), ("steps", ctypes.POINTER(ctypes.c_int32)), ("count", ctypes.c_int))


def run_of(state: mmap.mmap, steps: Sequence[Step]) -> Run:
    numbers = (ctypes.c_int32 * (len(Step._fields) * len(steps)))(*itertools.chain.from_iterable(steps))
    return Run(ctypes.addressof(ctypes.c_char.from_buffer(state)), numbers, len(steps))


class RecurrentLayers:
    def __init__(self, kernels: Kernels, attachment: Attachment) -> None:
        self._library, self._attachment = kernels.library, ctypes.byref(attachment)
        self._library.edgespec_state_bytes.restype = self._library.edgespec_log_bytes.restype = ctypes.c_size_t
        self._library.edgespec_take_over_states.restype = ctypes.c_bool
        self._planned: object = None  # what the native side points to

    def take_over(self, context: int, slots: int) -> bool:
        """Says whether its kind of memory is known. Its passes then compute nothing, until one is planned."""
        return bool(self._library.edgespec_take_over_states(self._attachment, ctypes.c_void_p(context), slots))

    @property
    def state_bytes(self) -> int:
        """After a first pass. It is 0 if the model does something with a state that the kernels lack."""
        return int(self._library.edgespec_state_bytes(self._attachment))

    @property
    def log_bytes(self) -> int:
        return int(self._library.edgespec_log_bytes(self._attachment))

    def plan(self, runs: Sequence[tuple[mmap.mmap, Sequence[Step]]]) -> None:
        """For the next pass: each text's state and steps. The states must outlive that pass."""
        self._planned = planned = (Run * len(runs))(*itertools.starmap(run_of, runs))
        self._library.edgespec_plan_states(self._attachment, planned, len(runs))

    def replay(self, state: mmap.mmap, entries: Sequence[int]) -> None:
        """At once, and on this thread alone."""
        run = run_of(state, [Step(NONE, entry, OWN, OWN) for entry in entries])
        if entries:
            self._library.edgespec_replay(self._attachment, ctypes.byref(run))
