"""Keeps prefixes in a folder, so that they outlast the process. Several models and processes may share the folder."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from edgespec.engine.caching import prefix_files
from edgespec.engine.caching.prefix_files import Head, UnusableFileError
from edgespec.engine.caching.saved_prefixes import WORTH_A_COPY, usable
from edgespec.errors import SetupError
from edgespec.machine import disk, memory
from edgespec.model import SavedSlot, Slot, shared_length

WORTH_A_FILE = 256  # tokens that the folder lacks
GROWTH = 0.25  # by which a text must outgrow its file, so that a long conversation is not written at every turn
ABANDONED_AFTER = 600  # seconds since a half-written file last changed
HEX = "[0-9a-f]" * 16
ANY_FILE, SCRATCH = f"{HEX}-{HEX}.prefix", ".edgespec-prefix-"


def prepare(folder: Path) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise SetupError(f"Cannot keep a cache in {folder}: {reason}. Give `cache_dir` a folder of yours.") from error


class DiskCache:
    """Only the thread that runs the scheduler calls it. Another one does the writing."""

    def __init__(self, folder: Path, capacity: int, identity: object, notify: Callable[[str], None]) -> None:
        """`identity` is all that the keys and values depend on, beside the tokens. `capacity` is in bytes."""
        self._folder, self._capacity, self._notify = folder, capacity, notify
        self._identity = hashlib.sha256(repr((prefix_files.VERSION, identity)).encode()).digest()
        self._name = self._identity.hex()[:16]
        self._heads: dict[Path, Head] = {}
        self._writer = ThreadPoolExecutor(1, "cache")
        self._writing: Future[None] = self._writer.submit(self._make_room, 0)

    def best(self, text: list[int], cached: int, longest: int) -> SavedSlot | None:
        """The file that has most of the text, if that is well beyond the tokens that are `cached` anyway."""
        if len(text) < cached + WORTH_A_FILE // 2:
            return None
        gains = {path: usable(head, text) for path, head in self._listed().items() if len(head.tokens) <= longest}
        for path in sorted(gains, key=gains.__getitem__, reverse=True):
            if gains[path] < cached + WORTH_A_FILE // 2:
                break
            try:
                with path.open("rb") as file:
                    saved = prefix_files.read(file, self._identity)
            except (OSError, UnusableFileError):
                self._discard(path)
                continue
            with suppress(OSError):
                path.touch()
            return saved
        return None

    def offer(self, slot: Slot, is_last_chance: bool = False) -> None:
        """It is saved if it has enough that is new, and the last one has been written."""
        if len(tokens := slot.tokens) < WORTH_A_FILE or not self._writing.done():
            return
        heads = self._listed()
        held = max((usable(head, [*tokens, -1]) for head in heads.values()), default=0)
        if len(tokens) - held < (WORTH_A_COPY if is_last_chance else max(WORTH_A_FILE, GROWTH * held)):
            return
        if (size := slot.saved_size()) > min(self._capacity, memory.available() // 2):
            self._notify(f"A prefix is too large for the cache in {self._folder} or for the memory, and is not kept.")
        elif saved := slot.save():
            repeated = [p for p, h in heads.items() if len(h.tokens) - shared_length(h.tokens, tokens) < WORTH_A_COPY]
            self._writing = self._writer.submit(self._write, saved, size, repeated if saved.can_be_cut else [])

    def clear(self) -> None:
        """Of this model's files."""
        self._writing.result()
        for path in self._folder.glob(f"{self._name}-{HEX}.prefix"):
            path.unlink(missing_ok=True)

    def close(self, slots: Iterable[Slot]) -> None:
        for slot in sorted(slots, key=lambda slot: -len(slot.tokens)):
            self._writing.result()
            with suppress(RuntimeError):  # Python is ending, and starts no more work
                self.offer(slot, is_last_chance=True)
        self._writer.shutdown()

    def _listed(self) -> dict[Path, Head]:
        known, self._heads = self._heads, {}
        for path in self._folder.glob(f"{self._name}-{HEX}.prefix"):
            try:
                self._heads[path] = known.get(path) or self._head_of(path)
            except (OSError, UnusableFileError):
                self._discard(path)
        return self._heads

    def _head_of(self, path: Path) -> Head:
        if not path.is_file() or path.stat().st_uid != os.getuid():  # llama.cpp trusts the state that it is given
            raise UnusableFileError
        with path.open("rb") as file:
            return prefix_files.read_head(file, self._identity)

    def _discard(self, path: Path) -> None:
        if os.path.exists(path):
            self._notify(f"The cached prefix {path} is damaged or not this model's, and is skipped.")
        with suppress(OSError):
            path.unlink()

    def _write(self, saved: SavedSlot, size: int, repeated: list[Path]) -> None:
        """The files that it `repeated` go only once it is whole."""
        path = self._folder / f"{self._name}-{hashlib.sha256(repr(saved.tokens).encode()).hexdigest()[:16]}.prefix"
        try:
            self._make_room(size + 4 * len(saved.tokens) + prefix_files.HEADER.size + prefix_files.CHECKSUM.size)
            with disk.replacing(path, SCRATCH) as file:
                prefix_files.write(file, self._identity, saved)
            for old in set(repeated) - {path}:
                old.unlink(missing_ok=True)
        except OSError as error:
            self._notify(f"Cannot write to the cache in {self._folder}: {error.strerror}. Replies go on without it.")

    def _make_room(self, size: int) -> None:
        """The longest unused files go first, whatever their model."""
        files = {}
        for path in [*self._folder.glob(ANY_FILE), *self._folder.glob(f"{SCRATCH}*")]:
            with suppress(OSError):
                if not path.name.startswith(SCRATCH):
                    files[path] = path.stat()
                elif time.time() - path.stat().st_mtime > ABANDONED_AFTER:
                    path.unlink()
        size += sum(file.st_size for file in files.values())
        for path in sorted(files, key=lambda path: files[path].st_mtime):
            if size > self._capacity:
                with suppress(OSError):
                    path.unlink()
                    size -= files[path].st_size
