"""Attention on every instruction set: against the reference, and bit for bit against itself in other passes."""

from dataclasses import replace

import gguf
import kernel_driver
import kernel_reference as reference
import numpy as np
import pytest
from kernel_reference import Kind
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag

# "rounded" is F16 that the kernels wrote themselves.
each_cache = pytest.mark.parametrize("cache", ["rounded", "F16", "Q8_0"])
driver = kernel_driver.driver
ROUNDING = 4e-3  # of the terms, in an output whose values are normal numbers. ARM does not round them


def attention(rng, cache, heads=6, kv_heads=2, queries=5, length=70, key_size=64, value_size=64):
    """The last `queries` of `length` positions attend causally. Columns are padded as llama.cpp pads them."""
    kind, columns = Kind.Q8_0 if cache == "Q8_0" else Kind.F16, -(-length // 16) * 16 + 16
    keys, values = (
        gguf.quantize(rng.normal(size=(columns, kv_heads, size)).astype(np.float32), kind)
        for size in (key_size, value_size)
    )
    mask = mask_of(np.arange(columns) <= np.arange(length - queries, length)[:, None])
    queries = rng.normal(size=(heads, queries, key_size)).astype(np.float32)
    return reference.Attention(kind, queries, keys, values, mask, is_rounded=cache == "rounded")


def mask_of(visible):
    return np.where(visible, 0, -np.inf).astype(np.float16)


def only(case, queries):
    return replace(case, queries=case.queries[:, queries], mask=case.mask[queries])


def check(driver, case, threads=1):
    rounding = 2e-5 if driver.name.startswith("neon") else ROUNDING
    assert_allclose(driver.attend(case, threads), reference.attend(case), atol=rounding)


@each_cache
def test_random_shapes_match_the_reference(driver, cache):
    rng = np.random.default_rng(3)
    sizes = [(64, 64), (128, 128), (96, 96), (192, 128), (32, 32), (512, 512)]
    sizes += [(80, 80), (16, 48)] * (cache != "Q8_0")
    for index, (key_size, value_size) in enumerate(sizes * 2):
        kv_heads, queries = rng.integers(1, 6), rng.choice([1, 2, 3, 8, 30])
        heads, length = kv_heads * rng.integers(1, 5), queries + rng.integers(100)
        case = attention(rng, cache, heads, kv_heads, queries, length, key_size, value_size)
        if index % 2:
            cells = rng.permutation(len(case.keys)).astype(np.int32)
            cells[length:] = -1
            case = replace(case, cells=cells)
        if index % 3 == 0:
            case = replace(case, sinks=rng.normal(size=heads).astype(np.float32), softcap=3.0)
        if index % 4 == 0:
            case.mask[:, : max(0, length - queries - 20)] = -np.inf  # a sliding window
        check(driver, case, rng.choice([1, 3, 8]))


@pytest.mark.parametrize(
    ("cache", "key_size", "value_size"),
    [("rounded", 576, 512), ("Q8_0", 576, 512), ("rounded", 100, 100), ("F16", 2, 70), ("F16", 1030, 7)],
)
def test_heads_of_any_size(driver, cache, key_size, value_size):
    case = attention(np.random.default_rng(0), cache, 26, 2, 5, 20, key_size, value_size)
    case = replace(case, scale=key_size**-0.5)
    check(driver, case)
    assert_array_equal(driver.attend(case, threads=8), driver.attend(case))


@each_cache
def test_extreme_scores(driver, cache):
    case = attention(np.random.default_rng(4), cache)
    case.mask[0] = -np.inf  # sees nothing
    like_keys = np.float32(case.decoded(case.keys)[:5].transpose(1, 0, 2).repeat(3, axis=0))  # so that none tie
    for factor in (0, 1e6):
        check(driver, replace(case, queries=like_keys * np.float32(factor)))
    check(driver, only(case, [0]))


@each_cache
@pytest.mark.parametrize("queries", [1, 20])
def test_numbers_that_are_all_at_their_peak_overflow_no_sum(driver, cache, queries):
    """The size sweeps a step of the scale, so that some integers come just under their limit."""
    case = attention(np.random.default_rng(0), cache, 4, 4, queries, 130, 256, 32)
    for size in np.geomspace(1, 1.25, 6, dtype=np.float32):
        keys, values = (np.full(case.decoded(one).shape, size, np.float32) for one in (case.keys, case.values))
        keys[::2, 0] *= -1  # the first head must ignore these, and the others weigh all cells alike
        values[::2, 0] *= -1
        keys, values = gguf.quantize(keys, case.kind), gguf.quantize(values, case.kind)
        check(driver, replace(case, queries=np.ones_like(case.queries), keys=keys, values=values))


@each_cache
def test_many_light_cells_count_beside_a_heavy_one(driver, cache):
    """Models put most of their attention on the first token. Each other cell here has a 100,000th of its weight."""
    case = attention(np.random.default_rng(0), cache, 1, 1, 1, 4000, 32, 32)
    values = np.full(case.decoded(case.values).shape, 50, np.float32)
    values[:64] = 0
    case.mask[:, 1:4000] = np.log(1e-5)
    case = replace(case, queries=case.queries * 0, values=gguf.quantize(values, case.kind))
    assert reference.attend(case).min() > 1.8
    assert_allclose(driver.attend(case), reference.attend(case), rtol=3e-3)


@each_cache
def test_cells_of_very_different_sizes_keep_their_precision(driver, cache):
    rng = np.random.default_rng(0)
    case = attention(rng, cache, length=5)
    sizes = np.float32(10) ** np.clip(np.arange(len(case.keys), dtype=np.float32) - 2, -2, 3)[:, None, None]
    case = replace(case, values=gguf.quantize(np.float32(case.decoded(case.values)) * sizes, case.kind))
    assert_allclose(driver.attend(case) / sizes[:5], reference.attend(case) / sizes[:5], atol=ROUNDING)


@each_cache
def test_a_query_gives_the_same_bits_at_any_width_and_thread_count(driver, cache):
    case = attention(np.random.default_rng(5), cache, queries=100, length=350)
    whole = driver.attend(case)
    for width in range(1, 18):
        part = driver.attend(only(case, slice(width)), threads=[1, 3, 8][width % 3])
        assert_array_equal(part, whole[:width])


@each_cache
def test_threads_that_share_a_long_text_give_the_bits_of_one(driver, cache):
    rng = np.random.default_rng(8)
    case = attention(rng, cache, 4, 2, 6, 2400, 32, 32)
    case = replace(case, sinks=rng.normal(size=4).astype(np.float32))
    case.mask[3:, :600] = -np.inf  # these form a second group, with other segments
    check(driver, case, threads=2)
    for threads in (2, 3, 8):
        assert_array_equal(driver.attend(case, threads), driver.attend(case))


@each_cache
@pytest.mark.parametrize("length", [62, 254])
def test_a_trees_hidden_siblings_change_no_bit(driver, cache, length):
    """Three branches of four tokens each cross the end of a span, and at the greater length that of a segment."""
    case = attention(np.random.default_rng(6), cache, queries=12, length=length + 12)
    node = np.arange(len(case.keys)) - length
    branch, depth = node % 3, node // 3
    own = (branch == branch[length : length + 12, None]) & (depth <= depth[length : length + 12, None])
    case = replace(case, mask=mask_of((node < 0) | own), positions=np.int32(length + np.where(node < 0, node, depth)))
    check(driver, case)
    assert_array_equal(driver.attend(case), np.concatenate([driver.attend(only(case, [row])) for row in range(12)]))


@each_cache
def test_requests_whose_cells_are_shuffled_together_get_the_bits_that_they_get_alone(driver, cache):
    rng = np.random.default_rng(7)
    cases = [attention(rng, cache, queries=queries, length=length) for queries, length in ((3, 90), (1, 5), (30, 40))]
    keys, values = (np.concatenate([getattr(case, name) for case in cases]) for name in ("keys", "values"))
    positions = np.concatenate([np.arange(len(case.keys), dtype=np.int32) for case in cases])
    mask = mask_of(block_diag(*(case.mask == 0 for case in cases)))
    queries, order = np.concatenate([case.queries for case in cases], axis=1), rng.permutation(len(keys))
    mixed = replace(cases[0], queries=queries, keys=keys[order], values=values[order], mask=mask[:, order])
    alone = np.concatenate([driver.attend(case) for case in cases])
    for threads in (1, 3, 8):
        assert_array_equal(driver.attend(replace(mixed, positions=positions[order]), threads), alone)
    assert not np.array_equal(driver.attend(mixed), alone)  # in the cache's own order, the sums round differently
