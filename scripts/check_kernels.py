"""Checks our kernels on real models: perplexity against the stock kernels, and batch invariance bit for bit."""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np

from edgespec.chat.template import Rendered
from edgespec.cli import files
from edgespec.kernels.loader import Kernels
from edgespec.llama import runtime
from edgespec.llama.context import LlamaModel
from edgespec.llama.model_file import ModelFile
from edgespec.llama.placement import Placement
from edgespec.machine import cpu
from edgespec.model import Slot

WIDTHS = (*range(2, 17), 64, 512)
COMPARED = 16  # rows of logits, at most, from each pass
WINDOW = 512


def perplexity(slot: Slot, tokens: list[int]) -> float:
    """Over separate windows of 512 tokens."""
    losses = []
    for start in range(0, len(tokens) - 32, 32):
        if start % WINDOW == 0:
            slot.truncate(0)
        logits = slot.feed(tokens[start : start + 32], 32).astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        losses += list(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(32), tokens[start + 1 : start + 33]])
    return float(np.exp(np.mean(losses)))


def differing_widths(slot: Slot, tokens: list[int], context: int, widths: tuple[int, ...] = WIDTHS) -> list[int]:
    """The widths at which a pass after `context` tokens differs from one-token passes."""
    slot.truncate(0)
    slot.feed(tokens[:context], 0)
    following = tokens[context : context + max(widths)]
    expected = np.concatenate([slot.feed([token], 1).copy() for token in following])
    differing = []
    for width in widths:
        slot.truncate(context)
        rows = min(width, COMPARED)
        if slot.feed(following[:width], rows).tobytes() != expected[width - rows : width].tobytes():
            differing.append(width)
    return differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="GGUF files or catalog names")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file of 3,100 tokens or more")
    parser.add_argument("--tokens", type=int, default=2048, help="that perplexity is taken over")
    parser.add_argument("--contexts", type=int, nargs="*", default=[100, 2560], help="at which widths are compared")
    args = parser.parse_args()
    if not isinstance(kernels := runtime.start(), Kernels):
        raise SystemExit(str(kernels))

    failed = False
    size = max(args.contexts, default=0) + max(WIDTHS)
    for name in args.models:
        path, _ = files.find_models(name)
        with closing(ModelFile(path)) as file:
            tokens = file.vocabulary.encode(Rendered(files.read_text_file(args.text), None))
            if len(tokens) <= max(size, args.tokens):
                raise SystemExit(
                    f"{args.text} has {len(tokens)} tokens, and more than {max(size, args.tokens)} are needed."
                )
            with closing(LlamaModel(file, Placement(WINDOW, cpu.usable_cores(), None))) as model:
                stock = perplexity(model.slots[0], tokens[: args.tokens + 1])
            with closing(LlamaModel(file, Placement(size, cpu.usable_cores(), kernels, chunk=max(WIDTHS)))) as model:
                ours = perplexity(model.slots[0], tokens[: args.tokens + 1])
                differing = {context: differing_widths(model.slots[0], tokens, context) for context in args.contexts}
        verdicts = [f"at {context}: {widths or 'identical'}" for context, widths in differing.items()]
        print(
            f"{path.name}: perplexity {ours:.3f}, stock {stock:.3f} ({ours / stock - 1:+.2%})",
            *verdicts,
            sep="; ",
            flush=True,
        )
        failed |= abs(ours / stock - 1) > 0.01 or any(differing.values())
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
