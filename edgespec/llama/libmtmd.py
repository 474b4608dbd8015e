"""Whether llama-cpp-python was built with libmtmd, which images need. -DLLAVA_BUILD=OFF leaves it out."""

import importlib


def is_built() -> bool:
    try:
        importlib.import_module("llama_cpp.mtmd_cpp")
    except (OSError, RuntimeError):  # the bindings' errors for a library that is missing, or does not load
        return False
    return True
