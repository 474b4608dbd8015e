"""The rarer kinds of attention, and the matrices of latent attention, against plain formulas."""

from ctypes import c_float, c_void_p

import gguf
import numpy as np
import pytest
import test_hook
from gguf import GGMLQuantizationType as Kind
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from edgespec.llama import runtime
from edgespec.llama.heads.medusa import call, function

graphs = test_hook.graphs
flash_attention = function("ggml_flash_attn_ext", c_void_p, *[c_void_p] * 5, *[c_float] * 3)
HEADS, QUERIES, CELLS, SIZE = 6, 3, 48, 24
SLOPES = 2.0 ** np.array([-2, -4, -6, -8, -1, -3])  # ALiBi's, for six heads and a bias of 8


@pytest.fixture(params=[*getattr(runtime.start(), "instruction_sets", ["none"])])
def each_set(request, kernels, graphs):
    """Graphs on each instruction set that this CPU runs."""
    graphs.attachment.isa = kernels.instruction_sets[request.param]
    return graphs


def biased_attention():
    """Queries, keys, values, a mask of distances, and the scores that ALiBi gives: [head, query, cell]."""
    rng = np.random.default_rng(1)
    queries = rng.normal(size=(HEADS, QUERIES, SIZE)).astype(np.float32)
    keys, values = rng.normal(size=(2, 2, CELLS, SIZE)).astype(np.float16).astype(np.float32)
    distances = np.array([[5], [44], [45]]) - np.arange(CELLS)
    mask = np.where(distances < 0, -np.inf, -distances).astype(np.float32)
    scores = queries @ keys.repeat(3, axis=0).transpose(0, 2, 1) * 0.2 + SLOPES[:, None, None] * mask
    return queries, keys, values, mask, scores


def test_alibi(each_set):
    queries, keys, values, mask, scores = biased_attention()
    sources = [each_set.tensor(queries), *(each_set.tensor(array, Kind.F16) for array in (keys, values, mask))]
    node = flash_attention(each_set.context, *sources, 0.2, 8, 0)
    expected = softmax(scores, axis=2) @ values.repeat(3, axis=0)
    assert_allclose(each_set.compute(node, (QUERIES, HEADS, SIZE)), expected.transpose(1, 0, 2), atol=2e-3)
    assert each_set.attachment.stock_operations == 0


def test_a_mask_for_each_head(each_set):
    queries, keys, values, mask, scores = biased_attention()
    masks = (SLOPES[:, None, None] * mask).astype(np.float32)
    masks[0, :, :3] = scores[0, :, :3] = masks[4, 2, 7:] = scores[4, 2, 7:] = -np.inf
    sources = [each_set.tensor(queries), *(each_set.tensor(array, Kind.F16) for array in (keys, values, masks))]
    node = flash_attention(each_set.context, *sources, 0.2, 0, 0)
    expected = softmax(scores, axis=2) @ values.repeat(3, axis=0)
    assert_allclose(each_set.compute(node, (QUERIES, HEADS, SIZE)), expected.transpose(1, 0, 2), atol=2e-3)
    assert each_set.attachment.stock_operations == 0


@pytest.mark.parametrize(
    ("mask_kind", "value_kind"), [(Kind.F32, Kind.F16), (Kind.F16, Kind.F16), (Kind.F32, Kind.F32)]
)
def test_attention_from_separate_nodes(each_set, mask_kind, value_kind):
    """Values of F32 would be added in the order of the cache, and that must end the guarantee."""
    graphs, (queries, keys, values, mask, scores) = each_set, biased_attention()
    sinks = np.linspace(-1, 2, HEADS, dtype=np.float32)
    products = call("mul_mat", graphs.context, graphs.tensor(keys, Kind.F16), graphs.tensor(queries))
    soft_max = function("ggml_soft_max_ext", c_void_p, *[c_void_p] * 3, c_float, c_float)
    weights = soft_max(graphs.context, products, graphs.tensor(mask, mask_kind), 0.2, 8)
    call("soft_max_add_sinks", weights, graphs.tensor(sinks))
    node = call("mul_mat", graphs.context, graphs.tensor(values.transpose(0, 2, 1).copy(), value_kind), weights)
    with_sinks = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (HEADS, QUERIES, 1))], axis=2)
    expected = softmax(with_sinks, axis=2)[..., :-1] @ values.repeat(3, axis=0)
    assert_allclose(graphs.compute(node, (HEADS, QUERIES, SIZE)), expected, atol=2e-3)
    assert graphs.attachment.stock_operation == (b"SOFT_MAX" if value_kind == Kind.F32 else None)


@pytest.mark.parametrize(("kind", "slices", "heads"), [(Kind.Q8_0, 5, 5), (Kind.Q5_1, 2, 2), (Kind.Q4_0, 2, 6)])
def test_a_packed_slice_gives_the_bits_of_a_matrix_of_its_own(each_set, kind, slices, heads):
    graphs, rng, tokens, rows = each_set, np.random.default_rng(2), 35, 70
    weights = rng.normal(size=(slices, rows, 96)).astype(np.float32)
    inputs = rng.normal(size=(tokens, heads, 96)).astype(np.float32)
    by_head = call("permute", graphs.context, graphs.tensor(inputs), 0, 2, 1, 3)
    node = call("mul_mat", graphs.context, graphs.tensor(weights, kind, packed=True), by_head)
    product = graphs.compute(node, (heads, tokens, rows))

    rounded = gguf.dequantize(gguf.quantize(weights, kind), kind).repeat(heads // slices, axis=0)
    assert_allclose(product, np.einsum("thc,hrc->htr", inputs, rounded), atol=0.5)
    last = call("mul_mat", graphs.context, graphs.tensor(weights[-1], kind, packed=True), graphs.tensor(inputs[3, -1]))
    assert_array_equal(graphs.compute(last, (rows,)), product[-1, 3])
