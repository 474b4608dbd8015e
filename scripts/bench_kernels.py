"""Times single passes on our kernels and on the stock ones, against the limits of this machine.

Every measurement is taken once in each round, the limits too, and each figure is the median over the rounds.
A ratio is the median of each round's ratio.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import mean, median

import gguf
import numpy as np

from edgespec import settings
from edgespec.cli import files
from edgespec.cli.bench_report import show_tables, table_of
from edgespec.kernels.limits import WAYS_TO_READ, Limits
from edgespec.kernels.loader import Kernels
from edgespec.llama import runtime
from edgespec.llama.context import LlamaModel
from edgespec.llama.model_file import ModelFile
from edgespec.llama.placement import Placement
from edgespec.machine import cpu
from edgespec.model import Slot

BYTES_PER_VALUE = {"f16": 2, "q8_0": 34 / 32}


class Work:
    """What a pass must read and multiply."""

    def __init__(self, path: Path, cache_type: str) -> None:
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        output = tensors.pop("output.weight", tensors["token_embd.weight"])
        del tensors["token_embd.weight"]  # only a row of it is read, unless it is the output matrix too
        self.output_size = int(output.n_elements)
        self.layers_size = sum(int(tensor.n_elements) for tensor in tensors.values())
        self.weight_bytes = int(output.n_bytes) + sum(int(tensor.n_bytes) for tensor in tensors.values())
        cached = sum(
            int(t.shape[1]) for name, t in tensors.items() if name.endswith(("attn_k.weight", "attn_v.weight"))
        )
        self.cache_bytes = cached * BYTES_PER_VALUE[cache_type]  # for each token of context

    def seconds(self, width: int, outputs: int, context: int, bandwidth: float, peak: float) -> float:
        reading = (self.weight_bytes + context * self.cache_bytes) / bandwidth
        return max(reading, (width * self.layers_size + outputs * self.output_size) / peak)


def timer(slot: Slot, context: int, tokens: list[int], outputs: int, repeats: int) -> Callable[[], float]:
    def measure() -> float:
        times = []
        for _ in range(repeats):
            slot.truncate(context)
            started = time.perf_counter()
            slot.feed(tokens, outputs)
            times.append(time.perf_counter() - started)
        return median(times)

    return measure


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file or a catalog name")
    parser.add_argument("--context", type=int, default=256, help="tokens in the cache before each pass")
    parser.add_argument("--widths", type=int, nargs="+", default=[2, 4, 8, 16], help="tokens in a pass, beside 1")
    parser.add_argument("--prompt", type=int, default=256, help="tokens in the timed prompt; 0 for none")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=cpu.usable_cores())
    parser.add_argument("--cache-type", choices=settings.CACHE_TYPES, default="f16")
    parser.add_argument("--no-stock", action="store_true", help="leave the stock kernels out")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    path, _ = files.find_models(args.model)
    if not isinstance(kernels := runtime.start(), Kernels):
        raise SystemExit(str(kernels))
    work, limits = Work(path, args.cache_type), Limits(kernels, args.threads)
    # Each pass is its width, its rows of logits and its repeats.
    passes = {str(width): (width, width, 3) for width in (1, *args.widths)}
    if args.prompt:
        passes[f"prompt of {args.prompt}"] = (args.prompt, 1, 1)

    way = max(range(WAYS_TO_READ), key=lambda way: mean(limits.bandwidth(way) for _ in range(10)))
    probes: dict[object, Callable[[], float]] = {}
    probes["peak"] = limits.int8_peak
    probes["bandwidth"] = lambda: median(limits.bandwidth(way) for _ in range(3))  # right before our one-token pass
    with closing(ModelFile(path)) as file:
        size = args.context + max(width for width, _, _ in passes.values())
        tokens = np.random.default_rng(0).integers(file.vocabulary.size, size=size).tolist()
        for name, choice in {"ours": kernels, **({} if args.no_stock else {"stock": None})}.items():
            slot = LlamaModel(file, Placement(size, args.threads, choice, args.cache_type)).slots[0]
            slot.feed(tokens[: args.context], 0)
            for label, (width, outputs, repeats) in passes.items():
                probes[name, label] = timer(slot, args.context, tokens[-width:], outputs, repeats)
    samples = defaultdict(list)
    for _ in range(args.rounds):
        for key, probe in probes.items():
            samples[key].append(probe())

    def ratio(over: object, under: object) -> str:
        return f"{median(np.divide(samples[over], samples[under])):.2f}" if samples[over] else "-"

    bandwidths = samples["bandwidth"]
    print(f"{path.name}, {kernels.chosen_set()}, {args.threads} threads, {args.context} tokens of context")
    print(f"bandwidth {median(bandwidths) / 1e9:.1f} GB/s, int8 peak {median(samples['peak']) / 1e9:.0f} G/s\n")
    rows = []
    for label, (width, outputs, _) in passes.items():
        samples["limit", label] = [
            work.seconds(width, outputs, args.context, bandwidth, peak)
            for bandwidth, peak in zip(bandwidths, samples["peak"], strict=True)
        ]
        ours, limit, stock = ("ours", label), ("limit", label), ("stock", label)
        times = [f"{median(samples[key]) * 1e3:.2f}" if samples[key] else "-" for key in (limit, ours, stock)]
        rows.append([label, *times, ratio(limit, ours), ratio(ours, ("ours", "1")), ratio(stock, ours)])
    show_tables(
        table_of(["tokens", "limit ms", "ours ms", "stock ms", "limit/ours", "ours/1 token", "stock/ours"], rows)
    )


if __name__ == "__main__":
    main()
