"""Small ggml graphs on the hooked backend: what the hook does not know, it leaves to ggml or refuses."""

import ctypes
from contextlib import ExitStack
from ctypes import c_float, c_void_p

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from graphs import PARAMETERS_AT, Graphs, add_unknown
from numpy.testing import assert_allclose

from edgespec.llama.heads.medusa import call, function

RNG = np.random.default_rng(0)
MATRIX, INPUT = (RNG.normal(size=(rows, 64)).astype(np.float32) for rows in (16, 3))


@pytest.fixture
def graphs(kernels):
    with ExitStack() as resources:
        yield Graphs(kernels, resources)


@pytest.mark.parametrize("unknown", [None, "parameter", "source"])
def test_a_float_product_with_something_unknown_is_left_to_ggml(graphs, unknown):
    node = call("mul_mat", graphs.context, graphs.tensor(MATRIX), graphs.tensor(INPUT))
    add_unknown(graphs, node, unknown)
    assert_allclose(graphs.compute(node, (3, 16)), INPUT @ MATRIX.T, atol=1e-4)
    assert graphs.attachment.stock_operations == bool(unknown)


@pytest.mark.parametrize("unknown", [None, "parameter", "source"])
def test_attention_with_something_unknown_is_left_to_ggml(graphs, unknown):
    cache, mask = graphs.tensor(MATRIX, Kind.F16), graphs.tensor(np.zeros((3, 16), np.float32), Kind.F16)
    attend = function("ggml_flash_attn_ext", c_void_p, *[c_void_p] * 5, *[c_float] * 3)
    node = attend(graphs.context, graphs.tensor(INPUT), cache, cache, mask, 0.125, 0, 0)
    add_unknown(graphs, node, unknown)
    weights = np.exp(INPUT @ MATRIX.T * 0.125)
    assert_allclose(graphs.compute(node, (3, 64)), weights @ MATRIX / weights.sum(axis=1, keepdims=True), atol=0.01)
    assert graphs.attachment.stock_operations == bool(unknown)


@pytest.mark.parametrize("unknown", [None, "parameter", "source", "view", "operation", "upload in parts"])
def test_an_unknown_use_of_a_packed_matrix_fails_the_pass(graphs, unknown):
    """ggml cannot read the packed layout, so there is no one to leave it to."""
    matrix = graphs.tensor(MATRIX, Kind.Q8_0, packed=True, parts=2 if unknown == "upload in parts" else 1)
    if unknown == "view":
        matrix = call("view_tensor", graphs.context, matrix)
    if unknown == "operation":
        node = call("add", graphs.context, matrix, graphs.tensor(MATRIX))
    else:
        node = call("mul_mat", graphs.context, matrix, graphs.tensor(INPUT))
    add_unknown(graphs, node, unknown)
    product = graphs.compute(node, (3, 16))
    assert (product is None) == (graphs.attachment.refusals > 0) == bool(unknown)
    if not unknown:
        assert_allclose(product, INPUT @ MATRIX.T, atol=0.3)


@pytest.mark.parametrize(("reader", "head_size"), [("attention", 64), ("attention", 32), ("product", 64)])
def test_an_unknown_use_of_a_rounded_cache_fails_the_pass(graphs, reader, head_size):
    cells, mask = graphs.tensor(MATRIX, Kind.F16), graphs.tensor(np.zeros((3, 16), np.float32), Kind.F16)
    ctypes.c_int32.from_address(cells + PARAMETERS_AT).value = head_size  # as the first pass that writes to it would
    cache = call("permute", graphs.context, call("reshape_3d", graphs.context, cells, 64, 1, 16), 0, 2, 1, 3)
    attend = function("ggml_flash_attn_ext", c_void_p, *[c_void_p] * 5, *[c_float] * 3)
    if reader == "attention":
        node = attend(graphs.context, graphs.tensor(INPUT), cache, cache, mask, 0.125, 0, 0)
    else:
        node = call("mul_mat", graphs.context, cache, graphs.tensor(INPUT))
    assert (graphs.compute(node, (3, 16)) is None) == ((reader, head_size) != ("attention", 64))


@pytest.mark.parametrize("columns", [7, 64, 2100])
@pytest.mark.parametrize("multiply", ["mul", "mul_inplace"])
def test_a_norm_with_its_weights(graphs, columns, multiply):
    """In place, the two are one job."""
    rows, weights = np.float32(RNG.normal(size=(2, 3, columns))), np.float32(RNG.normal(size=columns))
    norm = function("ggml_rms_norm", c_void_p, c_void_p, c_void_p, c_float)(graphs.context, graphs.tensor(rows), 0.01)
    node = call(multiply, graphs.context, norm, graphs.tensor(weights))
    expected = rows / np.sqrt(np.mean(rows**2, axis=2, keepdims=True) + 0.01) * weights
    assert_allclose(graphs.compute(node, rows.shape), expected, rtol=1e-5)


@pytest.mark.parametrize("shape", [(4, 6, 1), (6, 1), (4, 1, 1), (2, 3, 1), (1,)])
def test_rows_times_factors_that_repeat(graphs, shape):
    rows, factors = np.float32(RNG.normal(size=(4, 6, 5))), np.float32(RNG.normal(size=shape))
    node = call("mul", graphs.context, graphs.tensor(rows), graphs.tensor(factors))
    repeats = np.array([4, 6, 1]) // (1, 1, *shape)[-3:]
    assert_allclose(graphs.compute(node, rows.shape), rows * np.tile(factors, repeats), rtol=1e-6)
