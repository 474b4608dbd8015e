"""Writes tiny GGUF files with random weights, of several families."""

import functools
import pickle

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType
from tiny_families import ATTENTION, DENSE, FAMILIES, HEADS, HIDDEN, SEVERAL_MTP, WIDTH, WITH_MTP

CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
LETTERS = "▁abcdefghijklmnopqrstuvwxyz"
TOKENS = ["<unk>", *CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS, *(f"▁{c}" for c in LETTERS[1:])]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def add_tensor(writer, rng, name, shape, kind, gain=1):
    state = pickle.dumps(rng.bit_generator.state)
    data, kind, rng.bit_generator.state = drawn(state, name, tuple(shape), kind, gain)
    writer.add_tensor(name, data, raw_dtype=kind)


@functools.lru_cache(maxsize=1000)  # drawing and quantising is most of the cost of a file, and most files share layers
def drawn(state, name, shape, kind, gain):
    """A tensor, its type, and the generator's state after it."""
    rng = np.random.default_rng()
    rng.bit_generator.state = pickle.loads(state)
    if "norm" in name or "scale" in name:
        values = rng.normal(1, 0.1, shape)
    elif name.startswith("rope_"):
        values = np.sort(rng.uniform(1, 8, shape))  # divisors of the frequencies
    elif name.endswith("ssm_a"):
        values = -rng.uniform(0.1, 1, shape)
    else:
        values = rng.normal(0, shape[-1] ** -0.5, shape)
    if len(shape) == 1 or shape[-1] % 32 or "gate_inp" in name or name.endswith(".bias"):
        kind = Kind.F32
    return gguf.quantize((gain * values).astype(np.float32), kind), kind, rng.bit_generator.state


def add_settings(writer, prefix, settings):
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in settings.items():
        adders[type(value)](f"{prefix}.{key}", value)


def add_vocabulary(writer, tokens, eos=2, add_bos=True, controls=CONTROLS, added=()):
    kinds = {"<unk>": TokenType.UNKNOWN} | dict.fromkeys(controls, TokenType.CONTROL)
    kinds |= dict.fromkeys(added, TokenType.USER_DEFINED)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([kinds.get(t, TokenType.BYTE if t.startswith("<0x") else TokenType.NORMAL) for t in tokens])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(eos)
    writer.add_add_bos_token(add_bos)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def per_layer_embeddings(family, layers, vocab_size):
    """The shapes of the tensors that give each layer an embedding of its own, if the family has them."""
    if not (size := family.metadata.get("embedding_length_per_layer_input")):
        return {}
    return {
        "per_layer_token_embd.weight": (vocab_size, layers * size),
        "per_layer_model_proj.weight": (layers * size, family.width),
        "per_layer_proj_norm.weight": (size,),
    }


def write_model(
    path,
    family="llama",
    *,
    kind=Kind.Q8_0,
    seed=0,
    layers=None,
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
    lacking=(),
    controls=CONTROLS,
    added=(),
    suppressed=(),
    general=None,
):
    """`lacking` are the numbers of layers whose tensors are left out."""
    family = (FAMILIES | WITH_MTP | SEVERAL_MTP)[family] if isinstance(family, str) else family
    architecture, layers = family.architecture, family.depth if layers is None else layers
    is_lfm = architecture.startswith("lfm2")
    shapes = [family.layers[index % len(family.layers)] for index in range(layers)]
    tokens = [*tokens, *(f"[PAD{index}]" for index in range(padding))]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    settings = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": family.width,
        "feed_forward_length": HIDDEN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": [2 * ("attn_q.weight" in layer) for layer in shapes] if is_lfm else 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    add_settings(writer, architecture, settings | family.metadata | (metadata or {}))

    add_settings(writer, "general", general or {})
    if name:
        writer.add_name(name)

    add_vocabulary(writer, tokens, eos, add_bos, controls, added)
    if suppressed:
        writer.add_array("tokenizer.ggml.suppress_tokens", list(suppressed))
    if template:
        writer.add_chat_template(template)

    def add_all(rng, parts, prefix=""):
        for part, shape in parts.items():
            add_tensor(writer, rng, prefix + part, shape, family.kinds.get(part, kind), family.gains.get(part, 1))

    # Layers come first, so that files which differ only in their vocabulary have the same ones.
    rng = np.random.default_rng(seed)
    for index, layer in enumerate(shapes):
        add_all(rng, {} if index in lacking else layer, f"blk.{index}.")
    add_all(rng, {"token_embd_norm.weight" if is_lfm else "output_norm.weight": (family.width,)} | family.outer)
    add_all(np.random.default_rng(seed + 1000), {"token_embd.weight": (len(tokens), family.width)})
    if not family.tied:
        add_all(rng, {"output.weight": (len(tokens), family.width)})
    add_all(rng, per_layer_embeddings(family, layers, len(tokens)))
    for part, values in (tensors or {}).items():
        writer.add_tensor(part, values)
    finish(writer)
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
    finish(writer)
    return path
