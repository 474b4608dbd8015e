"""Tiny vision models with random weights: a text model and its projector, which libmtmd and llama-server run.

| Family | Tokens of an image | What it exercises |
| qwen3vl | one for each 16 x 16 pixels, from 4 to 64 | M-RoPE, and two deepstack layers |
| qwen3.5, qwen3.5-mtp | the same | M-RoPE in a hybrid |
| gemma3 | 256 | attention both ways inside an image, and a sliding window |
| idefics3 | 16 for each tile of 64 x 64 pixels: up to 2 x 2 tiles, and one of the whole | text between tiles |
"""

from dataclasses import dataclass, field, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from tiny_families import FAMILIES, WIDTH, with_biases
from tiny_hybrids import HYBRIDS, HYBRIDS_WITH_MTP
from tiny_models import CONTROLS, TOKENS, add_settings, add_tensor, finish, write_model

from scripts.standins.families import Family

EYE_WIDTH, EYE_HIDDEN, EYE_HEADS, EYE_DEPTH = 64, 128, 2, 2  # of the encoder
QWEN_PATCH = 8  # pixels, of which a token has 2 x 2


def template(image):
    """`image` is what the family's real template writes for one. A message is a text, or a list of parts."""
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% else %}" + image + "{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    )


@dataclass(frozen=True)
class Vision:
    text: Family
    image: str  # in the template
    controls: list[str]
    projector_type: str
    settings: dict[str, object]  # under clip.vision
    attention: dict[str, tuple[int, ...]]  # the matrices of a layer that make queries, keys and values
    outer: dict[str, tuple[int, ...]]
    added: list[str] = field(default_factory=list)


def layer_norm(name, width=EYE_WIDTH):
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def qwen(text, deepstack=0):
    merged, pixels = 4 * EYE_WIDTH, (2 * QWEN_PATCH) ** 2
    outer = with_biases({"mm.0.weight": (merged, merged), "mm.2.weight": (WIDTH, merged)})
    outer["v.patch_embd.weight.1"] = EYE_WIDTH, 3, QWEN_PATCH, QWEN_PATCH
    for name in (f"v.deepstack.{layer}" for layer in range(deepstack)):
        outer |= layer_norm(f"{name}.norm", merged)
        outer |= with_biases({f"{name}.fc1.weight": (merged, merged), f"{name}.fc2.weight": (WIDTH, merged)})
    return Vision(
        text,
        "<|vision_start|><|image_pad|><|vision_end|>",
        ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"],
        "qwen3vl_merger",
        {"image_size": 64, "patch_size": QWEN_PATCH, "spatial_merge_size": 2}
        | {"image_min_pixels": 4 * pixels, "image_max_pixels": 64 * pixels},
        {"attn_qkv.weight": (3 * EYE_WIDTH, EYE_WIDTH)},
        outer,
    )


