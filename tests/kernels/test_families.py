"""Tiny random models of other families: our kernels against the stock ones, inside llama.cpp."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from helpers import PLAIN, ask
from numpy.testing import assert_array_equal
from tiny_models import FAMILIES, TOKENS

from edgespec.llama.quantize import quantize

TEXT = np.random.default_rng(0).integers(5, len(TOKENS), 120).tolist()
DENSE = ["llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3"]


def logits_of(slot, width):
    """After each token of TEXT, fed `width` at a time."""
    slot.truncate(0)
    parts = [TEXT[start : start + width] for start in range(0, len(TEXT), width)]
    return np.concatenate([slot.feed(part, len(part)).copy() for part in parts])


def error(logits, expected):
    """At the 90th percentile of positions: a rare one may flip to another expert."""
    return np.quantile(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1), 0.9)


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_families_agree_with_the_stock_kernels(tiny, load, kernels, family, cache_type):
    path = tiny(family, kind=Kind.Q4_0)
    ours, stock = (load(path, choice, cache_type=cache_type) for choice in (kernels, None))
    assert (ours.model.kernels, stock.model.kernels) == (kernels.chosen_set(), "stock")
    assert error(logits_of(ours, 7), logits_of(stock, 7)) < 0.1  # each rounds activations to int8 in its own way
    assert not stock.model.batch_invariant


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("family", DENSE)
def test_dense_families_are_batch_invariant(tiny, load, kernels, family, cache_type):
    path = tiny(family)
    expected = logits_of(load(path, kernels, threads=1, cache_type=cache_type), 1)
    for threads, width in [(3, 5), (8, 40)]:
        slot = load(path, kernels, threads=threads, cache_type=cache_type)
        assert_array_equal(logits_of(slot, width), expected)
        assert slot.model.batch_invariant


@pytest.mark.parametrize("kind", ["q4_k_m", "q5_k_m", "q6_k", "iq4_xs", "iq4_nl", "q4_1", "q5_0", "q5_1", "q3_k_m"])
def test_types_as_llama_cpp_mixes_them_on_every_instruction_set(tiny, load, kernels, tmp_path, monkeypatch, kind):
    path = tmp_path / "mixed.gguf"
    quantize(tiny(kind=Kind.F16, layers=4), path, kind, lambda *_: None)
    quantize(path, tmp_path / "unrounded.gguf", "f16", lambda *_: None)  # the same weights, with no int8 activations
    stock, unrounded = (logits_of(load(file, None), 7) for file in (path, tmp_path / "unrounded.gguf"))
    for name in kernels.instruction_sets:
        monkeypatch.setenv("EDGESPEC_ISA", name)
        slot = load(path, kernels)
        ours = logits_of(slot, 7)
        assert slot.model.kernels == name
        assert error(ours, unrounded) < 1.3 * error(stock, unrounded)
        # Q3_K tensors fall to the stock kernel, one by one.
        assert slot.model.batch_invariant == (kind != "q3_k_m")
        if slot.model.batch_invariant:
            assert_array_equal(logits_of(slot, 1), ours)


def test_experts_are_outside_the_guarantee_and_the_statistics_say_so(tiny, engine, kernels):
    reply = ask(engine(tiny("experts")), "hello", PLAIN, max_tokens=3)
    assert (reply.stats.kernels, reply.stats.batch_invariant) == (kernels.chosen_set(), False)


def test_a_file_with_no_type_of_ours_runs_on_the_stock_kernels(tiny, engine):
    assert ask(engine(tiny(kind=Kind.F16)), "hello", max_tokens=3).stats.kernels == "stock"
