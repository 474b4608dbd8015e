"""Builds wheels of edgespec and of the pinned llama-cpp-python, for any CPU of an architecture, on Linux.

They need the C library of the machine that builds them, or a later one. Building for the other architecture needs
Debian's cross-compiler, such as g++-aarch64-linux-gnu.
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.llama_source import ROOT, source_folder

ARCHITECTURES = ("x86_64", "aarch64")
# ggml's CPU backends that are built. One for SME needs GCC 14, and the others left out are near to one of these.
BACKENDS = r"x64|sandybridge|haswell|alderlake|skylakex|icelake|zen4|sapphirerapids|armv8\.(?:0_1|2_2|6_1)"
# ggml would look for its backends beside Python and in the working folder, which may be anybody's.
OWN_FOLDER = """void ggml_backend_load_all() {
    Dl_info library;
    dladdr((void *) ggml_backend_load_all, &library);
    ggml_backend_load_all_from_path(fs::path(library.dli_fname).parent_path().c_str());
}"""
# For each file of llama-cpp-python: a pattern, and what replaces it.
CHANGES = {
    # The bindings never load llama.cpp's common library. The backends must find ggml beside them.
    "CMakeLists.txt": (
        r"set\(LLAMA_BUILD_COMMON ON.*",
        "set(LLAMA_BUILD_COMMON OFF)\nset(CMAKE_INSTALL_RPATH $ORIGIN)",
    ),
    "vendor/llama.cpp/ggml/src/CMakeLists.txt": (rf" ggml_add_cpu_backend_variant\((?!(?:{BACKENDS})\b).*", ""),
    "vendor/llama.cpp/ggml/src/ggml-backend-reg.cpp": (r"void ggml_backend_load_all\(\) {[^}]*}", OWN_FOLDER),
}


def prepare(folder: Path) -> Path:
    shutil.copytree(source_folder().parent.parent, folder, ignore=shutil.ignore_patterns(".git", "*.gguf"))
    for name, (pattern, replacement) in CHANGES.items():
        changed, count = re.subn(pattern, replacement, (folder / name).read_text("utf-8"))
        if not count:
            raise SystemExit(f"{name} no longer has {pattern}. Update CHANGES in {Path(__file__).name}.")
        (folder / name).write_text(changed, "utf-8")
    return folder


def build(project: Path, architecture: str, cmake_arguments: str, wheelhouse: Path) -> None:
    environment = os.environ | {"CMAKE_ARGS": cmake_arguments, "_PYTHON_HOST_PLATFORM": f"linux-{architecture}"}
    if architecture != platform.machine():
        system = f"{architecture}-linux-gnu"
        if not shutil.which(f"{system}-g++"):
            raise SystemExit(f"There is no {system}-g++. Install g++-{system.replace('_', '-')}, or give --arch.")
        environment["CMAKE_ARGS"] += f" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR={architecture}"
        environment |= {
            "CC": f"{system}-gcc",
            "CXX": f"{system}-g++",
            "AUDITWHEEL_LD_LIBRARY_PATH": f"/usr/{system}/lib",
        }
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"  # for patchelf
    with tempfile.TemporaryDirectory() as raw:
        make = ["build", "--wheel", "--outdir", raw, project]
        subprocess.run([sys.executable, "-m", *make], check=True, env=environment)
        repair = ["auditwheel", "repair", "--plat", "auto", "--wheel-dir", wheelhouse, *Path(raw).glob("*.whl")]
        subprocess.run([sys.executable, "-m", *repair], check=True, env=environment)


def main() -> None:
    import tomllib  # of Python 3.11

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "wheelhouse")
    parser.add_argument("--prepare", type=Path, metavar="FOLDER", help="only write llama-cpp-python's source there")
    args = parser.parse_args()
    if args.prepare:
        prepare(args.prepare)
        return
    settings = tomllib.loads((ROOT / "packaging" / "llama-cpp-python.toml").read_text("utf-8"))["tool"]["cibuildwheel"]
    with tempfile.TemporaryDirectory() as scratch:
        llama = prepare(Path(scratch, "llama-cpp-python"))
        for architecture in args.arch:
            build(ROOT, architecture, "", args.output)
            build(llama, architecture, settings["linux"]["environment"]["CMAKE_ARGS"], args.output)


if __name__ == "__main__":
    main()
