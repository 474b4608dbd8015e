"""Writes tiny heads with random weights, in the formats that llama.cpp's converter gives published ones."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from tiny_families import (
    DENSE,
    GEMMA_4_HEADS,
    HEAD_NORMS,
    HEADS,
    HIDDEN,
    OUTPUT_SCALE,
    SMALL_QUERIES,
    WIDTH,
    feed_forward,
    gemma_layer,
    norms,
    with_biases,
    without,
)
from tiny_models import TOKENS, add_settings, add_tensor, add_vocabulary, finish, write_eagle, write_model

MASK = 3
RANK, CANDIDATES, SCORER_WIDTH = 32, 8, 64
CONVOLUTIONS = {"conv_kernel_size": 2, "conv_group_size": 16}


def in_layers(layers, first=0):
    return {f"blk.{index}.{name}": shape for index, layer in enumerate(layers, first) for name, shape in layer.items()}


def convolutions(layers):
    parts = {"conv_base": (2, 2, WIDTH), "conv_proj.weight": (2 * 2 * WIDTH // 16, WIDTH)}
    return in_layers([{f"{at}_{name}": shape for at in ("attn", "ffn") for name, shape in parts.items()}] * layers)


def lilicorr_scorer(layers, block):
    """Its own layer and the network of its features are numbered after the head's layers."""
    width, nodes = SCORER_WIDTH, (block - 1) * CANDIDATES
    matrices = {f"{name}_proj": (width, WIDTH) for name in ("token", "pass_hidden", "context")}
    matrices |= {f"{name}_head": (RANK, width) for name in ("in", "out", "anchor_out")}
    matrices |= {"factor_input_proj": (width, 3 * width), "layers.0.attn.in_proj": (3 * width, width)}
    own = with_biases({f"{name}.weight": shape for name, shape in matrices.items()})
    own |= norms(width, "output_norm", "anchor_norm") | {"attention_bias.bias": (2, nodes, nodes)}
    own |= {"slot_embedding.weight": (block - 1, width), "rank_embedding.weight": (CANDIDATES, width)}
    layer = {"attn_output.weight": (width, width)} | without(feed_forward(width, 2 * width), "ffn_gate.weight")
    features = with_biases({"ffn_up.weight": (width, 5), "ffn_down.weight": (width, width)})
    features |= {"ffn_norm.weight": (5,), "ffn_norm.bias": (5,)}
    numbered = in_layers([with_biases(layer) | norms(width, "attn_norm", "ffn_norm"), features], layers)
    return {f"lilicorr.{name}": shape for name, shape in own.items()} | numbered


def write_head(path, architecture, settings, shapes, kind, gains, *, mask=None, padding=0, tensors=None, **other):
    """A setting or a shape that is None is left out."""
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(7)
    usual = {"context_length": 2048, "attention.head_count": HEADS, "attention.layer_norm_rms_epsilon": 1e-5}
    for prefix, values in ({architecture: usual | settings} | other).items():
        add_settings(writer, prefix, {key: value for key, value in values.items() if value is not None})
    add_vocabulary(writer, [*TOKENS, *(f"[PAD{index}]" for index in range(padding))])
    if mask is not None:
        writer.add_mask_token_id(mask)
    for name, shape in shapes.items():
        if shape:
            # llama.cpp adds these to activations, which it can do only with floats.
            own_kind = Kind.F32 if "conv_base" in name or "_embedding" in name else kind
            gain = next((gain for ending, gain in gains.items() if name.endswith(ending)), 1)
            add_tensor(writer, rng, name, shape, own_kind, gain)
    for name, values in (tensors or {}).items():
        writer.add_tensor(name, values)
    finish(writer)
    return path


