"""The tensors and metadata of each family of tiny models. tiny_models.py writes them."""

from gguf import GGMLQuantizationType as Kind

from scripts.standins import families, layers
from scripts.standins.families import Family
from scripts.standins.layers import Heads, Scan, norms, routing, without

WIDTH, HEADS, HEAD_SIZE, KV_WIDTH, HIDDEN = 256, 4, 64, 128, 512


def attention(width=WIDTH, head_size=HEAD_SIZE, kv_heads=2):
    return layers.attention(width, Heads(HEADS, kv_heads, head_size))


def feed_forward(width=WIDTH, hidden=HIDDEN):
    return layers.feed_forward(width, hidden)


def experts(count, width=WIDTH, hidden=HIDDEN):
    return layers.experts(count, width, hidden)


def with_biases(matrices):
    return matrices | {name.replace(".weight", ".bias"): shape[:-1] for name, shape in matrices.items()}


def gemma_layer(width, head_size, kv_heads, hidden):
    return (
        norms(width, "attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm")
        | norms(head_size, "attn_q_norm", "attn_k_norm")
        | attention(width, head_size, kv_heads)
        | feed_forward(width, hidden)
    )


def per_layer_input(width, size):
    """What mixes a layer's own embedding of the token into the state."""
    return {"inp_gate.weight": (size, width), "proj.weight": (width, size), "post_norm.weight": (width,)}


