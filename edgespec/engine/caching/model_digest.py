"""Names a model by the content that was loaded, whatever has happened to its files since.

A file is hashed once. Its digest is then remembered by its inode and its time of change, which no program can set.
"""

import hashlib
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from edgespec.machine import disk
from edgespec.progress import Progress
from edgespec.store.catalog import home

SETTLED_AFTER = 2  # seconds since a file changed; until then, a coarse clock could give another change the same time
SAMPLES, SAMPLE_SIZE = 256, 512  # bytes that are read in any case, since some file systems keep no time of change
BLOCK = 8 << 20
MAX_REMEMBERED = 200


class Stamp(NamedTuple):
    inode: tuple[int, int]  # with its device
    size: int
    modified_ns: int
    changed_ns: int


def stamp_of(path: Path) -> Stamp | None:
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return Stamp((found.st_dev, found.st_ino), found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class WeightFiles:
    """The parts of a model, and its adapters. Make it before any of them is opened."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.stamps = {path.absolute(): stamp_of(path) for path in paths}

    def digests(self, progress: Progress) -> list[bytes] | None:
        """Once they are loaded. None if one has changed meanwhile, since nobody then knows what was read."""
        with suppress(OSError):
            found = [digest_of(path, stamp, progress) for path, stamp in self.stamps.items() if stamp]
            if all(stamp and stamp == stamp_of(path) for path, stamp in self.stamps.items()):
                return found
        return None

    def are_overwritten(self) -> bool:
        """That changes the weights which are mapped from a file. Putting a new file in its place does not."""
        pairs = ((stamp, stamp_of(path)) for path, stamp in self.stamps.items())
        return any(then and now and now.inode == then.inode and now != then for then, now in pairs)


def digest_of(path: Path, stamp: Stamp, progress: Progress) -> bytes:
    is_settled = time.time() - stamp.changed_ns / 1e9 >= SETTLED_AFTER
    with path.open("rb", buffering=0) as file:
        note = home() / "digests" / hashlib.sha256(repr(tuple(stamp)).encode() + sample(file, stamp.size)).hexdigest()
        digest = hashlib.sha256()
        with suppress(OSError):
            if len(remembered := note.read_bytes()) == digest.digest_size:
                return remembered
        file.seek(0)
        while block := file.read(BLOCK):
            digest.update(block)
            progress(f"Checking {path.name}", min(file.tell(), stamp.size), stamp.size)
    if is_settled and stamp == stamp_of(path):
        remember(note, digest.digest())
    return digest.digest()


def sample(file: BinaryIO, size: int) -> bytes:
    pieces = []
    for index in range(SAMPLES):
        file.seek(index * size // SAMPLES)
        pieces.append(file.read(SAMPLE_SIZE))
    return b"".join(pieces)


def remember(note: Path, digest: bytes) -> None:
    """If that fails, the next start hashes the file again."""
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(note, ".edgespec-digest-") as file:
            file.write(digest)
        for old in sorted(note.parent.iterdir(), key=os.path.getmtime)[:-MAX_REMEMBERED]:
            old.unlink()
