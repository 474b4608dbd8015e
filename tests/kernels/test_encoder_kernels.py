"""The encoders' kernels on every instruction set: against the reference, and bit for bit against other passes."""

from dataclasses import replace

import gguf
import kernel_driver
import kernel_reference as reference
import numpy as np
import pytest
import random_weights
from kernel_reference import Kind
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag

driver = kernel_driver.driver


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def check_product(driver, kind, matrix, inputs, threads=1):
    """Each result is within what rounding each number of a span the same way would cost."""
    blocks = gguf.quantize(matrix, gguf.GGMLQuantizationType(kind)).view(np.uint8)
    matrix = np.float64(reference.dequantize(blocks, kind))
    lengths = np.outer(np.linalg.norm(np.float64(inputs), axis=1), np.linalg.norm(matrix, axis=1))
    error = driver.multiply_unpacked(kind, blocks, inputs, threads) - inputs @ matrix.T
    assert np.all(np.abs(error) <= 3.5e-4 * lengths)
    return np.sqrt(np.mean(error**2))


@pytest.mark.parametrize("kind", [Kind.F16, Kind.BF16, Kind.F32], ids=lambda kind: kind.name)
def test_products_of_any_shape_match_the_reference(driver, kind):
    rng = np.random.default_rng(0)
    for rows, columns, tokens, threads in [(1, 1, 1, 1), (70, 147, 50, 3), (130, 128, 7, 1), (17, 336, 13, 8)]:
        check_product(driver, kind, normal(rng, rows, columns), normal(rng, tokens, columns), threads)


def test_q8_0_is_rounded_as_floats_are_unless_bytes_multiply_faster(driver):
    rng = np.random.default_rng(0)
    matrix, inputs = normal(rng, 70, 288), normal(rng, 9, 288)
    if driver.name in ("avx2", "avx512"):
        check_product(driver, Kind.Q8_0, matrix, inputs)
    else:
        blocks = gguf.quantize(matrix, gguf.GGMLQuantizationType.Q8_0)
        packed, _ = driver.multiply(Kind.Q8_0, blocks, inputs)
        assert_array_equal(driver.multiply_unpacked(Kind.Q8_0, blocks, inputs), packed)


def test_rounding_costs_less_than_halves_do(driver):
    """ggml rounds the inputs of such a product to F16."""
    rng = np.random.default_rng(1)
    matrix, inputs = normal(rng, 32, 512), normal(rng, 12, 512)
    halved = np.sqrt(np.mean(((inputs.astype(np.float16) - inputs) @ matrix.T) ** 2))
    assert check_product(driver, Kind.F16, matrix, inputs) < halved


def test_no_sum_of_a_product_overflows(driver):
    """The rows are all alike, all zero, or all in one column, and the inputs are from tiny to huge."""
    matrix = np.float32([np.ones(256), -np.ones(256), np.zeros(256), np.eye(256)[3] * 60000])
    check_product(driver, Kind.F16, matrix, np.concatenate([matrix * np.float32(size) for size in (1e-8, 1, 1e10)]))


def test_a_token_has_the_same_products_in_any_pass(driver):
    rng = np.random.default_rng(2)
    blocks, inputs = normal(rng, 66, 140).astype(np.float16).view(np.uint8), normal(rng, 200, 140)
    whole = driver.multiply_unpacked(Kind.F16, blocks, inputs)
    for tokens, threads in [(slice(1), 1), (slice(43, 54), 3), (slice(3, None), 8)]:
        assert_array_equal(driver.multiply_unpacked(Kind.F16, blocks, inputs[tokens], threads), whole[tokens])


@pytest.mark.parametrize(
    ("kind", "rows", "columns", "tokens"),
    [(Kind.Q5_0, 70, 32, 270), (Kind.Q4_0, 130, 288, 3), (Kind.Q4_K, 65, 256, 17), (Kind.IQ2_XS, 5, 512, 2)],
)
def test_packing_on_the_way_gives_the_bits_of_a_packed_matrix(driver, kind, rows, columns, tokens):
    rng = np.random.default_rng(3)
    blocks, inputs = random_weights.matrix(rng, kind, rows, columns), normal(rng, tokens, columns)
    packed, _ = driver.multiply(kind, blocks, inputs)
    for threads in (1, 3):
        assert_array_equal(driver.multiply_unpacked(kind, blocks, inputs, threads), packed)