SIGLIP_ATTENTION = {f"attn_{part}.weight": (EYE_WIDTH, EYE_WIDTH) for part in "qkv"}
QWEN3_VL = replace(FAMILIES["qwen3"], architecture="qwen3vl", depth=3).with_settings(
    {"rope.dimension_sections": [12, 10, 10, 0], "n_deepstack_layers": 2}
)
# As in the real one, the window is longer than an image. The second layer has none. Tied, it would repeat one token.
GEMMA_3 = replace(FAMILIES["gemma3"], tied=False).with_settings(
    {"attention.sliding_window": 320, "attention.sliding_window_pattern": 2}
)
VISION = {
    "qwen3vl": qwen(QWEN3_VL, deepstack=2),
    "qwen3.5": qwen(HYBRIDS["qwen3.5"]),
    "qwen3.5-mtp": qwen(HYBRIDS_WITH_MTP["qwen3.5-mtp"]),
    "gemma3": Vision(
        GEMMA_3,
        "<start_of_image>",
        ["<start_of_image>", "<end_of_image>", "<image_soft_token>"],
        "gemma3",
        {"image_size": 128, "patch_size": 4, "projector.scale_factor": 2},
        SIGLIP_ATTENTION,
        {"mm.input_projection.weight": (EYE_WIDTH, WIDTH), "mm.soft_emb_norm.weight": (EYE_WIDTH,)},
    ),
    "idefics3": Vision(
        FAMILIES["llama"],
        "<image>",
        ["<image>", "<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r in "12" for c in "12")],
        "idefics3",
        {"image_size": 64, "patch_size": 8, "projector.scale_factor": 2, "preproc_image_size": 128},
        SIGLIP_ATTENTION,
        {"mm.model.fc.weight": (WIDTH, 4 * EYE_WIDTH)},
        added=["\n\n"],
    ),
}


def write_text_model(path, family, **options):
    """For the options, see write_family. Its tokens are those of the other tiny models, and then its own."""
    vision = VISION[family]
    own = {"tokens": [*TOKENS, *vision.controls, *vision.added], "controls": [*CONTROLS, *vision.controls]}
    own |= {"added": vision.added, "template": template(vision.image)}
    return write_model(path, vision.text, **own | options)


def write_projector(path, family, *, kind=Kind.F16, seed=0, name=None, settings=None):
    """`settings` are by their whole keys. None leaves one out."""
    vision, writer, rng = VISION[family], gguf.GGUFWriter(path, "clip"), np.random.default_rng(seed + 2000)
    sizes = {"embedding_length": EYE_WIDTH, "feed_forward_length": EYE_HIDDEN, "block_count": EYE_DEPTH}
    sizes |= {"attention.head_count": EYE_HEADS, "attention.layer_norm_epsilon": 1e-6, "projection_dim": WIDTH}
    sizes |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} | vision.settings
    usual = {"general.type": "mmproj", "general.name": name, "clip.projector_type": vision.projector_type}
    usual |= {"clip.has_vision_encoder": True, "clip.use_gelu": True}
    for key, value in (usual | {f"clip.vision.{key}": size for key, size in sizes.items()} | (settings or {})).items():
        prefix, _, rest = key.partition(".")
        add_settings(writer, prefix, {} if value is None else {rest: value})

    matrices = {"attn_out.weight": (EYE_WIDTH, EYE_WIDTH), "ffn_up.weight": (EYE_HIDDEN, EYE_WIDTH)}
    matrices |= {"ffn_down.weight": (EYE_WIDTH, EYE_HIDDEN)} | vision.attention
    layer = with_biases(matrices) | layer_norm("ln1") | layer_norm("ln2")
    patch, side = sizes["patch_size"], sizes["image_size"] // sizes["patch_size"]
    shapes = {"v.patch_embd.weight": (EYE_WIDTH, 3, patch, patch), "v.patch_embd.bias": (EYE_WIDTH,)}
    shapes |= {"v.position_embd.weight": (side**2, EYE_WIDTH)} | layer_norm("v.post_ln") | vision.outer
    shapes |= {f"v.blk.{index}.{part}": shape for index in range(EYE_DEPTH) for part, shape in layer.items()}
    for part, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(part, rng.normal(part.endswith(".weight"), 0.1, shape).astype(np.float32))
        else:  # llama.cpp's converter leaves these two unquantised too
            own_kind = Kind.F32 if "_embd" in part else Kind.F16 if "input_projection" in part else kind
            add_tensor(writer, rng, part, shape, own_kind, gain=(3 * patch) ** -0.5 if len(shape) == 4 else 1)
    finish(writer)
    return path


def write_pair(folder, family, *, projector_kind=Kind.F16, seed=0, **options):
    """A model and its projector, under names by which the one finds the other. The options are the model's."""
    model = write_text_model(folder / f"{family}-{seed}.gguf", family, seed=seed, **options)
    return model, write_projector(folder / f"mmproj-{model.name}", family, kind=projector_kind, seed=seed)
