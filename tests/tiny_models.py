"""Writes tiny GGUF files with random weights, of several families."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType

WIDTH, HEADS, HEAD_SIZE, KV_WIDTH, HIDDEN = 256, 4, 64, 128, 512
CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
LETTERS = "▁abcdefghijklmnopqrstuvwxyz"
TOKENS = ["<unk>", *CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS, *(f"▁{c}" for c in LETTERS[1:])]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)

ATTENTION = {
    "attn_q.weight": (WIDTH, WIDTH),
    "attn_k.weight": (KV_WIDTH, WIDTH),
    "attn_v.weight": (KV_WIDTH, WIDTH),
    "attn_output.weight": (WIDTH, WIDTH),
}
FEED_FORWARD = {
    "ffn_gate.weight": (HIDDEN, WIDTH),
    "ffn_up.weight": (HIDDEN, WIDTH),
    "ffn_down.weight": (WIDTH, HIDDEN),
}
NORMS = {"attn_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,)}
HEAD_NORMS = {"attn_q_norm.weight": (HEAD_SIZE,), "attn_k_norm.weight": (HEAD_SIZE,)}
POST_NORMS = {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
DENSE = NORMS | ATTENTION | FEED_FORWARD
CONVOLUTION = {
    "shortconv.conv.weight": (WIDTH, 3),
    "shortconv.in_proj.weight": (3 * WIDTH, WIDTH),
    "shortconv.out_proj.weight": (WIDTH, WIDTH),
}

# Each family: its architecture, the tensors of its layers in rotation, and metadata of its own.
FAMILIES = {
    "llama": ("llama", [DENSE], {}),
    "qwen2": ("qwen2", [DENSE | {"attn_q.bias": (WIDTH,), "attn_k.bias": (KV_WIDTH,), "attn_v.bias": (KV_WIDTH,)}], {}),
    "qwen3": ("qwen3", [DENSE | HEAD_NORMS], {}),
    "gemma2": ("gemma2", [DENSE | POST_NORMS], {"attention.sliding_window": 24, "attn_logit_softcapping": 5.0}),
    "gemma3": ("gemma3", [DENSE | POST_NORMS | HEAD_NORMS], {"attention.sliding_window": 24}),
    "phi3": (
        "phi3",
        [
            NORMS
            | {"attn_qkv.weight": (WIDTH + 2 * KV_WIDTH, WIDTH), "attn_output.weight": (WIDTH, WIDTH)}
            | {"ffn_up.weight": (2 * HIDDEN, WIDTH), "ffn_down.weight": (WIDTH, HIDDEN)}
        ],
        {},
    ),
    "experts": (
        "llama",
        [
            NORMS
            | ATTENTION
            | {"ffn_gate_inp.weight": (4, WIDTH)}
            | {name.replace(".", "_exps."): (4, *shape) for name, shape in FEED_FORWARD.items()}
        ],
        {"expert_count": 4, "expert_used_count": 2},
    ),
    "recurrent": (
        "mamba",
        [
            {"attn_norm.weight": (WIDTH,), "ssm_in.weight": (2 * HIDDEN, WIDTH), "ssm_out.weight": (WIDTH, HIDDEN)}
            | {"ssm_conv1d.weight": (HIDDEN, 4), "ssm_conv1d.bias": (HIDDEN,), "ssm_x.weight": (64, HIDDEN)}
            | {"ssm_dt.weight": (HIDDEN, 32), "ssm_dt.bias": (HIDDEN,), "ssm_a": (HIDDEN, 16), "ssm_d": (HIDDEN,)}
        ],
        {"ssm.conv_kernel": 4, "ssm.inner_size": HIDDEN, "ssm.state_size": 16, "ssm.time_step_rank": 32},
    ),
    "hybrid": ("lfm2", [NORMS | FEED_FORWARD | CONVOLUTION, DENSE | HEAD_NORMS], {"shortconv.l_cache": 3}),
}


def add_tensor(writer, rng, name, shape, kind):
    if "norm" in name:
        values = rng.normal(1, 0.1, shape)
    elif name.endswith("ssm_a"):
        values = -rng.uniform(0.1, 1, shape)
    else:
        values = rng.normal(0, shape[-1] ** -0.5, shape)
    if len(shape) == 1 or shape[-1] % 32 or "gate_inp" in name:
        kind = Kind.F32
    writer.add_tensor(name, gguf.quantize(values.astype(np.float32), kind), raw_dtype=kind)


def write_model(
    path,
    family="llama",
    *,
    kind=Kind.Q8_0,
    seed=0,
    layers=2,
    tokens=TOKENS,
    padding=0,
    eos=2,
    add_bos=True,
    template=TEMPLATE,
    context=2048,
    metadata=None,
    tensors_per_part=0,
):
    architecture, layer_kinds, own = FAMILIES[family]
    shapes = [layer_kinds[index % len(layer_kinds)] for index in range(layers)]
    tokens = [*tokens, *(f"[PAD{index}]" for index in range(padding))]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    settings = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": [2 * ("attn_q.weight" in layer) for layer in shapes] if family == "hybrid" else 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
    for key, value in (settings | own | (metadata or {})).items():
        adders[type(value)](f"{architecture}.{key}", value)

    kinds = {"<unk>": TokenType.UNKNOWN} | dict.fromkeys(CONTROLS, TokenType.CONTROL)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([kinds.get(t, TokenType.BYTE if t.startswith("<0x") else TokenType.NORMAL) for t in tokens])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(eos)
    writer.add_add_bos_token(add_bos)
    if template:
        writer.add_chat_template(template)

    # Layers come first, so that files which differ only in their vocabulary have the same ones.
    rng = np.random.default_rng(seed)
    for index, layer in enumerate(shapes):
        for name, shape in layer.items():
            add_tensor(writer, rng, f"blk.{index}.{name}", shape, kind)
    add_tensor(writer, rng, "token_embd_norm.weight" if family == "hybrid" else "output_norm.weight", (WIDTH,), kind)
    add_tensor(writer, np.random.default_rng(seed + 1000), "token_embd.weight", (len(tokens), WIDTH), kind)
    if not family.startswith("gemma"):
        add_tensor(writer, rng, "output.weight", (len(tokens), WIDTH), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
