"""An encoder's graphs on the hooked backend: single nodes against numpy, and whole projectors against ggml."""

from contextlib import ExitStack, closing
from ctypes import c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

import gguf
import llama_cpp
import numpy as np
import pytest
import tiny_vision
from gguf import GGMLQuantizationType as Kind
from graphs import Graphs, add_unknown
from kernel_reference import EPSILON, ROW_STEPS
from numpy.testing import assert_allclose, assert_array_equal

from edgespec.llama.heads.medusa import call, function
from edgespec.llama.placement import Placement
from edgespec.llama.vision.projector import Projector, Shape, tiles_in


@pytest.fixture(params=["fastest", "slowest"])
def kernels(kernels, request, monkeypatch):
    """On x86, the two multiply Q8_0 in different ways."""
    monkeypatch.setenv("EDGESPEC_ISA", list(kernels.instruction_sets)[0 if request.param == "fastest" else -1])
    return kernels


@pytest.fixture
def graphs(kernels):
    with ExitStack() as resources:
        yield Graphs(kernels, resources, is_encoder=True)


def normal(*shape):
    return np.float32(np.random.default_rng(shape).normal(size=shape))


def view(graphs, tensor, rows, columns, stride, offset):
    view_2d = function("ggml_view_2d", c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_size_t, c_size_t)
    return view_2d(graphs.context, tensor, columns, rows, 4 * stride, 4 * offset)


def halves(graphs, tensor):
    return function("ggml_cast", c_void_p, c_void_p, c_void_p, c_int)(graphs.context, tensor, Kind.F16)