def text(rng, length, heads=2, kv_heads=2, key_size=32, value_size=32):
    keys, values = (normal(rng, length, kv_heads, size).astype(np.float16) for size in (key_size, value_size))
    mask = np.zeros((length, length), np.float16)
    return reference.Attention(Kind.F16, normal(rng, heads, length, key_size), keys, values, mask, scale=key_size**-0.5)


def masked(case, name):
    distances = np.subtract.outer(*[np.arange(len(case.keys))] * 2)
    biases = -np.abs(distances) * (name == "alibi")
    is_seen = {"window": np.abs(distances) <= 9, "causal": distances >= 0, "holes": distances % 3 == 0}.get(name, True)
    return replace(case, mask=np.where(is_seen, biases, -np.inf).astype(np.float16), max_bias=8.0 * (name == "alibi"))


def check_attention(driver, case, threads=1):
    rounding = 5e-5 if driver.name.startswith("neon") else 1e-3
    assert_allclose(driver.attend_in_texts(case, threads), reference.attend(case), atol=rounding)


@pytest.mark.parametrize(("key_size", "value_size"), [(32, 32), (64, 64), (72, 72), (80, 80), (256, 128), (3, 7)])
def test_heads_of_any_size_match_the_reference(driver, key_size, value_size):
    rng = np.random.default_rng(4)
    for length, heads, kv_heads in [(1, 1, 1), (18, 4, 2), (67, 1, 1)]:
        check_attention(driver, text(rng, length, heads, kv_heads, key_size, value_size), threads=3)


def test_sinks_and_a_soft_cap(driver):
    case = masked(text(np.random.default_rng(5), 70), "window")
    check_attention(driver, replace(case, sinks=np.float32([2, -1]), softcap=1.5))


def test_extreme_scores_and_a_query_that_sees_nothing(driver):
    case = text(np.random.default_rng(6), 70)
    case.mask[[0, 30]] = -np.inf
    for factor in (0, 1e6):
        check_attention(driver, replace(case, queries=np.float32(case.keys.transpose(1, 0, 2)) * np.float32(factor)))


def test_values_that_are_all_at_their_peak_overflow_no_sum(driver):
    case = text(np.random.default_rng(7), 65)
    case = replace(case, queries=case.queries * 0, values=np.ones_like(case.values) * np.float16([[1], [-1]]))
    check_attention(driver, case)


@pytest.mark.parametrize("mask", ["none", "window", "causal", "holes", "alibi"])
def test_a_text_gets_the_same_bits_wherever_it_lies_and_whatever_lies_beside_it(driver, mask):
    rng = np.random.default_rng(8)
    texts = [masked(text(rng, length, key_size=16, value_size=16), mask) for length in (5, 135, 1, 33)]
    check_attention(driver, texts[1])
    alone = np.concatenate([driver.attend_in_texts(case) for case in texts])
    padding = np.full((3, 2, 16), np.nan, np.float16)  # which nothing may read
    keys, values = (np.concatenate([*(getattr(case, name) for case in texts), padding]) for name in ("keys", "values"))
    is_own = block_diag(*(np.ones_like(case.mask, bool) for case in texts))
    together = replace(
        texts[0],
        queries=np.concatenate([case.queries for case in texts], axis=1),
        keys=keys,
        values=values,
        mask=np.full((len(alone), len(keys)), -np.inf, np.float16),
    )
    together.mask[:, : len(alone)][is_own] = np.concatenate([case.mask.ravel() for case in texts])
    assert_array_equal(driver.attend_in_texts(together, threads=3), alone)


@pytest.mark.parametrize("name", reference.ROW_STEPS)
def test_steps_on_rows_match_the_reference(driver, name):
    rng = np.random.default_rng(9)
    for columns in (1, 15, 64, 211):
        rows, other = (
            normal(rng, 40, columns) * np.float32(rng.choice([0.1, 3, 100], (40, 1))),
            normal(rng, 40, columns),
        )
        uses = [(other,)] if name in ("add", "multiply") else [(), (other,)] if "gelu" in name else [()]
        for others in uses:
            expected = reference.ROW_STEPS[name](np.float64(rows), *others)
            assert_allclose(driver.take_step(name, rows, *others, threads=3), expected, rtol=1e-5, atol=1e-5)
