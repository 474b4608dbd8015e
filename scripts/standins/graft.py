"""Puts a trained Llama's layers into a hybrid architecture, between random recurrent layers with a small output.

The graft writes real text, much like its donor's, so the donor's drafts guess well for it. Its logits still depend on
its recurrent states, so a wrong state changes the text before long.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from edgespec.llama.files.header import Header
from edgespec.store.gguf_files import Tensors, copy_metadata, copy_tensors, typed, write_gguf
from scripts.standins import families
from scripts.standins.families import LONG_MEMORY, Family
from scripts.standins.layers import Heads, Scan, Shapes, without
from scripts.standins.weights import draw
from scripts.standins.writer import settings_of

PERIOD = 4  # trained layers after each recurrent one
GAINS = LONG_MEMORY | {"ffn_down.weight": 0.01}
OVERWHELMING = 1e4  # beside it, the rest of a query or a key adds nothing to their root mean square
OPEN_GATE = 20.0


class Host(NamedTuple):
    """An architecture that takes the donor's layers."""

    family: Family  # of a recurrent layer, and then one with attention
    adapt: Callable[[Tensors], Tensors]  # a layer of the donor
    gain: float  # on a recurrent layer's output. With it, about one likeliest token in ten is not the donor's


def mamba2_host(width: int, hidden: int, heads: Heads) -> Host:
    """Without its scales and with RoPE, Granite's attention is Llama's."""
    family = families.granite_hybrid("RA", width, hidden, heads, Scan(width // 32, 2, 64, 64))
    scales = "embedding_scale", "residual_scale", "logit_scale", "attention.scale", "rope.scaling.finetuned"
    return Host(Family(family.architecture, family.layers, without(family.metadata, *scales), width=width), dict, 0.3)


def delta_net_host(width: int, hidden: int, heads: Heads) -> Host:
    family = families.qwen35("RA", width, hidden, heads._replace(size=2 * heads.size), Scan(8, 4, 64, 64))
    return Host(family, lambda layer: as_gated_attention(layer, heads), 0.45)


HOSTS = {"mamba2": mamba2_host, "delta-net": delta_net_host}


def as_gated_attention(layer: Tensors, heads: Heads) -> Tensors:
    """Qwen3.5 normalises its queries and keys, and gates its output. These tensors make both do nothing.

    Each head gets a second half of zeros. A bias puts one huge number there, so the norm divides by a constant,
    which its weights undo. They also wipe that number out. Another bias holds the gate open.
    """
    size, zeros = heads.size, np.zeros(heads.size)
    halves = np.arange(size).reshape(-1, 2).T.ravel()  # Llama rotates neighbours, and Qwen row i with row i + size/2

    def padded(name: str, order: NDArray, times: int) -> tuple[NDArray, Kind]:
        data, kind = layer[name]
        rows = data.reshape(-1, size, data.shape[-1])[:, order]
        return np.pad(rows, ((0, 0), (0, (times - 1) * size), (0, 0))).reshape(-1, data.shape[-1]), kind

    def vector(*parts: NDArray, times: int = 1) -> tuple[NDArray, Kind]:
        return np.tile(np.concatenate(parts), times).astype(np.float32), Kind.F32

    output, kind = layer["attn_output.weight"]
    columns = np.pad(output.reshape(len(output), heads.count, 1, -1), ((0, 0), (0, 0), (0, 1), (0, 0)))
    huge, divisor = OVERWHELMING * np.eye(size)[0], np.full(size, OVERWHELMING / np.sqrt(2 * size))
    return without(layer, "ffn_norm.weight") | {
        "post_attention_norm.weight": layer["ffn_norm.weight"],
        "attn_q.weight": padded("attn_q.weight", halves, 4),
        "attn_k.weight": padded("attn_k.weight", halves, 2),
        "attn_v.weight": padded("attn_v.weight", np.arange(size), 2),
        "attn_output.weight": (columns.reshape(len(output), -1), kind),
        "attn_q.bias": vector(zeros, huge, np.full(2 * size, OPEN_GATE), times=heads.count),
        "attn_k.bias": vector(zeros, huge, times=heads.kv_count),
        "attn_q_norm.weight": vector(divisor * np.sqrt(2), zeros),  # scores are divided by the root of the head's size
        "attn_k_norm.weight": vector(divisor, zeros),
    }


def grafted_layers(donor: Header, host: Host, depth: int, strength: float) -> Iterator[Tensors]:
    rng, gains = np.random.default_rng(0), GAINS | {"ssm_out.weight": strength * host.gain}
    recurrent: Shapes = host.family.layers[0]
    for index in range(depth):
        if index % PERIOD == 1:  # not before the first layer, whose input is so small that any noise would drown it
            yield {name: draw(rng, name, shape, Kind.Q4_0, gains.get(name, 1)) for name, shape in recurrent.items()}
        prefix = f"blk.{index}."
        trained = copy_tensors(donor, [name for name in donor.tensors if name.startswith(prefix)])
        yield host.adapt({name.removeprefix(prefix): tensor for name, tensor in trained.items()})


def write_graft(path: Path, donor_path: Path, recurrence: str, strength: float = 1) -> Path:
    """The donor's blocks of weights must not span its heads, as those of Q4_0 do not."""
    donor, metadata = Header(donor_path), copy_metadata(donor_path)
    own = {key.removeprefix("llama."): metadata.pop(key)[0] for key in list(metadata) if key.startswith("llama.")}
    width, count = own["embedding_length"], own["attention.head_count"]
    heads = Heads(count, own["attention.head_count_kv"], width // count)
    host = HOSTS[recurrence](width, own["feed_forward_length"], heads)
    layers = list(grafted_layers(donor, host, own["block_count"], strength))

    settings = own | without(settings_of(host.family, layers), "attention.layer_norm_rms_epsilon")
    if settings.pop("full_attention_interval", None):
        settings["attention.recurrent_layers"] = [int("ssm_a" in layer) for layer in layers]
    architecture, name = host.family.architecture, f"{metadata['general.name'][0]} with {recurrence}"
    metadata |= typed({f"{architecture}.{key}": value for key, value in settings.items()})
    metadata |= typed({"general.architecture": architecture, "general.name": name})
    tensors = copy_tensors(donor, [name for name in donor.tensors if not name.startswith("blk.")])
    tensors |= {f"blk.{index}.{name}": tensor for index, layer in enumerate(layers) for name, tensor in layer.items()}
    write_gguf(path, without(metadata, "general.source.repo_url"), tensors)
    return path