def write_block_head(
    path,
    variant="dflash",
    *,
    block=8,
    taps=(1, 0),
    kind=Kind.Q8_0,
    vocabulary=None,
    own_matrices=False,
    mask=MASK,
    padding=0,
    metadata=None,
    shapes=None,
    gains=None,
):
    """`vocabulary` lists the tokens that it scores. Without `own_matrices`, it borrows the target's two."""
    layers, size, other = 2, len(TOKENS) + padding, {}
    scored = len(vocabulary) if vocabulary else size
    settings = {"block_count": layers, "embedding_length": WIDTH, "feed_forward_length": HIDDEN}
    settings |= {"attention.head_count_kv": 2, "block_size": block, "target_layers": list(taps)}
    parts = in_layers([DENSE | HEAD_NORMS] * layers) | norms(WIDTH, "enc.output_norm", "output_norm")
    parts |= {"fc.weight": (WIDTH, len(taps) * WIDTH)}
    parts |= {"token_embd.weight": (size, WIDTH)} if own_matrices else {}
    parts |= {"output.weight": (scored, WIDTH)} if own_matrices or vocabulary else {}
    if variant == "dspark":
        parts |= {"markov_w1.weight": (size, RANK), "markov_w2.weight": (scored, RANK)}
        parts |= with_biases({"conf_proj.weight": (1, WIDTH + RANK)})
    elif variant == "dflash2":
        settings |= CONVOLUTIONS | {"selector_rank": RANK, "selector_top_k": CANDIDATES}
        parts |= {f"selector_{name}.weight": (size, RANK) for name in ("predecessor", "successor")}
        parts |= {"selector_hidden.weight": (RANK, WIDTH)} | convolutions(layers)
    elif variant == "lilicorr":
        other["lilicorr"] = {"hidden_size": SCORER_WIDTH, "mlp_hidden_size": 2 * SCORER_WIDTH, "factor_dim": RANK}
        other["lilicorr"] |= {"candidate_topk": CANDIDATES, "num_heads": 2, "num_layers": 1}
        other["lilicorr"] |= {"vector_eps": 1e-6, "logit_scale": 20.0}
        parts |= lilicorr_scorer(layers, block)
    # So that the token before a guess matters to it as much as the text does.
    gains = {"markov_w1.weight": 5, "selector_predecessor.weight": 5, "_embedding.weight": 8} | (gains or {})
    tensors = {"d2t": np.array(vocabulary, np.int64)} if vocabulary else None
    settings, parts = settings | (metadata or {}), parts | (shapes or {})
    return write_head(
        path, "dflash", settings, parts, kind, gains, mask=mask, padding=padding, tensors=tensors, **other
    )


def write_assistant(path, *, kind=Kind.Q8_0, target_width=WIDTH, kv_heads=(1, 1), padding=0, metadata=None):
    """For the family gemma4, or with `kv_heads` of (2, 1) for gemma4moe."""
    width = 128
    settings = without(GEMMA_4_HEADS, "final_logit_softcapping")
    settings |= {"block_count": 2, "nextn_predict_layers": 2, "feed_forward_length": HIDDEN}
    settings |= {"embedding_length": width, "embedding_length_out": target_width}
    settings |= {"attention.head_count_kv": list(kv_heads), "attention.sliding_window_pattern": [True, False]}
    borrowed = "attn_k.weight", "attn_v.weight", "attn_k_norm.weight"
    parts = in_layers(without(gemma_layer(width, size, 1, HIDDEN), *borrowed) | OUTPUT_SCALE for size in (64, 128))
    parts |= {"token_embd.weight": (len(TOKENS) + padding, width), "rope_freqs.weight": (64,)}
    parts |= {"nextn.pre_projection.weight": (width, 2 * target_width)} | norms(width, "output_norm")
    parts |= {"nextn.post_projection.weight": (target_width, width)}
    return write_head(
        path, "gemma4-assistant", settings | (metadata or {}), parts, kind, SMALL_QUERIES, padding=padding
    )


def write_mtp_pair(target, head, family="qwen35", layers=3, **options):
    """A model without its layers for multi-token prediction, and those in a file of their own."""
    write_model(target, family, layers=layers, lacking=range(2, layers), **options)
    return target, write_model(head, family, layers=layers, lacking=range(2), **options)


def write_pair(folder, variant, family=None, *, kind=Kind.Q8_0, padding=0, **options):
    """A target and its head. `variant` is a block head's, or eagle, assistant or nextn."""
    target, head = folder / "target.gguf", folder / "head.gguf"
    if variant == "nextn":
        return write_mtp_pair(target, head, family or "qwen35", kind=kind, padding=padding, **options)
    if variant == "eagle":
        write_eagle(head, kind=kind, **options)
    elif variant == "assistant":
        write_assistant(head, kind=kind, padding=padding, **options)
    else:
        write_block_head(head, variant, kind=kind, padding=padding, **options)
    family = family or ("gemma4" if variant == "assistant" else "qwen3")
    return write_model(target, family, kind=kind, padding=padding, layers=3 if family == "qwen35" else None), head