ATTENTION, FEED_FORWARD, EXPERTS = attention(), feed_forward(), experts(4)
QKV_BIASES = {"attn_q.bias": (WIDTH,), "attn_k.bias": (KV_WIDTH,), "attn_v.bias": (KV_WIDTH,)}
NORMS = {"attn_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,)}
HEAD_NORMS = {"attn_q_norm.weight": (HEAD_SIZE,), "attn_k_norm.weight": (HEAD_SIZE,)}
POST_NORMS = {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
DENSE = NORMS | ATTENTION | FEED_FORWARD
CONVOLUTION, MTP = layers.short_convolution(WIDTH, 3), layers.mtp(WIDTH)
QWEN_NORMS, SCAN = norms(WIDTH, "attn_norm", "post_attention_norm"), Scan(4, 4, 64, 64)
GATED_ATTENTION = layers.gated_attention(WIDTH, Heads(HEADS, 2, HEAD_SIZE)) | FEED_FORWARD | QWEN_NORMS
DELTA_NET = FEED_FORWARD | QWEN_NORMS | layers.delta_net(WIDTH, SCAN)
PHI = (
    NORMS
    | {"attn_qkv.weight": (WIDTH + 2 * KV_WIDTH, WIDTH), "attn_output.weight": (WIDTH, WIDTH)}
    | {"ffn_up.weight": (2 * HIDDEN, WIDTH), "ffn_down.weight": (WIDTH, HIDDEN)}
)
SHARED_EXPERT = layers.shared_expert(WIDTH, HIDDEN)
BIASED_ROUTING = experts(8, hidden=128) | {"exp_probs_b.bias": (8,)}

WINDOW = {"attention.sliding_window": 24}
# The tests' texts are longer than the original context.
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 64}
HEAD_SIZES = {"attention.key_length": HEAD_SIZE, "attention.value_length": HEAD_SIZE}
# Gemma 3n and 4 do not divide their scores by the root of the head size. Their learned norms keep them small.
SMALL_QUERIES = {"attn_q_norm.weight": HEAD_SIZE**-0.5}

# Like the real 2,880, its width is a multiple of 32 but not of 256.
GPT_OSS = Family(
    "gpt-oss",
    [
        norms(288, "attn_norm", "post_attention_norm")
        | with_biases(attention(288) | experts(8, 288, 160))
        | {"attn_sinks.weight": (HEADS,)}
    ],
    routing(8, 4, 160) | HEAD_SIZES | WINDOW | YARN,
    width=288,
    kinds={f"ffn_{part}_exps.weight": Kind.MXFP4 for part in ("gate", "up", "down")},
)

# llama.cpp fixes its 4 AltUp streams, its LAuReL rank of 64 and its per-layer embeddings of 256. It also fixes that
# the first 10 layers have sparse activations, and that those after the first 20 share their keys and values.
GEMMA_3N = Family(
    "gemma3n",
    [
        gemma_layer(128, 32, 2, 128)
        | per_layer_input(128, 256)
        | norms(128, "altup_router_norm", "altup_correct_scale", "laurel_post_norm")
        | {"altup_router.weight": (4, 128), "altup_predict_coef.weight": (16, 4), "altup_correct_coef.weight": (4, 4)}
        | {"laurel_l.weight": (64, 128), "laurel_r.weight": (128, 64)}
    ],
    WINDOW
    | {"feed_forward_length": 128, "embedding_length_per_layer_input": 256}
    | {"attention.sliding_window_pattern": [*[True, True, True, True, False] * 4, True, False]},
    depth=22,
    width=128,
    tied=True,
    outer={"altup_proj.weight": (3, 128, 128), "altup_unembd_proj.weight": (3, 128, 128)},
    kinds={
        f"{name}.weight": Kind.F16
        for name in ("altup_proj", "altup_unembd_proj", "altup_router", "laurel_l", "laurel_r", "per_layer_model_proj")
    },
    # At full strength, so many random layers would blow each rounding up until no two kernels agree.
    gains=SMALL_QUERIES
    | {f"{name}_norm.weight": 0.2 for name in ("post_attention", "post_ffw", "post", "laurel_post")},
)

# The layers without a window have heads twice as large.
GEMMA_4_HEADS = (
    WINDOW
    | {"attention.key_length": 128, "attention.value_length": 128, "rope.dimension_count": 128}
    | {"attention.key_length_swa": 64, "attention.value_length_swa": 64, "rope.dimension_count_swa": 64}
    | {"final_logit_softcapping": 30.0}
)
OUTPUT_SCALE = {"layer_output_scale.weight": (1,)}
# As in E2B, the later layers share the earlier ones' keys and values, and have twice the hidden size.
GEMMA_4 = Family(
    "gemma4",
    [
        gemma_layer(WIDTH, head_size, 1, hidden) | per_layer_input(WIDTH, 64) | OUTPUT_SCALE
        for hidden in (256, 512)
        for head_size in (64, 128)
    ],
    GEMMA_4_HEADS
    | {"attention.head_count_kv": 1, "attention.shared_kv_layers": 2, "feed_forward_length": [256, 256, 512, 512]}
    | {"attention.sliding_window_pattern": [True, False] * 2, "embedding_length_per_layer_input": 64},
    depth=4,
    tied=True,
    outer={"rope_freqs.weight": (64,)},
    kinds={"per_layer_model_proj.weight": Kind.BF16},
    gains=SMALL_QUERIES,
)
GEMMA_4_EXPERTS = (
    {"ffn_gate_inp.weight": (8, WIDTH), "ffn_gate_inp.scale": (WIDTH,), "ffn_gate_up_exps.weight": (8, 2 * 96, WIDTH)}
    | {"ffn_down_exps.weight": (8, WIDTH, 96), "ffn_down_exps.scale": (8,)}
    | norms(WIDTH, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    | OUTPUT_SCALE
)
# As in 26B-A4B, experts run beside a dense network, and the layers without a window use their keys as values.
GEMMA_4_MOE = Family(
    "gemma4",
    [
        gemma_layer(WIDTH, 64, 2, HIDDEN) | GEMMA_4_EXPERTS,
        without(gemma_layer(WIDTH, 128, 1, HIDDEN), "attn_v.weight") | GEMMA_4_EXPERTS,
    ],
    GEMMA_4_HEADS
    | routing(8, 4, 96)
    | {"attention.head_count_kv": [2, 1], "attention.sliding_window_pattern": [True, False]}
    | {"embedding_length_per_layer_input": 0},
    tied=True,
    outer={"rope_freqs.weight": (64,)},
    gains=SMALL_QUERIES,
)

MIMO_LAYER = NORMS | FEED_FORWARD | {name: shape for name, shape in PHI.items() if name.startswith("attn_")}
# Two layers, and then three for multi-token prediction.
SEVERAL_MTP = {
    "mimo2": Family(
        "mimo2",
        [*[MIMO_LAYER] * 2, *[MIMO_LAYER | MTP] * 3],
        WINDOW
        | {"attention.sliding_window_pattern": [True, False, True, True, True], "nextn_predict_layers": 3}
        | {"expert_feed_forward_length": 64},
        depth=5,
    )
}

FAMILIES = {
    "llama": Family("llama", [DENSE]),
    "llama3": Family("llama", [DENSE], {"rope.freq_base": 5e5}, tied=True, outer={"rope_freqs.weight": (32,)}),
    "experts": Family("llama", [NORMS | ATTENTION | EXPERTS], {"expert_count": 4, "expert_used_count": 2}),
    "mistral3": Family(
        "mistral3",
        [NORMS | attention(head_size=128) | FEED_FORWARD],
        YARN
        | {"attention.key_length": 128, "attention.value_length": 128}
        | {"attention.temperature_scale": 0.1, "rope.scaling.yarn_log_multiplier": 1.0},
        tied=True,
    ),
    "smollm3": Family("smollm3", [DENSE], depth=4, tied=True),  # each fourth layer has no RoPE
    "qwen2": Family("qwen2", [DENSE | QKV_BIASES]),
    "qwen2moe": Family(
        "qwen2moe",
        [NORMS | ATTENTION | QKV_BIASES | experts(6, hidden=96) | SHARED_EXPERT],
        routing(6, 4, 96) | {"expert_shared_feed_forward_length": HIDDEN},
    ),
    "qwen3": Family("qwen3", [DENSE | HEAD_NORMS]),
    "qwen3moe": Family("qwen3moe", [NORMS | ATTENTION | HEAD_NORMS | experts(16, hidden=64)], routing(16, 8, 64)),
    "granitemoe": Family(
        "granitemoe",
        [NORMS | ATTENTION | experts(10, hidden=64)],
        {"expert_count": 10, "expert_used_count": 8, "feed_forward_length": 64}
        | {"embedding_scale": 12.0, "residual_scale": 0.22, "attention.scale": 1 / HEAD_SIZE, "logit_scale": 6.0},
        tied=True,
    ),
    "gemma2": Family("gemma2", [DENSE | POST_NORMS], WINDOW | {"attn_logit_softcapping": 5.0}, tied=True),
    "gemma3": Family("gemma3", [DENSE | POST_NORMS | HEAD_NORMS], WINDOW, tied=True),
    "gemma3n": GEMMA_3N,
    "gemma4": GEMMA_4,
    "gemma4moe": GEMMA_4_MOE,
    "gpt-oss": GPT_OSS,
    "phi3": Family("phi3", [PHI]),
    # As in Phi-4-mini, RoPE turns three quarters of a head. A KV cache of over 256 cells selects the long factors.
    "phi3-longrope": Family(
        "phi3",
        [PHI],
        {"rope.dimension_count": 48, "rope.scaling.original_context_length": 256, "rope.scaling.attn_factor": 1.19},
        tied=True,
        outer={"rope_factors_long.weight": (24,), "rope_factors_short.weight": (24,)},
    ),
    "recurrent": families.mamba(2, WIDTH, 16, 32),
    "hybrid": Family("lfm2", [NORMS | FEED_FORWARD | CONVOLUTION, DENSE | HEAD_NORMS], {"shortconv.l_cache": 3}),
    "lfm2moe": Family(
        "lfm2moe",
        [
            NORMS | CONVOLUTION | FEED_FORWARD,
            NORMS | ATTENTION | HEAD_NORMS | BIASED_ROUTING,
            NORMS | CONVOLUTION | BIASED_ROUTING,
        ],
        routing(8, 4, 128) | {"shortconv.l_cache": 3, "leading_dense_block_count": 1, "expert_gating_func": 2},
        depth=3,
        tied=True,
    ),
}
# As DeepSeek's and GLM-4.7-Flash's, its keys are 512 latent numbers and 64 that rotate. Its values are the first 512.
LATENT_LAYER = (
    NORMS
    | FEED_FORWARD
    | {"attn_q_a.weight": (64, WIDTH), "attn_q_a_norm.weight": (64,), "attn_q_b.weight": (HEADS * 128, 64)}
    | {"attn_kv_a_mqa.weight": (576, WIDTH), "attn_kv_a_norm.weight": (512,), "attn_output.weight": (WIDTH, WIDTH)}
    | {"attn_k_b.weight": (HEADS, 512, 64), "attn_v_b.weight": (HEADS, HEAD_SIZE, 512)}
)
LATENT = (
    routing(4, 2, 64)
    | {"leading_dense_block_count": 2, "expert_shared_count": 1, "expert_gating_func": 2, "rope.dimension_count": 64}
    | {"attention.head_count_kv": 1, "attention.q_lora_rank": 64, "attention.kv_lora_rank": 512}
    | {"attention.key_length": 576, "attention.value_length": 512}
    | {"attention.key_length_mla": 128, "attention.value_length_mla": HEAD_SIZE}
)


def sparse(heads):
    """An indexer with this many heads chooses 16 cells for each token."""
    indexer = {"k_norm.weight": (128,), "k_norm.bias": (128,), "proj.weight": (heads, WIDTH)}
    indexer |= {"attn_k.weight": (128, WIDTH), "attn_q_b.weight": (heads * 128, 64)}
    sizes = {"head_count": heads, "key_length": 128, "top_k": 16}
    return Family(
        "deepseek32",
        [LATENT_LAYER | {f"indexer.{name}": shape for name, shape in indexer.items()}],
        LATENT | {f"attention.indexer.{name}": size for name, size in sizes.items()},
    )


ATTENTIONS = {
    "latent": Family("deepseek2", [LATENT_LAYER], LATENT),
    "sparse": sparse(12),
    "alibi": Family("refact", [DENSE]),
    "unfused": Family(
        "grok",
        [NORMS | ATTENTION | experts(2, hidden=64) | norms(WIDTH, "attn_output_norm", "layer_output_norm")],
        routing(2, 2, 64) | {"embedding_scale": 1.0},
    ),
    "heads of 40": Family("llama", [DENSE | attention(head_size=40)], Heads(HEADS, 2, 40).settings()),
}
# With three layers, of which the last is for multi-token prediction.
WITH_MTP = {
    "mellum": Family(
        "mellum",
        [*[NORMS | ATTENTION | HEAD_NORMS | EXPERTS] * 2, NORMS | ATTENTION | HEAD_NORMS | EXPERTS | MTP],
        routing(4, 2, HIDDEN) | {"nextn_predict_layers": 1},
    ),
    "qwen35": Family(
        "qwen35",
        [DELTA_NET, GATED_ATTENTION, GATED_ATTENTION | MTP],
        SCAN.settings()
        | {"full_attention_interval": 2}
        | {"rope.dimension_sections": [11, 11, 10, 0], "nextn_predict_layers": 1},
    ),
}
