"""Keeps what was worked out from models' files, since reading one's header takes tens of milliseconds.

The cache is one file, which may be deleted: a line with a checksum, and then a JSON object of answers.
"""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from edgespec.kernels.loader import LLAMA_CPP_VERSION
from edgespec.llama.files.parts import paths_of
from edgespec.machine import disk
from edgespec.store import catalog
from edgespec.store.digests import Stamp

VERSION = 2  # of the questions and their answers
MOST_UNUSED = 5000  # answers that are kept beside those of the latest run
# Nanoseconds in which a file could change again and keep its times, where those have fractions of a second or not.
FINE_TICK, COARSE_TICK = 20_000_000, 2_000_000_000
Answer = TypeVar("Answer")  # anything that JSON gives back as it was


def has_settled(stamp: Stamp) -> bool:
    return time.time_ns() - stamp.changed_ns > (FINE_TICK if stamp.changed_ns % 1_000_000_000 else COARSE_TICK)


def stamps_of(*models: Path) -> tuple[Stamp, ...]:
    """Of all their parts."""
    return tuple(Stamp.of(part) for model in models for part in paths_of(model))


def checksum(content: bytes) -> bytes:
    """It covers the versions, so a file of any other one counts as damaged."""
    versions = repr((VERSION, version("edgespec"), LLAMA_CPP_VERSION)).encode()
    return hashlib.sha256(versions + content).hexdigest().encode()


class HeaderCache:
    def __init__(self) -> None:
        self._path = catalog.home() / "headers"
        self._stored: dict[str, Any] = {}  # the longest unused first
        self._used: dict[str, Any] = {}
        self._unsettled: set[str] = set()  # answers that serve this run alone
        with suppress(OSError):
            expected, _, content = self._path.read_bytes().partition(b"\n")
            if expected == checksum(content):
                self._stored = json.loads(content)

    def recall(
        self, question: str, models: Sequence[Path], work_out: Callable[[], Answer], doubts_no: bool = False
    ) -> Answer:
        """The answer may depend only on the question and the models' content. An exception is not remembered.

        With `doubts_no`, a false answer from an earlier run is worked out again.
        """
        stamps = stamps_of(*models)
        key = hashlib.sha256(repr((question, stamps)).encode()).hexdigest()[:32]
        if key not in self._used:
            if key in self._stored and (self._stored[key] or not doubts_no):
                self._used[key] = self._stored[key]
            else:
                is_settled = all(map(has_settled, stamps))
                self._used[key] = work_out()
                if not is_settled or stamps != stamps_of(*models):
                    self._unsettled.add(key)
        answer: Answer = self._used[key]
        return answer

    def close(self) -> None:
        """Saves any new answers. A cache that cannot be written only costs the next run some time."""
        used = {key: answer for key, answer in self._used.items() if key not in self._unsettled}
        if all(key in self._stored and self._stored[key] == answer for key, answer in used.items()):
            return
        unused = [(key, answer) for key, answer in self._stored.items() if key not in used]
        content = json.dumps(dict(unused[-MOST_UNUSED:]) | used).encode()
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with disk.replacing(self._path, ".headers-") as file:
                file.write(checksum(content) + b"\n" + content)
