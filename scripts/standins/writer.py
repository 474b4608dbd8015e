"""Writes a GGUF file of any family, with random weights and a vocabulary that can spell any text."""

from collections.abc import Collection, Sequence
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType
from numpy.typing import NDArray

from scripts.standins.families import Family
from scripts.standins.layers import Shapes
from scripts.standins.weights import PooledMatrix, draw, stays_f32

CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
LETTERS = "▁abcdefghijklmnopqrstuvwxyz"
NO_WORDS = ["<unk>", *CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256))]
TOKENS = [*NO_WORDS, *LETTERS, *(f"▁{c}" for c in LETTERS[1:])]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
USUAL_SETTINGS = {
    "feed_forward_length": 512,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
# These architectures tell their layers apart by a setting that is zero where a tensor is missing.
BY_KV_HEADS = {"attention.head_count_kv": "attn_q.weight"}
TELLING_SETTINGS = dict.fromkeys(("lfm2", "lfm2moe", "granitehybrid"), BY_KV_HEADS)
TELLING_SETTINGS["nemotron_h"] = BY_KV_HEADS | {"feed_forward_length": "ffn_up.weight"}


def add_tensor(
    writer: gguf.GGUFWriter, rng: np.random.Generator, name: str, shape: tuple[int, ...], kind: Kind, gain: float = 1
) -> None:
    data, kind = draw(rng, name, shape, kind, gain)
    writer.add_tensor(name, data, raw_dtype=kind)


def add_settings(writer: gguf.GGUFWriter, prefix: str, settings: dict[str, object]) -> None:
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in settings.items():
        adders[type(value)](f"{prefix}.{key}", value)


def add_vocabulary(
    writer: gguf.GGUFWriter,
    tokens: Sequence[str],
    eos: int = 2,
    add_bos: bool = True,
    controls: Sequence[str] = CONTROLS,
    added: Sequence[str] = (),
) -> None:
    kinds = {"<unk>": TokenType.UNKNOWN} | dict.fromkeys(controls, TokenType.CONTROL)
    kinds |= dict.fromkeys(added, TokenType.USER_DEFINED)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([kinds.get(t, TokenType.BYTE if t.startswith("<0x") else TokenType.NORMAL) for t in tokens])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(eos)
    writer.add_add_bos_token(add_bos)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def settings_of(family: Family, shapes: list[Shapes]) -> dict[str, object]:
    settings = {"block_count": len(shapes), "embedding_length": family.width} | USUAL_SETTINGS | family.metadata
    for key, tensor in TELLING_SETTINGS.get(family.architecture, {}).items():
        if not isinstance(value := settings[key], list):
            settings[key] = [value * (tensor in layer) for layer in shapes]
    return settings


def per_layer_embeddings(family: Family, layers: int, vocab_size: int) -> Shapes:
    """The tensors that give each layer an embedding of its own, if the family has them."""
    if not (size := family.metadata.get("embedding_length_per_layer_input")):
        return {}
    return {
        "per_layer_token_embd.weight": (vocab_size, layers * size),
        "per_layer_model_proj.weight": (layers * size, family.width),
        "per_layer_proj_norm.weight": (size,),
    }


def write_family(
    path: Path,
    family: Family,
    *,
    kind: Kind = Kind.Q8_0,
    pooled: bool = False,
    seed: int = 0,
    layers: int | None = None,
    tokens: Sequence[str] = TOKENS,
    padding: int = 0,
    eos: int = 2,
    add_bos: bool = True,
    template: str | None = TEMPLATE,
    context: int = 2048,
    metadata: dict[str, object] | None = None,
    tensors_per_part: int = 0,
    name: str | None = None,
    tensors: dict[str, NDArray] | None = None,
    lacking: Collection[int] = (),
    controls: Sequence[str] = CONTROLS,
    added: Sequence[str] = (),
    suppressed: Sequence[int] = (),
    general: dict[str, object] | None = None,
) -> Path:
    """`lacking` are the numbers of layers whose tensors are left out.

    `pooled` is for large files and for K types. Such a model's likely tokens are all words, so its replies never end.
    """
    layers = family.depth if layers is None else layers
    shapes = [family.layers[index % len(family.layers)] for index in range(layers)]
    tokens = [*tokens, *(f"[PAD{index}]" for index in range(padding))]
    writer = gguf.GGUFWriter(path, family.architecture, split_max_tensors=tensors_per_part)
    settings = {"context_length": context} | settings_of(family, shapes) | (metadata or {})
    add_settings(writer, family.architecture, settings)
    add_settings(writer, "general", general or {})
    if name:
        writer.add_name(name)

    add_vocabulary(writer, tokens, eos, add_bos, controls, added)
    if suppressed:
        writer.add_array("tokenizer.ggml.suppress_tokens", list(suppressed))
    if template:
        writer.add_chat_template(template)

    def add_all(rng: np.random.Generator, parts: Shapes, prefix: str = "") -> None:
        for part, shape in parts.items():
            own_kind, gain = family.kinds.get(prefix + part, family.kinds.get(part, kind)), family.gains.get(part, 1)
            if pooled and not stays_f32(part, shape):
                faint_rows = 0 if prefix else len(NO_WORDS) + len(added)
                matrix = PooledMatrix(rng.integers(1 << 62), shape, own_kind, gain, faint_rows)
                writer.add_tensor(prefix + part, matrix, raw_dtype=own_kind)
            else:
                add_tensor(writer, rng, prefix + part, shape, own_kind, gain)

    # Layers come first, so that files which differ only in their vocabulary have the same ones.
    rng = np.random.default_rng(seed)
    for index, layer in enumerate(shapes):
        add_all(rng, {} if index in lacking else layer, f"blk.{index}.")
    last_norm = "token_embd_norm.weight" if family.architecture.startswith("lfm2") else "output_norm.weight"
    add_all(rng, {last_norm: (family.width,)} | family.outer)
    add_all(np.random.default_rng(seed + 1000), {"token_embd.weight": (len(tokens), family.width)})
    if not family.tied:
        add_all(rng, {"output.weight": (len(tokens), family.width)})
    add_all(rng, per_layer_embeddings(family, layers, len(tokens)))
    for part, values in (tensors or {}).items():
        writer.add_tensor(part, values)
    finish(writer)
    return writer.format_shard_names(path)[0]
