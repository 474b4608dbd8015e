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

EXPERTS = {"ffn_gate_inp.weight": (4, WIDTH)} | {
    name.replace(".", "_exps."): (4, *shape) for name, shape in FEED_FORWARD.items()
}
MTP = {"nextn.eh_proj.weight": (WIDTH, 2 * WIDTH)} | {
    f"nextn.{n}norm.weight": (WIDTH,) for n in ("e", "h", "shared_head_")
}
GATED_ATTENTION = (
    ATTENTION
    | HEAD_NORMS
    | FEED_FORWARD
    | {"attn_q.weight": (2 * WIDTH, WIDTH)}
    | {"attn_norm.weight": (WIDTH,), "post_attention_norm.weight": (WIDTH,)}
)
DELTA_NET = (
    FEED_FORWARD
    | {"attn_norm.weight": (WIDTH,), "post_attention_norm.weight": (WIDTH,)}
    | {"attn_qkv.weight": (3 * WIDTH, WIDTH), "attn_gate.weight": (WIDTH, WIDTH), "ssm_out.weight": (WIDTH, WIDTH)}
    | {"ssm_conv1d.weight": (3 * WIDTH, 4), "ssm_dt.bias": (4,), "ssm_a": (4,), "ssm_norm.weight": (64,)}
    | {"ssm_beta.weight": (4, WIDTH), "ssm_alpha.weight": (4, WIDTH)}
)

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
    "experts": ("llama", [NORMS | ATTENTION | EXPERTS], {"expert_count": 4, "expert_used_count": 2}),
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
# With three layers, of which the last is for multi-token prediction.
WITH_MTP = {
    "mellum": (
        "mellum",
        [*[NORMS | ATTENTION | HEAD_NORMS | EXPERTS] * 2, NORMS | ATTENTION | HEAD_NORMS | EXPERTS | MTP],
        {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": HIDDEN, "nextn_predict_layers": 1},
    ),
    "qwen35": (
        "qwen35",
        [DELTA_NET, GATED_ATTENTION, GATED_ATTENTION | MTP],
        {
            "ssm.conv_kernel": 4,
            "ssm.inner_size": WIDTH,
            "ssm.state_size": 64,
            "ssm.time_step_rank": 4,
            "ssm.group_count": 4,
        }
        | {"full_attention_interval": 2, "rope.dimension_sections": [11, 11, 10, 0], "nextn_predict_layers": 1},
    ),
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
    name=None,
    tensors=None,
):
    architecture, layer_kinds, own = (FAMILIES | WITH_MTP)[family]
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

    if name:
        writer.add_name(name)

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
        for part, shape in layer.items():
            add_tensor(writer, rng, f"blk.{index}.{part}", shape, kind)
    add_tensor(writer, rng, "token_embd_norm.weight" if family == "hybrid" else "output_norm.weight", (WIDTH,), kind)
    add_tensor(writer, np.random.default_rng(seed + 1000), "token_embd.weight", (len(tokens), WIDTH), kind)
    if not family.startswith("gemma"):
        add_tensor(writer, rng, "output.weight", (len(tokens), WIDTH), kind)
    for part, values in (tensors or {}).items():
        writer.add_tensor(part, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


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
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
