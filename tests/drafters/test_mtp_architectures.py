"""The layer for multi-token prediction of every architecture for which llama.cpp has one."""

import numpy as np
import pytest
from helpers import PLAIN, ask
from tiny_mtp import rewritten

from edgespec.drafters.base import Question
from edgespec.llama.files.architectures import WITH_MTP
from edgespec.model import rewind
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Sampling, Speculation
from scripts.check.architectures import models

pytestmark = pytest.mark.extended
TEXT = np.random.default_rng(0).integers(4, 100, 40).tolist()
GREEDY = Sampler(Sampling(temperature=0), True)
NARROW = {"logit_bias": dict.fromkeys((10, 11, 12), 100), "max_tokens": 16, "seed": 1}
THREE_LAYERS = {"block_count": "3"}
CHANGES = {  # so that the last layer has attention, and a hybrid keeps a layer of each kind before it
    "bailingmoe3": {"nextn_predict_layers": "0"},
    "deepseek4": {"attention.compress_ratios": "0,4,128,0"},
    "glm5-next": THREE_LAYERS | {"attention.head_count_kv": "1,0,1", "attention.compress_ratios": "4,4,4"},
    "nemotron_h_moe": {"expert_count": "4", "expert_used_count": "2", "expert_shared_count": "1"}
    | {"expert_feed_forward_length": "128", "expert_shared_feed_forward_length": "128"},
    "qwen4exp": THREE_LAYERS | {"attention.compress_ratios": "4,4,4"},
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), THREE_LAYERS),
}


def add_third_layer(settings, tensors):
    """For bailingmoe3: the attention of its first layer, and the experts of its second."""
    for name, values in list(tensors.items()):
        if name.startswith(("blk.0.attn", "blk.1.ffn", "blk.1.exp")):
            tensors["blk.2" + name.removeprefix("blk.")[1:]] = values
    tensors["blk.2.layer_output_norm.weight"] = tensors["output_norm.weight"]
    for values in settings.values():
        if isinstance(values, list) and len(values) == 2:
            values.append(values[0])
    settings |= {"block_count": 3, "nextn_predict_layers": 1}


def write(folder, architecture, lacking=lambda _: False):
    """`lacking` picks tensors of the layer that are left out."""
    variant = "dense" if architecture in ("qwen35", "nemotron_h_moe") else "moe"
    changes = {"nextn_predict_layers": "1"} | CHANGES.get(architecture, {})
    path = models.write(models.build_writer(), architecture, variant, folder, changes)
    with rewritten(path, path) as (settings, tensors):
        if architecture == "bailingmoe3":
            add_third_layer(settings, tensors)
        last, width = f"blk.{settings['block_count'] - 1}.", settings["embedding_length"]
        if f"{last}nextn.eh_proj.weight" not in tensors:
            tensors[f"{last}nextn.eh_proj.weight"] = np.tile(np.eye(width, dtype=np.float32), 2)
            tensors |= {f"{last}nextn.{part}norm.weight": np.ones(width, np.float32) for part in "eh"}
        if architecture == "mimo2":
            parts = [tensors.pop(f"{last}attn_{part}.weight") for part in "qkv"]
            tensors[f"{last}attn_qkv.weight"] = np.concatenate(parts)
            tensors[f"{last}attn_qkv.bias"] = np.concatenate([tensors.pop(f"{last}attn_{part}.bias") for part in "qkv"])
        for name in [name for name in tensors if name.startswith(last)]:
            if name.endswith((".scale", ".input_scale")) or lacking(name):
                del tensors[name]
    return path


def drafter_at(loaded):
    loaded.models.speculator.forget()
    slot = loaded.models.target.slots[0]
    slot.feed(rewind(slot, TEXT)[:-1], 0)
    return loaded.models.speculator.drafters["mtp"].for_slot(slot)


@pytest.mark.parametrize("architecture", sorted(WITH_MTP))
def test_it_guesses_without_a_flag_and_alike_in_chains_and_trees(tmp_path, engine, kernels, architecture):
    loaded = engine(write(tmp_path, architecture), context_size=256, threads=1)
    prompts, sampling = [TEXT, TEXT[7:]], Sampling(temperature=1.0, **NARROW)
    replies = loaded.generate(prompts, sampling, Speculation(draft_length=3))
    assert [reply.tokens for reply in replies] == [ask(loaded, one, PLAIN, 1.0, **NARROW).tokens for one in prompts]
    assert sum(reply.stats.sources["mtp"] for reply in replies) > 0

    loaded.forget()
    drafter, levels = drafter_at(loaded), [[()], [(5,), (6,), (7,)], [(5, 8), (5, 9), (6, 8)]]
    for first, *others in levels:
        drafter.prepare([Question(drafter, TEXT, first, GREEDY, 1, tuple(others))], 0)
    found = {path: drafter.guess(TEXT, path, GREEDY) for level in levels for path in level}
    assert found == {path: drafter_at(loaded).guess(TEXT, path, GREEDY) for path in found}


# llama.cpp takes a deepseek4 file without the layer to have counted it among the ordinary ones, and misses those.
@pytest.mark.parametrize("architecture", sorted(WITH_MTP - {"deepseek4"}))
def test_a_file_without_the_layers_tensors_runs_without_it(tmp_path, engine, architecture):
    loaded = engine(write(tmp_path, architecture, lacking=lambda _: True), context_size=256, threads=1)
    assert "mtp" not in loaded.models.speculator.drafters and ask(loaded, TEXT, **NARROW).tokens


def test_a_layer_on_whose_graph_llama_cpp_would_abort_is_left_out(tmp_path, engine):
    loaded = engine(write(tmp_path, "mimo2", lacking=lambda name: ".ffn_up." in name), context_size=256, threads=1)
    assert "mtp" not in loaded.models.speculator.drafters and ask(loaded, TEXT, **NARROW).tokens
