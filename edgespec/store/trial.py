"""Opens a file in a child process first. llama.cpp aborts on some kinds of damage, and nobody asked for this file."""

import os
import sys
from pathlib import Path

from edgespec.llama import runtime
from edgespec.llama.placement import Placement, footprint
from edgespec.machine.child import run_python
from edgespec.store import draft_kinds


def survives(path: Path) -> bool:
    return not run_python(["-m", __name__, path.absolute()], Path(sys.executable).parent)


if __name__ == "__main__":
    runtime.on_abort(lambda _: os._exit(1))  # ggml would start a debugger
    footprint(draft_kinds.open_draft(Path(sys.argv[1])), Placement(256, 1, None))
