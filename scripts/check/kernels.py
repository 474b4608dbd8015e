"""Checks our kernels on real models: perplexity against the stock kernels, and batch invariance bit for bit."""

import argparse
import hashlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from edgespec.chat.template import Rendered
from edgespec.cli import files
from edgespec.kernels.loader import Kernels
from edgespec.llama import runtime
from edgespec.llama.context import LlamaModel
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.placement import Placement
from edgespec.machine import cpu
from edgespec.model import MAX_OUTPUTS, Logits, Slot

WIDTHS = (*range(1, 17), 64, 512)
WINDOW, STEP = 512, 32  # tokens that perplexity reads as one text, and in one pass


def perplexity(slot: Slot, tokens: list[int], opening: Sequence[int] = (), after: int = 0) -> float:
    """Over separate windows. `opening` replaces the first tokens of each: Gemma is lost without its start token.

    With `after`, it is over one text instead, of which so many tokens are read and not scored.
    """
    losses = []
    slot.truncate(0)
    slot.feed(tokens[:after], 0)
    for start in range(after, len(tokens) - STEP, STEP):
        inputs, wanted = tokens[start : start + STEP], tokens[start + 1 : start + STEP + 1]
        if start % WINDOW == 0 and not after:
            slot.truncate(0)
            inputs[: len(opening)] = opening
        logits = slot.feed(inputs, STEP).astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        losses += list(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(STEP), wanted])
    return float(np.exp(np.mean(losses)))


def digests(logits: Logits) -> list[bytes]:
    """Of each row's bits. The rows themselves would take half a gigabyte with a large vocabulary."""
    return [hashlib.sha256(row).digest() for row in logits]


def differing_widths(slot: Slot, tokens: list[int], context: int, widths: tuple[int, ...] = WIDTHS) -> list[int]:
    """The widths at which a pass after `context` tokens differs from one-token passes, in the rows that it can give."""
    slot.truncate(0)
    slot.feed(tokens[:context], 0)
    slot.checkpoint()  # a recurrent state cannot be cut back otherwise
    following = tokens[context : context + max(widths)]
    expected = [digests(slot.feed([token], 1))[0] for token in following]
    differing = []
    for width in widths:
        slot.truncate(context)
        rows = min(width, MAX_OUTPUTS)
        if digests(slot.feed(following[:width], rows)) != expected[width - rows : width]:
            differing.append(width)
    return differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="GGUF files or catalog names")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file of over 4,096 tokens")
    parser.add_argument("--tokens", type=int, default=4096, help="that perplexity is taken over")
    parser.add_argument("--after", type=int, default=0, help="of those, the first so many are only context")
    parser.add_argument("--contexts", type=int, nargs="*", default=[100, 2560], help="at which widths are compared")
    args = parser.parse_args()
    if not isinstance(kernels := runtime.start(), Kernels):
        raise SystemExit(str(kernels))

    failed = False
    size = max(max(args.contexts, default=0) + max(WIDTHS), args.tokens if args.after else 0)
    for name in args.models:
        path, _ = files.find_models(name)
        with closing(ModelFile(path)) as file:
            tokens = file.vocabulary.encode(Rendered(files.read_text_file(args.text), None))
            if len(tokens) <= max(size, args.tokens):
                raise SystemExit(
                    f"{args.text} has {len(tokens)} tokens, and more than {max(size, args.tokens)} are needed."
                )
            opening = file.vocabulary.encode(Rendered("", None))
            # Both have the same context size, because LongRoPE depends on it.
            with closing(LlamaModel(file, Placement(size, cpu.usable_cores(), None))) as model:
                stock = perplexity(model.slots[0], tokens[: args.tokens + 1], opening, args.after)
            with closing(LlamaModel(file, Placement(size, cpu.usable_cores(), kernels, chunk=max(WIDTHS)))) as model:
                ours = perplexity(model.slots[0], tokens[: args.tokens + 1], opening, args.after)
                differing = {context: differing_widths(model.slots[0], tokens, context) for context in args.contexts}
                verdicts = [f"{model.kernels}, {'' if model.batch_invariant else 'not '}batch-invariant"]
        for context, widths in differing.items():
            verdicts.append(f"at {context}: {f'widths {widths} differ' if widths else 'identical'}")
        print(
            f"{path.name}: perplexity {ours:.3f}, stock {stock:.3f} ({ours / stock - 1:+.2%})",
            *verdicts,
            sep="; ",
            flush=True,
        )
        failed |= not abs(ours / stock - 1) <= 0.01 or any(differing.values())  # NaN fails too
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
