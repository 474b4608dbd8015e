"""Measures the rate of embedding beside llama-server's and sentence-transformers', and the peak of memory.

    python -m scripts.measure.embeddings all-minilm:l6

sentence-transformers must be installed. It computes in floats, whatever the file's type is.
"""

import argparse
import base64
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import edgespec
from edgespec.machine import cpu
from scripts.check.embeddings import EMBEDDERS, cosines, passages
from scripts.llama_server import command_for, post, serving, serving_edgespec

IN_A_REQUEST = 250
SLOTS_AND_WIDTHS = (1, 512), (4, 512), (16, 512), (16, 2048)  # of llama-server
BATCH_SIZES = 8, 32  # of sentence-transformers
Embed = Callable[[list[str]], np.ndarray]
# A child's ru_maxrss begins at its parent's, so each reports its own mark. That needs Linux.
WITH_PEAK = """
import atexit, os, re, sys
out = os.dup(1)
atexit.register(lambda: os.write(out, re.search(rb"VmHWM:\\s*(\\d+)", open("/proc/self/status", "rb").read())[1]))
"""
IN_LIBRARY = """
import edgespec
with edgespec.Embedder(sys.argv[1], edgespec.Loading(threads=1)) as model:
    model.embed(open(sys.argv[2], encoding="utf-8").readlines())
"""
AS_COMMAND = """
from edgespec.cli.main import main
sys.argv[1:] = "embed", sys.argv[1], "-i", sys.argv[2], "-o", sys.argv[2] + ".npy", "-t", "1"
main()
"""


def through(url: str, texts: list[str]) -> np.ndarray:
    parts = (texts[start : start + IN_A_REQUEST] for start in range(0, len(texts), IN_A_REQUEST))
    replies = (post(f"{url}/v1/embeddings", {"input": part, "encoding_format": "base64"}) for part in parts)
    return np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for r in replies for item in r["data"]])


def rate_of(embed: Embed, texts: list[str]) -> float:
    started = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - started)


def best_llama_server(model: Path, threads: int, sample: list[str]) -> list[str]:
    rates = {}
    for (slots, width), flash in itertools.product(SLOTS_AND_WIDTHS, ("on", "off")):
        flags = ["--embeddings", "--flash-attn", flash, "--batch-size", str(width), "--ubatch-size", str(width)]
        with serving(command := [*command_for(model, threads, 512 * slots, slots), *flags]) as url:
            through(url, sample[:8])
            rates[tuple(command)] = rate = rate_of(partial(through, url), sample)
        print(f"  llama-server with {slots} slots, passes of {width} and flash attention {flash}: {rate:.0f}")
    return list(max(rates, key=rates.__getitem__))


def best_reference(repository: str, threads: int, sample: list[str]) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(repository, device="cpu")
    model.encode(sample[:8])
    return max((partial(model.encode, batch_size=size) for size in BATCH_SIZES), key=lambda way: rate_of(way, sample))


def compare(ways: dict[str, Embed], texts: list[str], rounds: int) -> None:
    own, *others = (embed(texts[:32]) for embed in ways.values())
    print(f"The least cosine of another's vector with edgespec's: {min(cosines(own, o).min() for o in others):.4f}")
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(rounds):
        for name in list(ways)[:: -1 if number % 2 else 1]:
            rates[name].append(rate_of(ways[name], texts))
    for name, found in rates.items():
        ratio = statistics.median(a / b for a, b in zip(found, rates["llama-server"], strict=True))
        each = " ".join(f"{rate:.0f}" for rate in found)
        print(f"{name}: {statistics.median(found):.0f} passages/s ({each}), {ratio:.2f}x llama-server")


def peaks(model: Path, texts: list[str]) -> list[float]:
    """In MB, of the library and of the command. They run side by side."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "passages.txt")).write_text("\n".join(texts), "utf-8")
        commands = ([sys.executable, "-c", WITH_PEAK + code, model, file] for code in (IN_LIBRARY, AS_COMMAND))
        children = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for command in commands]
        outputs = [child.communicate() for child in children]
    if any(child.returncode for child in children):
        raise SystemExit(b"".join(errors for _, errors in outputs).decode())
    return [int(peak) * 1024 / 1e6 for peak, _ in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=EMBEDDERS)
    parser.add_argument("--passages", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["rate", "memory"])
    args, threads = parser.parse_args(), cpu.usable_cores()
    with ExitStack() as stack:
        model = stack.enter_context(edgespec.Embedder(args.model))
        fitting = (text for text in passages(20 * args.passages) if len(model.encode(text)) <= model.context_size)
        many = list(itertools.islice(fitting, 10 * args.passages))
        texts, sample = many[: args.passages], many[: max(8, args.passages // 10)]
        sizes = [len(model.encode(text)) for text in texts]
        print(f"{model.model.name}, {threads} threads: {len(texts):,} passages of {min(sizes)} to {max(sizes)} tokens,")
        print(f"  {sum(sizes):,} in all")
        if args.only != "memory":
            peer, reference = best_llama_server(model.model, threads, sample), EMBEDDERS[args.model]
            ways: dict[str, Embed] = {
                "edgespec.Embedder": model.embed,
                "edgespec serve": partial(through, stack.enter_context(serving_edgespec(str(model.model)))),
                "llama-server": partial(through, stack.enter_context(serving(peer))),
                "sentence-transformers": best_reference(reference, threads, sample),
            }
            compare(ways, texts, args.rounds)
    for given in (texts, many) if args.only != "rate" else ():
        library, command = peaks(model.model, given)
        print(
            f"{len(given):,} passages ({sum(map(len, given)) / 1e6:.1f} MB), whose vectors take "
            f"{4 * model.dimensions * len(given) / 1e6:.1f} MB: peaks of {library:.0f} MB in the library, "
            f"and {command:.0f} MB in edgespec embed"
        )


if __name__ == "__main__":
    main()
