"""Starts the server of whichever edgespec some interpreter imports."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.llama_server import serving


@contextmanager
def edgespec_server(python: str, flags: list[str]) -> Iterator[str]:
    """It starts with no measured costs, and in an empty folder, or it would import the checkout's edgespec."""
    with tempfile.TemporaryDirectory() as home:
        command = [python, "-m", "edgespec", "serve", *flags]
        with serving(command, Path(home), os.environ | {"EDGESPEC_HOME": home}) as url:
            yield url


def python_with_edgespec(name: str, python: str) -> str:
    if not (found := shutil.which(python)):
        raise SystemExit(f"{python} cannot be run. Give the path of a Python, or of a script that starts one.")
    with tempfile.TemporaryDirectory() as empty:
        command = [os.path.abspath(found), "-c", "import edgespec; print(edgespec.__path__[0])"]
        if (done := subprocess.run(command, cwd=empty, capture_output=True, text=True)).returncode:
            raise SystemExit(f"{python} cannot import edgespec. Install it there.")
    print(f"{name} is in {done.stdout.strip()}")
    return command[0]
