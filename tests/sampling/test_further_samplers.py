"""DRY, typical-p, top-n-sigma, XTC and infill, beside llama.cpp's own on the same logits."""

import ctypes
import functools
from contextlib import closing
from dataclasses import replace

import llama_cpp
import numpy as np
import pytest
from helpers import AUTO, EIGHT, PLAIN, ask
from llama_samplers import their_probs
from numpy.testing import assert_allclose
from tiny_models import TOKENS, write_model

from edgespec import Sampling
from edgespec.llama import runtime
from edgespec.llama.files.model_file import ModelFile
from edgespec.sampling import infill
from edgespec.sampling.sampler import to_distribution

OPEN = Sampling(temperature=0.9, top_k=0, top_p=1, min_p=0)
SETTINGS = {
    "typical": {"typical_p": 0.6},
    "sigma": {"top_n_sigma": 1.5},
    "xtc": {"xtc_probability": 1, "xtc_threshold": 0.05},
    "dry": {"dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_sequence_breakers": ("a", "bc")},
}
SHORT_WINDOW = {"repeat_last_n": 3, "repeat_penalty": 1.5}  # shorter than a draft
ALL = {name: value for fields in SETTINGS.values() for name, value in fields.items()}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    with closing(ModelFile(write_model(tmp_path_factory.mktemp("model") / "tiny.gguf"))) as file:
        yield file.vocabulary


def their_steps(knobs, vocabulary):
    number, whole, pointer = ctypes.c_float, ctypes.c_int32, ctypes.c_void_p
    dry = runtime.function(
        "llama_sampler_init_dry",
        llama_cpp.llama_sampler_p_ctypes,
        pointer,
        number,
        number,
        whole,
        whole,
        pointer,
        ctypes.c_size_t,
    )
    breakers = (ctypes.c_char_p * len(knobs.dry_sequence_breakers))(*map(str.encode, knobs.dry_sequence_breakers))
    lengths = knobs.dry_allowed_length, knobs.dry_penalty_last_n
    return [
        dry(vocabulary._vocab, knobs.dry_multiplier, knobs.dry_base, *lengths, breakers, len(breakers)),
        llama_cpp.llama_sampler_init_top_n_sigma(knobs.top_n_sigma),
        llama_cpp.llama_sampler_init_top_k(knobs.top_k),
        llama_cpp.llama_sampler_init_typical(knobs.typical_p, 0),
        llama_cpp.llama_sampler_init_top_p(knobs.top_p, 0),
        llama_cpp.llama_sampler_init_min_p(knobs.min_p, 0),
        llama_cpp.llama_sampler_init_xtc(knobs.xtc_probability, knobs.xtc_threshold, 0, 0),
        llama_cpp.llama_sampler_init_temp(knobs.temperature),
    ]


def as_array(choices):
    return np.bincount(choices.ids, choices.probs, len(TOKENS))


@pytest.mark.parametrize("name", [*SETTINGS, "all"])
def test_probabilities_equal_those_of_llama_cpps_sampler(vocabulary, name):
    """Together, top-n-sigma must leave more than top-k does, or llama.cpp's typical-p computes with NaN."""
    knobs = replace(OPEN, **SETTINGS[name]) if name in SETTINGS else Sampling(**ALL | {"top_n_sigma": 4})
    letters, changed = [TOKENS.index(text) for text in ("a", "b", "▁c", "d", "e", "f")], 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        logits, history = rng.normal(0, 2, len(TOKENS)).astype(np.float32), rng.choice(letters, 90).tolist()
        logits[letters] += 4
        ours = as_array(to_distribution(logits, history, knobs, None, vocabulary.breakers(knobs.dry_sequence_breakers)))
        assert_allclose(ours, their_probs(their_steps(knobs, vocabulary), logits, history), atol=1e-5)
        changed += not np.allclose(ours, as_array(to_distribution(logits, history, OPEN)))
    assert changed > 30


def test_xtc_that_acts_now_and_then_is_the_mixture_of_both_cases():
    logits = np.random.default_rng(0).normal(0, 3, len(TOKENS)).astype(np.float32)
    never, sometimes, always = (
        as_array(to_distribution(logits, [], replace(OPEN, xtc_probability=p, xtc_threshold=0.02))) for p in (0, 0.3, 1)
    )
    assert_allclose(sometimes, 0.7 * never + 0.3 * always)
    assert not np.allclose(never, always)


def test_infill_keeps_what_llama_cpps_keeps(vocabulary):
    narrow = functools.partial(
        infill.narrow, piece=vocabulary.piece, is_end=vocabulary.is_end, end_of_turn=vocabulary.end_of_turn
    )
    for seed in range(100):
        logits = np.random.default_rng(seed).normal(0, 3, len(TOKENS)).astype(np.float32)
        logits[-40:] += 3
        ours = narrow(to_distribution(logits, [], replace(OPEN, temperature=1, top_k=20)))
        steps = llama_cpp.llama_sampler_init_top_k(20), llama_cpp.llama_sampler_init_infill(vocabulary._vocab)
        assert_allclose(as_array(ours), their_probs(steps, logits), atol=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("fields", [*SETTINGS.values(), SHORT_WINDOW], ids=[*SETTINGS, "window"])
def test_seeded_text_is_that_of_plain_decoding(tiny, engine, kernels, fields, temperature):
    opened = engine(tiny(), tiny(), always_plans=True)
    settings = fields | {"xtc_threshold": 0.03, "seed": 1, "max_tokens": 60, "ignore_eos": True}
    plain, *drafted = (ask(opened, "ab ab ab ab", way, temperature, **settings) for way in (PLAIN, EIGHT, AUTO))
    assert [reply.tokens for reply in drafted] == [plain.tokens] * 2 and drafted[0].stats.accepted > 30
