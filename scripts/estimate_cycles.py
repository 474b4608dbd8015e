"""Estimates, with llvm-mca, the cycles of the packed product's innermost loop on CPUs that are not at hand.

A figure is for 256 multiply-adds, which are one token times 8 rows of 32 columns. It assumes that all data is in the
first-level cache. On ARM the loop runs over tokens, so it leaves out the unpacking, which a pass does once.
"""

import argparse
import re
import subprocess
from dataclasses import dataclass

from llama_source import ROOT

from edgespec.cli import terminal

SOURCE = ROOT / "edgespec/kernels/src"
TYPES = ("Q4_0", "Q4_K", "Q6_K", "Q8_0")
ARM = "aarch64-linux-gnu-g++"


@dataclass(frozen=True)
class InstructionSet:
    compiler: tuple[str, ...]
    cpus: tuple[str, ...]  # by llvm-mca's names
    function: str  # a part of the mangled name, with the format's index left open
    multiply: str  # the instruction
    products: int  # that it makes


SETS = {
    "avx2": InstructionSet(
        ("g++", "-mavx2", "-mfma", "-mf16c"), ("znver3", "skylake"), "multiply_runILi{}ELi4E", "vpmaddubsw", 32
    ),
    "neon_i8mm": InstructionSet(
        (ARM, "-march=armv8.2-a+dotprod+i8mm"), ("neoverse-v1", "neoverse-n2"), "InPairsILi{}E", "smmla", 32
    ),
    "neon_dot": InstructionSet(
        (ARM, "-march=armv8.2-a+dotprod"),
        ("neoverse-v1", "neoverse-n2", "neoverse-n1", "cortex-a76"),
        "ByBlocksILi{}E",
        "sdot",
        16,
    ),
    "neon": InstructionSet((ARM,), ("cortex-a72",), "ByBlocksILi{}E", "sm(?:ull|lal)2?", 8),
}


def output_of(*command: object, text: str = "") -> str:
    return subprocess.run(list(map(str, command)), input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def innermost_loop(assembly: str, function: str, multiply: str) -> str:
    """The shortest stretch from a label to a jump back to it that multiplies."""
    start = re.search(rf"^_Z\w*{function}\S*:$", assembly, re.M).end()
    body = assembly[start : assembly.index(".cfi_endproc", start)]
    loops = [match[1] for match in re.finditer(r"(?=^((\.L\d+):$.*?\s\2)$)", body, re.M | re.S)]
    return min((loop for loop in loops if re.search(rf"\t{multiply}\t", loop)), key=len)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mca", default="llvm-mca", help="the program")
    mca, rows = parser.parse_args().mca, [("set", "CPU", *TYPES)]
    formats = re.findall(r"^ +\{Type::(\w+),", (SOURCE / "compute/formats.h").read_text("utf-8"), re.M)
    for name, isa in SETS.items():
        options = ("-std=c++17", "-O3", "-ffp-contract=off", "-DEDGESPEC_NO_BRANCHES", f"-I{SOURCE}", "-S", "-o", "-")
        assembly = output_of(*isa.compiler, *options, SOURCE / f"isa/isa_{name}.cpp")
        loops = [innermost_loop(assembly, isa.function.format(formats.index(kind)), isa.multiply) for kind in TYPES]
        triple = "aarch64" if isa.compiler[0] == ARM else "x86_64"
        for cpu in isa.cpus:
            cells = []
            for loop in loops:
                report = output_of(mca, f"-mtriple={triple}", f"-mcpu={cpu}", "-iterations=100", text=loop)
                cycles = int(re.search(r"Total Cycles: +(\d+)", report)[1]) / 100
                cells.append(f"{cycles * 256 / isa.products / len(re.findall(isa.multiply, loop)):.1f}")
            rows.append((name.replace("_", "-"), cpu, *cells))
    print(terminal.columns(rows))


if __name__ == "__main__":
    main()