@pytest.mark.parametrize("kind", [Kind.F16, Kind.BF16, Kind.Q8_0], ids=lambda kind: kind.name)
def test_a_matrix_can_still_be_read_in_other_ways(graphs, kind):
    matrix, inputs = gguf.dequantize(gguf.quantize(normal(70, 64), kind), kind), normal(2, 35, 64)
    weights = graphs.tensor(matrix, kind)
    product = call("mul_mat", graphs.context, weights, graphs.tensor(inputs))
    copy = function("ggml_cast", c_void_p, c_void_p, c_void_p, c_int)(graphs.context, weights, Kind.F32)
    node = call(
        "mul_mat", graphs.context, call("cont", graphs.context, call("transpose", graphs.context, copy)), product
    )
    expected = inputs @ matrix.T @ matrix
    assert_allclose(graphs.compute(node, expected.shape), expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("kind", [Kind.F16, Kind.Q8_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("change", ["neg_inplace", "gelu_inplace"])
def test_an_input_that_changes_between_two_products_is_rounded_again(graphs, kind, change):
    matrix, inputs = normal(64, 64) / 8, normal(5, 64)
    weights, tokens = graphs.tensor(matrix, kind), graphs.tensor(inputs)
    first, second = (call("mul_mat", graphs.context, weights, tokens) for _ in range(2))
    node = call("add", graphs.context, call("add", graphs.context, first, call(change, graphs.context, tokens)), second)
    changed = -inputs if change == "neg_inplace" else ROW_STEPS["gelu"](inputs)
    assert_allclose(graphs.compute(node, inputs.shape), (inputs + changed) @ matrix.T + changed, atol=0.1)


@pytest.mark.parametrize("shape", [(40,), (6, 40), (4, 1, 40), (4, 6, 40), (2, 3, 40), (8,)])
@pytest.mark.parametrize("suffix", ["", "_inplace"])
def test_a_layer_norm_with_weights_that_repeat(graphs, shape, suffix):
    rows, other = normal(4, 6, 40) + 3, normal(*shape)
    norm = function(f"ggml_norm{suffix}", c_void_p, c_void_p, c_void_p, c_float)
    node = norm(graphs.context, graphs.tensor(rows), EPSILON)
    for name in ("mul", "add"):
        node = call(name + suffix, graphs.context, node, graphs.tensor(other))
    other = np.tile(other, np.array(rows.shape) // (1, 1, *shape)[-3:])
    assert_allclose(graphs.compute(node, rows.shape), ROW_STEPS["norm"](rows) * other + other, atol=1e-5)


def test_a_step_waits_for_the_other_rows_that_it_reads(graphs):
    rows = normal(9, 16)
    tensor = graphs.tensor(rows)
    upper, lower = (view(graphs, tensor, 8, 16, 16, offset) for offset in (0, 16))
    node = call("add", graphs.context, call("gelu_inplace", graphs.context, upper), lower)
    rows = np.concatenate([ROW_STEPS["gelu"](rows[:8]), rows[8:]])
    assert_allclose(graphs.compute(node, (8, 16)), rows[:8] + rows[1:], atol=1e-5)


@pytest.mark.parametrize("kind", ["", "_erf", "_quick"])
@pytest.mark.parametrize("form", ["plain", "", "_swapped", "_split"])
def test_each_kind_of_gelu(graphs, kind, form):
    gate, factor = normal(2, 3, 20) * 2
    inputs = {"plain": [gate], "": [np.hstack([gate, factor])], "_swapped": [np.hstack([factor, gate])]}
    name = f"gelu{kind}" if form == "plain" else f"geglu{kind}{form}"
    node = call(name, graphs.context, *map(graphs.tensor, inputs.get(form, [gate, factor])))
    expected = ROW_STEPS[f"gelu{kind}"](gate, 1 if form == "plain" else factor)
    assert_allclose(graphs.compute(node, gate.shape), expected, atol=2e-5)


@pytest.mark.parametrize("padding", [(0, 0, 3, 0), (0, 2, 3, 0), (1, 0, 0, 0)])
def test_padding(graphs, padding):
    rows = normal(5, 2, 8)
    node = function("ggml_pad", c_void_p, c_void_p, c_void_p, *[c_int] * 4)(
        graphs.context, graphs.tensor(rows), *padding
    )
    expected = np.pad(rows, [(0, size) for size in padding[2::-1]])
    assert_array_equal(graphs.compute(node, expected.shape), expected)


@pytest.mark.parametrize("unknown", [None, "parameter", "source"])
def test_attention_in_each_image_of_a_batch(graphs, unknown):
    arrays = normal(3, 2, 21, 4, 72)  # each is [image, patch, head, dimension]
    queries, keys, values = (call("permute", graphs.context, graphs.tensor(array), 0, 2, 1, 3) for array in arrays)
    attend = function("ggml_flash_attn_ext", c_void_p, *[c_void_p] * 5, *[c_float] * 3)
    node = attend(graphs.context, queries, halves(graphs, keys), halves(graphs, values), None, 0.1, 0, 0)
    add_unknown(graphs, node, unknown)
    weights = np.exp(0.1 * np.einsum("iqhd,ikhd->iqhk", *arrays[:2]))
    expected = np.einsum("iqhk,ikhd->iqhd", weights / weights.sum(axis=3, keepdims=True), arrays[2])
    assert_allclose(graphs.compute(node, expected.shape), expected, atol=0.01)
    assert graphs.attachment.stock_operations == bool(unknown)


def test_a_texts_mean_does_not_depend_on_its_place(graphs):
    text, weights = normal(8, 37), np.zeros((2, 79), np.float32)
    weights[0, :37] = weights[1, 42:] = 1 / 37
    mean = graphs.tensor(weights)
    function("ggml_set_name", c_void_p, c_void_p, c_char_p)(mean, b"mean")
    node = call("mul_mat", graphs.context, graphs.tensor(np.hstack([text, normal(8, 5), text])), mean)
    first, second = graphs.compute(node, (2, 8))
    assert_array_equal(first, second)
    assert_allclose(first, text.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize(("kind", "tolerance"), [(Kind.F16, 0.002), (Kind.BF16, 0.02), (Kind.Q8_0, 0.02)])
@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3vl"])
def test_a_projector_agrees_with_ggml_and_does_not_depend_on_its_threads(kernels, tmp_path, family, kind, tolerance):
    path, projector_path = tiny_vision.write_pair(tmp_path, family, projector_kind=kind)
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    pixels = np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8)
    end = tiny_vision.TOKENS.index("<|im_end|>"), "<|im_end|>"

    def encode(kernels, threads):
        with (
            closing(Projector(Placement(0, threads, kernels, projector=projector_path), model, end)) as projector,
            projector.chunks([Shape(0, 128, 96)], pixels) as (chunks,),
        ):
            return projector.encode(tiles_in(chunks)[-1], lambda: False)

    stock, ours, threaded = encode(None, 1), encode(kernels, 1), encode(kernels, 3)
    llama_cpp.llama_model_free(model)
    assert 0 < np.linalg.norm(ours - stock) < tolerance * np.linalg.norm(stock)
    assert_array_equal(threaded, ours)
