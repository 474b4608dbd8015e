"""Whether a file can be written, asked before the work that makes it."""

import shutil
from pathlib import Path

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
