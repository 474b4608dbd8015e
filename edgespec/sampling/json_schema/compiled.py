"""Reads a schema once, and keeps the result: an agent sends the same tools with every request."""

import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass

from edgespec.sampling.json_schema.cleaning import Cleaned, Part
from edgespec.sampling.json_schema.reader import MAX_SECONDS, Reader
from edgespec.sampling.json_schema.shapes import Node, Object

MAX_CACHED_BYTES = 64 << 20
# What a character of a schema and a step of its reading may take in memory, as upper estimates.
BYTES_PER_CHARACTER, BYTES_PER_CHARACTER_OF_A_PATTERN, BYTES_PER_STEP = 40, 400, 200
OBJECT: Part = {"type": ["object"]}


@dataclass(frozen=True)
class Compiled:
    root: Node
    cleaned: Cleaned
    unenforced: tuple[str, ...]  # keywords that its grammar leaves out, and parts that made no sense
    unknown_formats: tuple[str, ...]  # JSON Schema itself treats a format as a remark
    size: int  # in bytes

    @property
    def objects(self) -> list[Object]:
        """The shapes that a call's arguments may have: one for each branch."""
        return [shape for shape in self.root.shapes if isinstance(shape, Object)]

    @property
    def left_out(self) -> tuple[str, ...]:
        return (*self.unenforced, *(f"the unknown format {format}" for format in self.unknown_formats))


def compile_schema(source: str, is_object: bool, is_lenient: bool) -> Compiled:
    """Raises ValueError for one that is past a limit. So it does for one that is wrong, unless `is_lenient`."""
    cleaned = Cleaned(source, is_lenient)
    reader = Reader(cleaned, is_lenient)
    try:
        root = reader.read(cleaned.root, *[OBJECT] * is_object)
    except TimeoutError as error:
        raise ValueError(f"reading it takes longer than the limit of {MAX_SECONDS:g} seconds") from error
    unenforced = [*cleaned.faults, *reader.left_out]
    if not root.shapes:
        reason = next(iter(reader.contradictions), "no value can follow it")
        if not is_lenient:
            raise ValueError(reason)
        root, unenforced = Reader(cleaned, is_lenient).read(*[OBJECT] * is_object), [*unenforced, reason]
    size = sys.getsizeof(source) * BYTES_PER_CHARACTER + reader.steps * BYTES_PER_STEP
    size += sum(pattern.size for pattern in cleaned.patterns.values()) * BYTES_PER_CHARACTER_OF_A_PATTERN
    return Compiled(root, cleaned, tuple(dict.fromkeys(unenforced)), tuple(reader.unknown_formats), size)


class SchemaCache:
    """It drops the schemas that were used longest ago. Any thread may call it."""

    def __init__(self, max_bytes: int = MAX_CACHED_BYTES) -> None:
        self._max_bytes, self._bytes, self._lock = max_bytes, 0, threading.Lock()
        self._kept: OrderedDict[tuple[str, bool, bool], Compiled] = OrderedDict()

    def compiled(self, source: str, is_object: bool, is_lenient: bool) -> Compiled:
        key = source, is_object, is_lenient
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
        compiled = compile_schema(*key)
        with self._lock:
            if self._kept.setdefault(key, compiled) is compiled:
                self._bytes += compiled.size
            while self._bytes > self._max_bytes:
                self._bytes -= self._kept.popitem(last=False)[1].size
        return compiled
