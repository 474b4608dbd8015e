"""Shows where a round's time goes: the target's pass, the draft's passes, and Python."""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from edgespec.cli import bench_runs, files
from edgespec.engine.api import Engine
from edgespec.engine.core import EngineCore
from edgespec.engine.loading.loader import Models
from edgespec.evaluation.bench import Prompt
from edgespec.settings import Loading, Sampling, Speculation
from edgespec.store.gguf_files import read_metadata, write_gguf


def pad_vocabulary(source: Path, target: Path, size: int) -> Path:
    """Adds unused tokens with zero weights. They cost what real ones do, and are never chosen."""
    reader = gguf.GGUFReader(source)
    metadata = read_metadata(reader)
    tokens = metadata["tokenizer.ggml.tokens"][0]
    extra = size - len(tokens)
    tokens += [f"[PAD{index}]" for index in range(extra)]
    metadata["tokenizer.ggml.token_type"][0].extend([int(gguf.TokenType.UNUSED)] * extra)
    if "tokenizer.ggml.scores" in metadata:  # SentencePiece has them
        metadata["tokenizer.ggml.scores"][0].extend([0.0] * extra)
    metadata.pop(f"{metadata['general.architecture'][0]}.vocab_size", None)
    padded = ("token_embd.weight", "output.weight")
    tensors = {
        t.name: (np.pad(t.data, ((0, extra), (0, 0))) if t.name in padded else t.data, t.tensor_type)
        for t in reader.tensors
    }
    write_gguf(target, metadata, tensors)
    return target


def profile(engine: Engine, target: int, prompts: list[Prompt], sampling: Sampling) -> Counter[str]:
    totals: Counter[str] = Counter()
    decode = llama_cpp.llama_decode

    def timed_decode(context: int, batch: llama_cpp.llama_batch) -> int:
        started = time.perf_counter()
        status = decode(context, batch)
        if reply.tokens:
            part = "target" if context == target else "draft" if batch.n_tokens <= 16 else "prompt"
            totals.update({part: time.perf_counter() - started, f"{part} passes": 1, f"{part} tokens": batch.n_tokens})
        return status

    llama_cpp.llama_decode = timed_decode
    for prompt in prompts:
        engine.forget()
        chunks = engine.stream(prompt.messages, sampling, Speculation())
        reply = chunks.reply
        started = time.perf_counter()
        list(chunks)
        totals.update(
            {"all": time.perf_counter() - started - reply.stats.prompt_seconds, "tokens": len(reply.tokens) - 1}
        )
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--prompts", type=Path, help="by default, the 14 of the headline")
    parser.add_argument("--temp", type=float, default=0.0)
    parser.add_argument("--pad-vocabulary", type=int, metavar="SIZE", help="measure copies with this many tokens")
    args = parser.parse_args()
    target, drafts = files.find_models(args.model, args.draft)
    with tempfile.TemporaryDirectory() as scratch:
        if size := args.pad_vocabulary:
            target, *drafts = (
                pad_vocabulary(p, Path(scratch, f"{n}.gguf"), size) for n, p in enumerate([target, *drafts])
            )
        with Engine(EngineCore(models := Models(target, next(iter(drafts), None), Loading(), print))) as engine:
            sampling = Sampling(temperature=args.temp, max_tokens=128, seed=0)
            totals = profile(engine, models.target.context, bench_runs.read_prompts(args.prompts), sampling)

    rounds = totals["target passes"]
    parts = {
        f"target's pass, {totals['target tokens'] / rounds:.1f} tokens wide": totals["target"],
        f"draft's passes, {totals['draft passes'] / rounds:.1f} of them": totals["draft"],
        "draft reading the prompt": totals["prompt"],
        "Python": totals["all"] - totals["target"] - totals["draft"] - totals["prompt"],
    }
    print(f"A round gives {totals['tokens'] / rounds:.2f} tokens in {totals['all'] / rounds * 1e3:.1f} ms:")
    for name, seconds in parts.items():
        print(f"  {seconds / rounds * 1e3:5.1f} ms  {seconds / totals['all']:5.1%}  {name}")


if __name__ == "__main__":
    main()
