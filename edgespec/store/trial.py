"""Opens a file in a child process first. llama.cpp aborts on some kinds of damage, and nobody asked for this file."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

from edgespec.kernels.loader import LLAMA_CPP_VERSION
from edgespec.llama import runtime
from edgespec.llama.placement import Placement, footprint
from edgespec.machine.child import run_python
from edgespec.store import catalog, draft_kinds


def survives(path: Path) -> bool:
    """An empty file in the store records that it did."""
    identity = str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns, LLAMA_CPP_VERSION
    record = catalog.home() / "tried" / hashlib.sha256(repr(identity).encode(errors="replace")).hexdigest()[:32]
    if record.exists():
        return True
    if run_python(["-m", __name__, path.absolute()], Path(sys.executable).parent):
        return False
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    return True


if __name__ == "__main__":
    runtime.on_abort(lambda _: os._exit(1))  # ggml would start a debugger
    footprint(draft_kinds.open_draft(Path(sys.argv[1])), Placement(256, 1, None))
