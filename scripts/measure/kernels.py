"""Times single passes on our kernels and on the stock ones, against the limits of this machine.

Every measurement is taken once in each round, the limits too, and each figure is the median over the rounds.
A ratio is the median of each round's ratio. Each pass reads the next tokens of a real text, so that a mixture of
experts routes as it does in use.

A limit is the time to read the weights and the visible KV cache, or that of the weights' multiply-adds at the int8
peak, whichever is longer. Of a mixture of experts, it counts the multiply-adds of the active experts, and the bytes of
those that a pass is expected to wake if routing is uniform. That is exact for one token. Real tokens agree on experts
more often, so a wider pass may beat its limit.
"""

import argparse
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import mean, median

import numpy as np

from edgespec import settings
from edgespec.chat.template import Rendered
from edgespec.cli import files
from edgespec.cli.bench_report import show_tables, table_of
from edgespec.kernels.limits import WAYS_TO_READ, Limits
from edgespec.kernels.loader import Kernels
from edgespec.llama import runtime
from edgespec.llama.context import LlamaModel
from edgespec.llama.files.header import Header
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.placement import Placement
from edgespec.machine import cpu
from edgespec.model import MAX_OUTPUTS, Slot
from scripts.llama_source import ROOT

DOCS = sorted((ROOT / "docs").glob("*.md"))


class Work:
    """What a pass must read and multiply."""

    def __init__(self, file: Header, cache_bytes: int) -> None:
        # Only a row of an embedding is read, unless it is the output matrix too.
        tensors = {name: tensor for name, tensor in file.tensors.items() if not name.endswith("token_embd.weight")}
        output = tensors.pop("output.weight", file.tensors["token_embd.weight"])
        experts = [tensors.pop(name) for name in list(tensors) if "_exps." in name]
        self.active_share = file.count("expert_used_count") / file.count("expert_count") if experts else 1.0
        self.expert_bytes = sum(tensor.size for tensor in experts)
        self.other_bytes = output.size + sum(tensor.size for tensor in tensors.values()) + cache_bytes
        self.output_size = output.values
        self.layers_size = sum(tensor.values for tensor in tensors.values())
        self.layers_size += self.active_share * sum(tensor.values for tensor in experts)

    def bytes_read(self, width: int) -> float:
        woken_share = 1 - (1 - self.active_share) ** width  # an expert sleeps only if every token passes it over
        return self.other_bytes + woken_share * self.expert_bytes

    def seconds(self, width: int, outputs: int, bandwidth: float, peak: float) -> float:
        return max(self.bytes_read(width) / bandwidth, (width * self.layers_size + outputs * self.output_size) / peak)


def timer(slot: Slot, text: list[int], width: int, outputs: int, repeats: int) -> Callable[[], float]:
    """Of passes that follow what the slot holds now."""
    context = len(slot.tokens)
    following = itertools.islice(itertools.cycle(text), context, None)

    def measure() -> float:
        times = []
        for _ in range(repeats):
            tokens = list(itertools.islice(following, width))
            slot.truncate(context)
            started = time.perf_counter()
            slot.feed(tokens, outputs)
            times.append(time.perf_counter() - started)
        return median(times)

    return measure


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file or a catalog name")
    parser.add_argument("--context", type=int, default=256, help="tokens in the cache before each pass")
    parser.add_argument("--widths", type=int, nargs="+", default=[2, 4, 8, 16], help="tokens in a pass, beside 1")
    parser.add_argument("--prompt", type=int, default=256, help="tokens in the timed prompt; 0 for none")
    parser.add_argument("--chunk", type=int, default=Placement.chunk, help="tokens in each pass over a prompt")
    parser.add_argument("--text", type=Path, nargs="+", default=DOCS, help="UTF-8 files; by default, these docs")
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
    limits = Limits(kernels, args.threads)
    # Each pass is its width, its rows of logits and its repeats.
    passes = {str(width): (width, min(width, MAX_OUTPUTS), 3) for width in (1, *args.widths)}
    if args.prompt:
        passes[f"prompt of {args.prompt}"] = (args.prompt, 1, 1)

    way = max(range(WAYS_TO_READ), key=lambda way: mean(limits.bandwidth(way) for _ in range(10)))
    probes: dict[object, Callable[[], float]] = {}
    probes["peak"] = limits.int8_peak
    probes["bandwidth"] = lambda: median(limits.bandwidth(way) for _ in range(3))  # right before our one-token pass
    with closing(ModelFile(path)) as file:
        size = args.context + max(width for width, _, _ in passes.values())
        text = file.vocabulary.encode(Rendered("\n".join(map(files.read_text_file, args.text)), None))
        for name, choice in {"ours": kernels, **({} if args.no_stock else {"stock": None})}.items():
            slot = LlamaModel(file, Placement(size, args.threads, choice, args.cache_type, chunk=args.chunk)).slots[0]
            slot.feed(list(itertools.islice(itertools.cycle(text), args.context)), 0)
            slot.checkpoint()  # a recurrent state cannot be cut back otherwise
            for label, shape in passes.items():
                probes[name, label] = timer(slot, text, *shape)
        work = Work(file, slot.saved_size())  # llama.cpp saves only the cells that the next token sees
    samples = defaultdict(list)
    for _ in range(args.rounds):
        for key, probe in probes.items():
            samples[key].append(probe())

    def ratio(over: object, under: object) -> str:
        return f"{median(np.divide(samples[over], samples[under])):.2f}" if samples[over] else "-"

    bandwidths = samples["bandwidth"]
    print(f"{path.name}, {kernels.chosen_set()}, {args.threads} threads, {args.context} tokens of context")
    print(f"bandwidth {median(bandwidths) / 1e9:.1f} GB/s, int8 peak {median(samples['peak']) / 1e9:.0f} G/s")
    share = median(work.bytes_read(1) / np.multiply(samples["ours", "1"], bandwidths))
    print(f"one token reads {work.bytes_read(1) / 1e6:,.1f} MB, at {share:.0%} of the bandwidth")
    if work.expert_bytes:
        print(
            f"a token wakes {work.active_share:.1%} of the experts; the limits of wider passes assume uniform routing"
        )
    print()
    rows = []
    for label, (width, outputs, _) in passes.items():
        samples["limit", label] = [
            work.seconds(width, outputs, bandwidth, peak)
            for bandwidth, peak in zip(bandwidths, samples["peak"], strict=True)
        ]
        ours, limit, stock = ("ours", label), ("limit", label), ("stock", label)
        times = [f"{median(samples[key]) * 1e3:.2f}" if samples[key] else "-" for key in (limit, ours, stock)]
        costs = [ratio(limit, ("limit", "1")), ratio(ours, ("ours", "1"))]  # in one-token passes
        rows.append([label, *times, ratio(limit, ours), *costs, ratio(stock, ours)])
    columns = ["tokens", "limit ms", "ours ms", "stock ms", "limit/ours", "limit/1 token", "ours/1 token", "stock/ours"]
    show_tables(table_of(columns, rows))


if __name__ == "__main__":
    main()
