"""Writing files: whether one can be written, asked before the work that makes it, and replacing one whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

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


@contextmanager
def replacing(path: Path, scratch_prefix: str) -> Iterator[BinaryIO]:
    """Whatever happens, the path holds the old file or the new one, whole. Only its owner may read the new one."""
    descriptor, scratch = tempfile.mkstemp(prefix=scratch_prefix, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(scratch, path)
    finally:
        Path(scratch).unlink(missing_ok=True)
