"""Writing files: whether one can be written, asked before the work that makes it, and replacing one whole."""

import os
import re
import secrets
import shutil
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from edgespec.errors import EdgespecError
from edgespec.machine.memory import in_words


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


@contextmanager
def scratch_in(folder: Path, prefix: str) -> Iterator[Path]:
    """A path for the caller to make, as a file or a folder. It is removed afterwards, wherever a signal lands.

    Its name tells the machine and the process, so that a later run can remove what a killed one left.
    """
    prefix += f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"
    for path in folder.glob(f"{prefix}*"):
        if (owner := re.match(r"(\d{1,9})-", path.name.removeprefix(prefix))) and not psutil.pid_exists(int(owner[1])):
            remove(path)
    scratch = folder / f"{prefix}{os.getpid()}-{secrets.token_hex(4)}"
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
