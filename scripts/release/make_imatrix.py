"""Measures how much each column of a catalog model's matrices matters, so that `pull` can round the others more.

The model answers some of the built-in training prompts, and the root mean square of each input of each matrix is
written to edgespec/store/imatrix/. llama.cpp calls this an importance matrix.
"""

import argparse
import re
from collections import defaultdict
from contextlib import closing

import numpy as np

import edgespec
from edgespec.cli import files
from edgespec.llama import runtime, skipping
from edgespec.llama.context import LlamaModel
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.placement import Placement
from edgespec.machine import cpu
from edgespec.store import catalog
from edgespec.training import prompts

# llama.cpp's name for a node of a layer, and the matrices that read it.
READERS = {
    "attn_norm": ("attn_q", "attn_k", "attn_v"),
    "kqv_out": ("attn_output",),
    "ffn_norm": ("ffn_gate", "ffn_up"),
    "ffn_swiglu": ("ffn_down",),
}
NODE = re.compile(rf"({'|'.join(READERS)})-(\d+)")


def mean_squares(file: ModelFile, texts: list[list[int]]) -> dict[str, np.ndarray]:
    """By the names of the matrices that read a node."""
    seen = defaultdict(list)

    def on_node(tensor: int, asking: bool, _: object) -> bool:
        if not (node := NODE.fullmatch(skipping.name_of(tensor).decode())) or asking:
            return bool(node) or not asking
        names = [f"blk.{node[2]}.{matrix}.weight" for matrix in READERS[node[1]]]
        values = np.empty(skipping.size_of(tensor) // 4, np.float32)
        skipping.read(tensor, values.ctypes.data, 0, values.nbytes)
        columns = file.count("feed_forward_length" if node[1] == "ffn_swiglu" else "embedding_length")
        seen[",".join(names)].append(np.square(values.reshape(-1, columns)[1:]).mean(axis=0))  # the first is a sink
        return True

    placement = Placement(512, cpu.usable_cores(), runtime.start(), watcher=skipping.Callback(on_node))
    with closing(LlamaModel(file, placement)) as model:
        for text in texts:
            model.slots[0].truncate(0)
            model.slots[0].feed(text[-model.chunk :], outputs=32)
    return {names: np.mean(parts, axis=0) for names, parts in seen.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a SmolLM2 model of the catalog")
    parser.add_argument("--prompts", type=int, default=64)
    args = parser.parse_args()
    path, _ = files.find_models(f"{args.name}-f16")
    asked = (every := prompts.built_in())[:: len(every) // args.prompts]
    with edgespec.load(path, None) as engine:
        tokens = [engine.encode([edgespec.Message("user", prompt)]) for prompt in asked]
        replies = engine.generate(tokens, edgespec.Sampling(seed=0, max_tokens=80))
    with closing(ModelFile(path)) as file:
        squares = mean_squares(file, [prompt + reply.tokens for prompt, reply in zip(tokens, replies, strict=True)])
    output = catalog.look_up(args.name).imatrix_path
    np.savez_compressed(output, **{names: np.sqrt(values).astype(np.float16) for names, values in squares.items()})
    print(output)


if __name__ == "__main__":
    main()
