"""Writing files: whether one can be written, asked before the work that makes it, and replacing one whole."""

import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from edgespec.errors import EdgespecError
from edgespec.machine.memory import in_words

ABANDONED_AFTER = 600  # seconds since a scratch file last changed


def check_room(what: str, needed: float, folder: Path, alternative: str = "") -> None:
    """`needed` is in bytes, and `alternative` is a remedy other than freeing some."""
    if (free := shutil.disk_usage(folder).free) < needed:
        raise EdgespecError(
            f"{what} needs {in_words(needed)} in {folder}, and {in_words(free)} is free. "
            f"Free some space{alternative and ', or '}{alternative}."
        )


def check_is_new(output: Path) -> None:
    if output.exists() or not output.parent.is_dir():
        problem = "exists already" if output.exists() else "is in a folder that does not exist"
        raise EdgespecError(f"{output} {problem}. Choose another path for -o.")


def remove(path: Path) -> None:
    """A file or a folder, as far as that can be done."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def own_prefix(prefix: str) -> str:
    """Of this machine's scratch paths. Their names go on with the number of the process."""
    return f"{prefix}{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"


def sweep(folder: Path, prefix: str, is_alone: bool = False) -> None:
    """Removes the scratch paths that killed runs left. All are such if the caller `is_alone`, as under a lock."""
    for path in folder.glob(f"{prefix}*"):
        with suppress(OSError):
            if is_alone or is_abandoned(path, prefix):
                remove(path)


def is_abandoned(path: Path, prefix: str) -> bool:
    """Another machine's processes cannot be seen. But a scratch file is written in one go, so its age tells."""
    if not (name := re.fullmatch(r"(.*-)(\d{1,9})-[0-9a-f]{8}", path.name)):
        return False
    if name[1] == own_prefix(prefix) and not psutil.pid_exists(int(name[2])):
        return True
    return path.is_file() and time.time() - path.stat().st_mtime > ABANDONED_AFTER


@contextmanager
def scratch_in(folder: Path, prefix: str) -> Iterator[Path]:
    """A path for the caller to make, as a file or a folder. It is removed afterwards, wherever a signal lands."""
    sweep(folder, prefix)
    scratch = folder / f"{own_prefix(prefix)}{os.getpid()}-{secrets.token_hex(4)}"
    try:
        yield scratch
    finally:
        remove(scratch)


@contextmanager
def replacing(path: Path, scratch_prefix: str) -> Iterator[BinaryIO]:
    """Whatever happens, the path holds the old file or the new one, whole. Only its owner may read the new one."""
    with scratch_in(path.parent, scratch_prefix) as scratch:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
        os.replace(scratch, path)
