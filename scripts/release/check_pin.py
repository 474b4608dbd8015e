"""Says what would have to change for edgespec to use another release of llama-cpp-python.

It compares that release's source with the pinned one's, and compiles our declarations against its headers. With
--tests, it also installs a copy of this checkout with the pin moved, and runs pytest there. The exit status is 1 if
anything differs.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scripts.llama_source import ROOT, abi_check_command, pinned_version, source_folder

# Lists whose entries matter, each with its file and the pattern of an entry.
LISTS = {
    "operations": ("ggml/include/ggml.h", r"(?m)^\s+(GGML_(?:UNARY_|GLU_)?OP_\w+)(?: = \d+)?,"),
    "weight types": ("ggml/include/ggml.h", r"(?m)^\s+(GGML_TYPE_\w+) += \d+,"),
    "architectures": ("src/llama-arch.cpp", r'{ LLM_ARCH_\w+,\s+"([^"]+)"\s*}'),
    "types of projector": ("tools/mtmd/mtmd-impl.h", r'{ PROJECTOR_TYPE_\w+,\s+"([^"]+)"\s*}'),
}
# Code whose behaviour edgespec relies on, by its file and the text that begins it, with what relies on it.
RELIED_ON = {
    ("ggml/include/ggml.h", "struct ggml_threadpool_params {"): "llama/threads.py",
    ("include/llama.h", "struct llama_context_params {"): "llama/placement.py",
    ("ggml/src/ggml.c", "struct ggml_tensor * ggml_flash_attn_ext("): "kernels/src/ggml/operations.cpp",
    ("ggml/src/ggml-cpu/ggml-cpu.c", "static thread_ret_t ggml_graph_compute_thread("): "kernels/src/ggml/backend.cpp",
    ("src/llama-model.cpp", "static buft_list_t make_cpu_buft_list("): "kernels/src/ggml/weights.cpp",
    ("src/llama-kv-cache.cpp", "llama_kv_cache::slot_info llama_kv_cache::find_slot("): "llama/cache/sequences.py",
    ("src/llama-kv-cache-iswa.cpp", "llama_kv_cache_iswa::llama_kv_cache_iswa("): "llama/cache/window.py",
    ("src/llama-cparams.h", "struct llama_cparams {"): "llama/cache/window.py",
    ("src/llama-context.cpp", "void llama_context::sched_reserve("): "llama/context.py",
    ("src/llama-model.cpp", "llama_model_base::nextn_flags_t llama_model_base::"): "llama/heads/head_formats.py",
    **{
        ("tools/mtmd/mtmd.h", f"struct mtmd_{name} {{"): "llama/vision/projector.py"
        for name in ("context_params", "input_text", "input_part", "decoder_pos")
    },
    ("tools/mtmd/mtmd-helper.cpp", "int32_t mtmd_helper_decode_image_chunk("): "llama/vision/",
    ("tools/mtmd/mtmd.cpp", "bool mtmd_decode_use_non_causal("): "llama/vision/projector.py",
}
# For recurrent layers: the memory that we stand in for, the nodes that we recognise, and the arithmetic that we redo.
RECURRENT = {
    "kernels/src/ggml/memory.cpp": {
        "src/llama-memory.h": ["struct llama_memory_i {", "struct llama_memory_context_i {"],
        "src/llama-memory-recurrent.cpp": [
            "llama_memory_recurrent::llama_memory_recurrent(",
            *(f"uint32_t llama_memory_recurrent_context::get_{name}(" for name in ("n_rs", "head")),
            *(f"int32_t llama_memory_recurrent_context::{name}(" for name in ("get_rs_z", "s_copy")),
        ],
        "src/llama-memory-hybrid.cpp": ["llama_memory_context_ptr llama_memory_hybrid::init_batch("],
        "src/llama-memory-hybrid-iswa.cpp": ["llama_memory_context_ptr llama_memory_hybrid_iswa::init_batch("],
        "src/llama-graph.cpp": ["void llm_graph_input_rs::set_input(", "void llm_graph_input_mem_hybrid"],
    },
    "kernels/src/ggml/states.cpp": {
        "src/llama-graph.cpp": ["ggml_tensor * llm_graph_context::build_rs("],
        "src/models/delta-net-base.cpp": ["ggml_tensor * llm_build_delta_net_base::"],
        "src/models/mamba-base.cpp": ["ggml_tensor * llm_build_mamba_base::"],
        "ggml/src/ggml.c": [
            f"struct ggml_tensor * ggml_{name}("
            for name in ("ssm_conv", "ssm_scan", "gated_delta_net", "gated_linear_attn", "rwkv_wkv6", "rwkv_wkv7")
        ],
    },
    "kernels/src/compute/recurrent.h": {
        "ggml/src/ggml-cpu/ops.cpp": [
            f"static void ggml_compute_forward_{name}("
            for name in (
                *("ssm_conv_f32", "ssm_scan_f32", "gated_delta_net_one_chunk"),
                *("gla_f32", "rwkv_wkv6_f32", "rwkv_wkv7_f32"),
            )
        ],
    },
}
RELIED_ON |= {
    (file, start): user for user, files in RECURRENT.items() for file, starts in files.items() for start in starts
}
NAMED_ASSERTION = "static assertion failed: "  # in the compiler's output, before the name that check_abi.cpp gives
# The files that name the release, and the one that names ggml's version.
PINS = ("pyproject.toml", "edgespec/kernels/loader.py")
ABI = "edgespec/kernels/src/ggml/ggml_abi.h"


def text_of(source: Path, name: str) -> str:
    return (source / name).read_text("utf-8") if (source / name).exists() else ""


def blocks(text: str, start: str) -> list[str]:
    """Each runs to the brace that closes it at its own indentation. Comments and spacing are left out."""
    found = re.findall(rf"(?ms)^( *)({re.escape(start)}.*?^\1}})", text)
    return [re.sub(r"//.*|\s+", "", block) for _, block in found]


def ggml_version(source: Path) -> str:
    return ".".join(
        re.findall(r"set\(GGML_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", text_of(source, "ggml/CMakeLists.txt"))
    )


def changes(old: Path, new: Path) -> Iterator[str]:
    if ggml_version(old) != ggml_version(new):
        yield f"ggml's version is {ggml_version(new)}: set kVersion in {ABI}"
    for what, (file, pattern) in LISTS.items():
        before, after = (set(re.findall(pattern, text_of(source, file))) for source in (old, new))
        for verb, names in (("new", after - before), ("gone", before - after)):
            yield from [f"{what} that are {verb}: {', '.join(sorted(names))}"] if names else []
    for (file, start), user in RELIED_ON.items():
        if not (before := blocks(text_of(old, file), start)):
            raise SystemExit(f"The pinned {file} has no {start}. Update RELIED_ON.")
        if before != blocks(text_of(new, file), start):
            yield f"`{start.rstrip('({ ')}` has changed in {file}: check {user}"
    yield from borrowed_operations(old, new)
    if gone := missing_names(new) - missing_names(old):
        yield f"names that edgespec/llama uses are gone: {', '.join(sorted(gone))}"
    yield from layouts(new)


def borrowed_operations(old: Path, new: Path) -> Iterator[str]:
    """The kernels call these themselves, so none may gain a barrier or a work buffer."""
    for name in sorted(set(re.findall(r"ggml_compute_forward_\w+", text_of(ROOT, ABI)))):
        pattern = rf"(?ms)^(?:static )?void {name}(?:_f32|_f16)?\(.*?^}}"
        before, after = (re.findall(pattern, text_of(source, "ggml/src/ggml-cpu/ops.cpp")) for source in (old, new))
        if any("".join(after).count(sign) > "".join(before).count(sign) for sign in ("ggml_barrier", "wdata")):
            yield f"{name} has gained a barrier or a work buffer: take it out of kBorrowed in {ABI}"


def missing_names(new: Path) -> set[str]:
    ours = "".join(path.read_text("utf-8") for path in (ROOT / "edgespec/llama").rglob("*.py"))
    bindings = set(re.findall(r"\w+", text_of(new.parent.parent, "llama_cpp/llama_cpp.py"))) | {
        "llama_cpp",
        "__version__",
    }
    headers = [*new.glob("include/*.h"), *new.glob("ggml/include/*.h")]
    declared = set(re.findall(r"\w+", "".join(path.read_text("utf-8") for path in headers)))
    missing = set(re.findall(r"\bllama_cpp\.(?!mtmd_cpp)(\w+)", ours)) - bindings
    of_mtmd = set(re.findall(r"\w+", text_of(new.parent.parent, "llama_cpp/mtmd_cpp.py")))
    missing |= set(re.findall(r"mtmd\.(mtmd_\w+)", ours)) - of_mtmd
    return missing | set(re.findall(r'"((?:ggml|gguf|llama)_\w+)"', ours)) - declared


def layouts(new: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(abi_check_command(new, Path(scratch, "check")), capture_output=True, text=True)
    if moved := re.findall(rf"error: {NAMED_ASSERTION}(.*)", done.stderr):
        yield f"these have another value, place or size than in {ABI}: {', '.join(dict.fromkeys(moved))}"
    for problem, line in dict.fromkeys(re.findall(rf"error: (?!{NAMED_ASSERTION})(.*)\n *\d+ \| *(.*)", done.stderr)):
        yield f"a declaration in {ABI} no longer holds ({problem}): {line}"
    if done.returncode and "error: " not in done.stderr:
        yield f"the declarations could not be compared: {done.stderr.strip()}"


def run_tests(version: str, old: Path, new: Path, arguments: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(ROOT, Path(scratch, "edgespec"), ignore=shutil.ignore_patterns(".*", "wheelhouse"))
        moves = [
            *((name, pinned_version(), version) for name in PINS),
            (ABI, f'"{ggml_version(old)}"', f'"{ggml_version(new)}"'),
        ]
        for name, before, after in moves:
            (copy / name).write_text(text_of(copy, name).replace(before, after), "utf-8")
        python = Path(scratch, "venv/bin/python")
        subprocess.run([sys.executable, "-m", "venv", python.parent.parent], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--editable", f"{copy}[test]"], check=True)
        return not subprocess.run([python, "-m", "pytest", *arguments], cwd=copy).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("--tests", nargs=argparse.REMAINDER, help="and any arguments for pytest")
    args = parser.parse_args()
    old, new = source_folder(), source_folder(args.version)
    found = list(changes(old, new))
    print("\n".join(f"- {change}" for change in found) or "Nothing that edgespec relies on has changed.", flush=True)
    passed = args.tests is None or run_tests(args.version, old, new, args.tests)
    sys.exit(bool(found) or not passed)


if __name__ == "__main__":
    main()
