"""The full-size stand-ins and their benchmark, as far as small files can show them."""

import math

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from edgespec.llama.files.header import Header
from scripts.measure import hybrid_runners
from scripts.standins.full_size import STAND_INS, TWINS, vocabulary
from scripts.standins.writer import NO_WORDS


def weights_of(name):
    family, vocab_size = STAND_INS[name]
    return vocab_size * family.width + sum(math.prod(shape) for layer in family.layers for shape in layer.values())


@pytest.mark.parametrize(("hybrid", "billions"), list(zip(TWINS, (0.75, 1.17, 1.46, 4.21), strict=True)))
def test_a_hybrid_has_its_models_size_and_its_twin_about_the_same(hybrid, billions):
    assert round(weights_of(hybrid) / 1e9, 2) == billions
    assert weights_of(TWINS[hybrid]) == pytest.approx(weights_of(hybrid), rel=0.25)


def test_the_benchmark_guesses_a_pooled_models_reply_as_often_as_it_says(tiny, kernels):
    path = tiny("granite4-h", kind=Kind.Q4_K, pooled=True, tokens=vocabulary(600))
    assert "q4_k" in Header(path).weight_types
    prompt = np.random.default_rng(0).integers(len(NO_WORDS), 600, 40).tolist()
    with hybrid_runners.ours(path, prompt, tokens=48, threads=1) as ours:
        assert min(ours.guessed(), *ours.pass_costs(), ours.at_once(4), ours.state_memory(1)) > 0
        (reply,) = ours.guessed_replies
    assert ours.kept_its_text and len(reply.tokens) == 48 and min(reply.tokens) >= len(NO_WORDS)
    assert reply.stats.prompt_tokens_read == 1
    assert 47 / (reply.stats.rounds - 1) == pytest.approx(1 + 0.7 + 0.7**2 + 0.7**3, abs=0.3)
