"""Installs the wheels of build_wheels.py without a compiler, and runs them: here, and on emulated CPUs.

install   times the installation into FOLDER, which `scripts.compare release` can then set beside a native build
x86       runs that installation under qemu-user as a Haswell, and as a Nehalem, which has no AVX2
arm       installs into FOLDER's ARM Python under qemu-user, and runs as the CPUs of a Raspberry Pi 4 and 5

An ARM Python comes from: micromamba create -y -p FOLDER --platform linux-aarch64 -c conda-forge python=3.11 pip
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import PIL.Image

from edgespec.cli import files
from scripts.llama_source import ROOT

ARM_SYSTEM = "/usr/aarch64-linux-gnu"  # Debian's libraries for cross-compiling


def wheels(wheelhouse: Path, architecture: str) -> list[Path]:
    if len(found := list(wheelhouse.glob(f"*{architecture}.whl"))) != 2:
        raise SystemExit(
            f"{wheelhouse} needs the two wheels for {architecture}. Run python -m scripts.release.build_wheels"
        )
    return found


def answer(python: list[str | Path], name: str, kernels: str) -> None:
    """With and without speculation. The draft has a fixed length, because under emulation it would not pay."""
    target, (draft,) = files.find_models("smollm2:360m", "smollm2:135m")
    command = [
        *python,
        "-m",
        "edgespec",
        "run",
        target,
        "-p",
        "Name three planets.",
        "--temp",
        "0",
        "-n",
        "12",
        "-c",
        "256",
    ]
    runs = [
        subprocess.run([*command, "--json", *flags], capture_output=True, text=True, cwd=tempfile.gettempdir())
        for flags in (["--draft", draft, "--draft-length", "3"], ["--spec", "off"])
    ]
    if failed := [run.stderr for run in runs if run.returncode]:
        raise SystemExit(f"{name} failed:\n{failed[0]}")
    fast, plain = (json.loads(run.stdout) for run in runs)
    stats, is_same = fast["stats"], fast["tokens"] == plain["tokens"]
    print(f"{name}: {stats['kernels']} kernels; {stats['accepted']} of {stats['drafted']} guesses accepted; ", end="")
    print(f"same tokens: {is_same}; {fast['text']!r} {runs[0].stderr.strip()}", flush=True)
    if stats["kernels"] != kernels or not stats["accepted"] or not (is_same or "stock kernels" in runs[0].stderr):
        raise SystemExit(f"{name} should have run on {kernels}, with accepted guesses and the same tokens.")


def describe(python: list[str | Path], name: str) -> None:
    """With a tiny model, since a real encoder would take minutes under emulation."""
    sys.path.append(str(ROOT / "tests"))
    from tiny_vision import write_pair

    def tokens(model: Path, colour: str) -> list[int]:
        PIL.Image.new("RGB", (64, 64), colour).save(image := model.with_name(f"{colour}.png"))
        flags = ["--image", image, "-p", "What is this?", "--temp", "0", "-n", "8", "-c", "256", "--json"]
        command = [*python, "-m", "edgespec", "run", model, *flags]
        run = subprocess.run(command, capture_output=True, text=True, cwd=model.parent)
        if run.returncode:
            raise SystemExit(f"{name} failed on an image:\n{run.stderr}")
        return json.loads(run.stdout)["tokens"]

    with tempfile.TemporaryDirectory() as scratch:
        model, _ = write_pair(Path(scratch), "idefics3")
        if tokens(model, "red") == tokens(model, "blue"):
            raise SystemExit(f"{name} gave the same reply to two different images.")
    print(f"{name}: two images gave two replies.", flush=True)


def install(folder: Path, wheelhouse: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    started, environment = time.perf_counter(), os.environ | {"PATH": str(folder / "bin")}
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-cache-dir"]
    subprocess.run([*pip, *wheels(wheelhouse, "x86_64")], check=True, env=environment)
    print(f"Installed in {time.perf_counter() - started:.0f} s.")
    describe([folder / "bin/python"], "This CPU")


def x86(folder: Path, _: Path) -> None:
    for cpu, kernels in (("Haswell", "avx2"), ("Nehalem", "stock")):
        answer(python := ["qemu-x86_64", "-cpu", f"{cpu},check=off", folder / "bin/python"], cpu, kernels)
        describe(python, cpu)


def arm(folder: Path, wheelhouse: Path) -> None:
    def python(cpu: str) -> list[str | Path]:
        return ["qemu-aarch64", "-L", ARM_SYSTEM, "-cpu", cpu, folder / "bin/python3"]

    pip = ["-m", "pip", "install", "--quiet", "--no-compile", "--only-binary", ":all:"]
    subprocess.run([*python("cortex-a72"), *pip, *wheels(wheelhouse, "aarch64")], check=True)
    for cpu, kernels in (("cortex-a72", "neon"), ("cortex-a76", "neon-dot")):
        answer(python(cpu), cpu, kernels)
        describe(python(cpu), cpu)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (install, x86, arm)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wheelhouse", type=Path, default=ROOT / "wheelhouse")
    args = parser.parse_args()
    jobs[args.job](args.folder.absolute(), args.wheelhouse.absolute())
