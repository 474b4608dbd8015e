"""Writes tiny GGUF files with random weights, of several families."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from tiny_families import ATTENTION, DENSE, FAMILIES, HEADS, HIDDEN, SEVERAL_MTP, WIDTH, WITH_MTP
from tiny_hybrids import HYBRIDS, HYBRIDS_WITH_MTP

from scripts.standins.writer import (
    CONTROLS,
    TEMPLATE,
    TOKENS,
    add_settings,
    add_tensor,
    add_vocabulary,
    finish,
    write_family,
)

__all__ = ["CONTROLS", "TEMPLATE", "TOKENS", "add_settings", "add_tensor", "add_vocabulary", "finish"]
NAMED = FAMILIES | WITH_MTP | SEVERAL_MTP | HYBRIDS | HYBRIDS_WITH_MTP


def write_model(path, family="llama", **options):
    """`family` is a Family or its name. For the options, see write_family."""
    return write_family(path, NAMED[family] if isinstance(family, str) else family, **options)


def with_every_expert(name):
    """For measuring how rounding differs, which a single flip to another expert would outweigh."""
    count = NAMED[name].metadata.get("expert_count")
    return NAMED[name].with_settings({"expert_used_count": count}) if count else NAMED[name]


def write_eagle(path, *, width=WIDTH, taps=(0, 1, 1), kind=Kind.Q8_0, own_embeddings=False, vocabulary=None, **flags):
    """A head in llama.cpp's format, with published ones' options. `vocabulary` lists the tokens it scores."""
    writer, rng = gguf.GGUFWriter(path, "eagle3"), np.random.default_rng(7)
    settings = {"block_count": 1, "context_length": 64, "embedding_length": WIDTH, "feed_forward_length": HIDDEN}
    for key, value in (
        settings | {"attention.head_count": HEADS, "attention.head_count_kv": 2, "target_hidden_size": width}
    ).items():
        writer.add_uint32(f"eagle3.{key}", value)
    for key, value in flags.items():
        writer.add_bool(f"eagle3.{key}", value)
    writer.add_array("eagle3.target_layers", list(taps))
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    doubled = {name: (rows, 2 * WIDTH) for name, (rows, _) in ATTENTION.items() if "output" not in name}
    shapes = {f"blk.0.{name}": shape for name, shape in (DENSE | doubled | {"attn_norm_2.weight": (WIDTH,)}).items()}
    shapes |= {"fc.weight": (WIDTH, 3 * width), "output_norm.weight": (WIDTH,)}
    shapes |= {"enc.output_norm.weight": (3 * width,)} if flags.get("norm_before_fc") else {}
    shapes |= {"token_embd.weight": (len(TOKENS), WIDTH)} if own_embeddings else {}
    shapes |= {"output.weight": (len(vocabulary), WIDTH)} if vocabulary else {}
    for name, shape in shapes.items():
        add_tensor(writer, rng, name, shape, kind)
    if vocabulary:
        writer.add_tensor("d2t", np.array(vocabulary, np.int64))
    finish(writer)
    return path
