"""Runs a long job in a process of its own, where Ctrl-C can stop it at any point."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path


def run_python(
    arguments: Sequence[str | Path],
    folder: Path,
    on_line: Callable[[str], None] = lambda _: None,
    environment: Mapping[str, str] | None = None,
) -> str | None:
    """Returns None if the job succeeded, and otherwise its last line of output.

    It runs in `folder`, because Python imports from the current folder, and a model's folder may hold code.
    `environment` is added to ours.
    """
    last_line = "no reason given"
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONIOENCODING": "utf-8", **(environment or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as child:
        try:
            for line in child.stdout or ():  # a progress bar's carriage return ends a line too
                on_line(line.strip())
                last_line = line.strip() or last_line
        except BaseException:
            child.kill()
            raise
    if child.returncode == -signal.SIGKILL:
        return "the process was killed, probably for lack of memory"
    return last_line if child.returncode else None
