"""What published hybrids have, and the tiny ones lack: other sizes of heads, tensors of scales, and adapters."""

import math
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest
import random_weights
from gguf import GGMLQuantizationType as Kind
from helpers import PLAIN, ask, logit_error
from test_hybrids import TEXT, Reference, Witness, opened, read
from tiny_hybrids import DELTA_NET, HYBRIDS, HYBRIDS_WITH_MTP, QWEN, SIZES
from tiny_models import finish, write_model

from edgespec.errors import EdgespecError
from edgespec.llama.files.model_file import ModelFile
from edgespec.model import Branch, Feed
from edgespec.settings import Speculation
from scripts.standins import families, weights, writer
from scripts.standins.layers import Scan, without


def with_one_input_matrix(family):
    """As in the first files of Qwen3-Next."""
    joined = {"ssm_in.weight": (DELTA_NET.channels + DELTA_NET.inner, family.width)}
    parts = "attn_qkv.weight", "attn_gate.weight"
    return replace(family, layers=[without(one, *parts) | joined if parts[0] in one else one for one in family.layers])


def with_scales(family):
    """As NVFP4 files have them: one for each matrix, or for each expert."""

    def scales(layer):
        matrices = {name: shape for name, shape in layer.items() if not weights.stays_f32(name, shape)}
        return {name.replace(".weight", ".scale"): shape[:-2] or (1,) for name, shape in matrices.items()}

    return replace(family, layers=[layer | scales(layer) for layer in family.layers])


SHAPES = {
    "three value heads to a key": families.qwen35("RA", *SIZES, Scan(6, 2, 128, 128)),
    "heads of 80 in 8 groups": families.nemotron_h("RFA", *SIZES, Scan(16, 8, 80, 128)),
    "a state of 256": families.falcon_h1(1, *SIZES, Scan(4, 2, 128, 256)),
    "a rank of 48": families.mamba(1, 256, 16, 48),
    "one input matrix": with_one_input_matrix(HYBRIDS["qwen3-next"]),
}


def check(path, kernels, **options):
    """Passes of any make-up give the same bits, and about the stock kernels' logits. Returns some."""
    with opened(path, kernels, threads=3, slots=2, **options) as model, opened(path, kernels, **options) as alone:
        read(witness := Witness(model), (1, 20, 3))
        first, second = model.slots
        witness.run(Feed(first, TEXT[24:26], 2, [Branch(9, 0), Branch(8, 2)]), Feed(second, TEXT[:5], 1))
        (reference := Reference(alone)).confirm(witness)
        ours = np.array([reference.after(tuple(TEXT[:end])) for end in range(1, 21)])
    with opened(path, None, **options) as stock:
        assert logit_error(ours, stock.slots[0].feed(TEXT[:20], 20)) < 0.1
    return ours


@pytest.mark.parametrize("shape", SHAPES)
def test_published_shapes(tmp_path, kernels, shape):
    check(write_model(tmp_path / "model.gguf", SHAPES[shape]), kernels)


def test_an_adapter_for_recurrent_layers(tmp_path, kernels):
    adapter, rng = gguf.GGUFWriter(lora := tmp_path / "lora.gguf", QWEN.architecture), np.random.default_rng(0)
    adapter.add_type("adapter")
    adapter.add_string("adapter.type", "lora")
    for name in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha", "ssm_out"):
        rows, columns = QWEN.layers[0][f"{name}.weight"]
        for part, shape in (("a", (8, columns)), ("b", (rows, 8))):
            adapter.add_tensor(f"blk.0.{name}.weight.lora_{part}", rng.normal(0, 0.1, shape).astype(np.float16))
    finish(adapter)
    path = write_model(tmp_path / "model.gguf", QWEN)
    adapted = check(path, kernels, adapters=((lora, 1.0),))
    with opened(path, kernels) as plain:
        assert logit_error(adapted, plain.slots[0].feed(TEXT[:20], 20)) > 0.1


@pytest.mark.parametrize("name", HYBRIDS_WITH_MTP)
def test_nvfp4_with_scales_also_in_the_layer_for_mtp(tmp_path, monkeypatch, kernels, engine, name):
    def draw(rng, name, shape, kind, gain):
        if weights.stays_f32(name, shape) or name == "token_embd.weight":
            return weights.draw(rng, name, shape, kind, gain)
        blocks = random_weights.layer(rng, Kind.NVFP4, math.prod(shape[:-1]), shape[-1])
        return blocks.reshape(*shape[:-1], -1), Kind.NVFP4

    monkeypatch.setattr(writer, "draw", draw)
    # Each token takes all four experts. A single flip to another one would outweigh the rounding.
    settings = {"expert_used_count": 4} if "moe" in name else {}
    check(path := write_model(tmp_path / "model.gguf", with_scales(HYBRIDS_WITH_MTP[name]), metadata=settings), kernels)
    loaded = engine(path, "auto")
    plain, guessed = (
        ask(loaded, TEXT[:9], way, max_tokens=9, ignore_eos=True) for way in (PLAIN, Speculation(draft_length=2))
    )
    assert guessed.tokens == plain.tokens and guessed.stats.drafted and guessed.stats.batch_invariant


@pytest.mark.parametrize(
    ("family", "tensor"), [("qwen3.5", "ssm_conv1d.weight"), ("mamba2", "ssm_a"), ("lfm2", "shortconv.conv.weight")]
)
def test_a_recurrence_with_half_floats_is_refused_before_ggml_aborts(tmp_path, monkeypatch, family, tensor):
    def draw(rng, name, shape, kind, gain):
        values, kind = weights.draw(rng, name, shape, kind, gain)
        return (values.astype(np.float16), Kind.F16) if name.endswith(tensor) else (values, kind)

    monkeypatch.setattr(writer, "draw", draw)
    path = write_model(tmp_path / "model.gguf", family)
    with pytest.raises(EdgespecError, match=f"blk.0.{tensor} is f16.*Convert"), closing(ModelFile(path)):
        pass
