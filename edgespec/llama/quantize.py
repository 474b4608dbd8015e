"""Quantises a GGUF file with llama.cpp, in a process of its own: the call cannot be interrupted otherwise."""

import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import llama_cpp

from edgespec.errors import EdgespecError
from edgespec.llama import runtime
from edgespec.machine.child import run_python

BUFFER_BYTES = 256 << 20


def quantize(source: Path, target: Path, kind: str, progress: Callable[[int, int], None]) -> None:
    """Calls progress(tensors done, tensors in all) as it goes."""

    def report(line: str) -> None:
        if counts := re.match(r"\[ *(\d+)/ *(\d+)\]", line):
            progress(int(counts[1]), int(counts[2]))

    if failure := run_python(["-m", __name__, source.absolute(), target.absolute(), kind], target.parent, report):
        raise EdgespecError(
            f"llama.cpp could not quantise to {kind}: {failure}. Check that the disk with {target.parent} has room."
        )


def quantize_here(source: str, target: str, kind: str) -> None:
    handler = logging.StreamHandler()
    handler.terminator = ""
    runtime.log.addHandler(handler)
    runtime.log.setLevel(logging.DEBUG)
    runtime.start()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    params.allow_requantize = True
    params.max_buf_size = BUFFER_BYTES
    with runtime.native_call() as call:
        status = llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), params)
    if status != 0:
        sys.exit(f"\n{call.reason}")


if __name__ == "__main__":
    quantize_here(*sys.argv[1:])
