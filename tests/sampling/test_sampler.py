import llama_cpp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_samplers import their_probs
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare

from edgespec.errors import EdgespecError
from edgespec.model import shared_length
from edgespec.sampling.sampler import Sampler, to_distribution, top_ids
from edgespec.settings import Sampling

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def llama_cpp_probs(logits, history, knobs):
    """The same settings through llama.cpp's own samplers."""
    penalties = (knobs.repeat_penalty, knobs.frequency_penalty, knobs.presence_penalty)
    steps = (
        llama_cpp.llama_sampler_init_penalties(len(logits), knobs.repeat_last_n, *penalties),
        llama_cpp.llama_sampler_init_top_k(knobs.top_k),
        llama_cpp.llama_sampler_init_top_p(knobs.top_p, 0),
        llama_cpp.llama_sampler_init_min_p(knobs.min_p, 0),
        llama_cpp.llama_sampler_init_temp(knobs.temperature),
    )
    return their_probs(steps, logits, history)


@seeded
@given(
    seed=st.integers(0, 999),
    knobs=st.builds(
        Sampling,
        temperature=st.sampled_from([0.3, 0.8, 1.0, 2.0]),
        top_k=st.sampled_from([0, 1, 5, 40, 999]),
        top_p=st.sampled_from([0.0, 0.5, 0.95, 1.0]),
        min_p=st.sampled_from([0.0, 0.05, 0.5]),
        repeat_penalty=st.sampled_from([1.0, 1.3]),
        presence_penalty=st.sampled_from([0.0, 0.5, -1.0]),
        frequency_penalty=st.sampled_from([0.0, 0.4]),
        repeat_last_n=st.sampled_from([0, 5, 64, 200]),
    ),
)
def test_probabilities_equal_those_of_llama_cpps_samplers(seed, knobs):
    rng = np.random.default_rng(seed)
    logits, history = rng.normal(0, 3, 100).astype(np.float32), rng.integers(100, size=90).tolist()
    ours = to_distribution(logits, history, knobs)
    assert_allclose([ours.prob(token) for token in range(100)], llama_cpp_probs(logits, history, knobs), atol=1e-5)


@seeded
@given(st.integers(0, 999), st.sampled_from([3, 4096, 50_001]), st.sampled_from([1, 16, 128, 500]), st.booleans())
def test_top_ids_is_a_stable_sort(seed, size, count, with_ties):
    logits = np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)
    logits = logits.round() if with_ties else logits
    assert_array_equal(top_ids(logits, count), np.argsort(-logits, kind="stable")[:count])


@seeded
@given(st.integers(0, 200), st.lists(st.integers(0, 1), max_size=100), st.lists(st.integers(0, 1), max_size=100))
def test_shared_length(length, first, second):
    assert shared_length([7] * length + [8] + first, [7] * length + [9] + second) == length
    assert shared_length(first, first + second) == len(first)


def test_coupled_noise_gives_the_right_frequencies_across_positions():
    probs = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
    sampler = Sampler(Sampling(temperature=1, top_p=1, min_p=0, seed=5), coupled=True)
    tokens = [sampler.choose(np.log(probs).astype(np.float32), range(position)) for position in range(8000)]
    pairs = np.bincount(np.array(tokens[::2]) * 5 + tokens[1::2])
    assert chisquare(pairs, np.outer(probs, probs).ravel() * 4000).pvalue > 0.001


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(EdgespecError, match="damaged"):
        to_distribution(np.float32([1, np.nan]), [], Sampling())


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "repeat_penalty": 1.5, "frequency_penalty": 0.7, "logit_bias": {8: 3, 9: 50, 299: 50}},
        {"top_k": 0, "dry_multiplier": 2, "min_tokens": 99, "xtc_probability": 0.5},
        {"top_k": 20, "typical_p": 0.9, "top_n_sigma": 2, "presence_penalty": 1},
    ],
)
@pytest.mark.parametrize("is_constrained", [False, True])
def test_a_shortlist_is_ranked_as_a_whole_row_with_nothing_outside_it(options, is_constrained):
    class NoThirds:
        def allowed(self, _):
            return np.arange(300) % 3 > 0

    ids = np.r_[0:9, 10:40, 64:96, 250:260]
    whole = np.full(300, -np.inf, np.float32)
    whole[ids] = np.random.default_rng(0).normal(0, 1, len(ids))
    whole[[70, 251, 253]] = 4, 4.1, 4.2
    history = [9, 64, 65, 70, 299, 251, 251, 64, 65]
    sampler = Sampler(Sampling(seed=1, **options), True, NoThirds() if is_constrained else None, ends=[100, 253])
    tokens, probs = sampler.preferences(whole[ids], history, ids=ids)
    expected = sampler.preferences(whole, history)
    assert tokens == expected[0] and probs == pytest.approx(expected[1])
