"""What the kernels compute, said plainly. The gguf package decodes the formats, independently of our code."""

import enum
import functools
from dataclasses import dataclass

import gguf
import numpy as np
from scipy.special import expit, ndtr

# The gguf package is older than llama.cpp, and lacks these two.
Kind = enum.IntEnum("Kind", {**gguf.GGMLQuantizationType.__members__, "Q2_0": 42, "F8_E4M3": 43})
BLOCKS = {**gguf.GGML_QUANT_SIZES, Kind.Q2_0: (64, 18), Kind.F8_E4M3: (1, 1)}  # weights and bytes
# The largest value, of the types whose sums could overflow an int16.
GUARDED = {Kind.IQ2_XXS: 86, Kind.IQ2_XS: 86, Kind.IQ2_S: 86, Kind.IQ3_XXS: 62}

# The largest activation, of the types whose weights avx512-zen adds to them.
PAIRED = dict.fromkeys([Kind.Q4_0, Kind.Q4_1, Kind.Q4_K, Kind.Q1_0, Kind.Q2_0, Kind.TQ1_0, Kind.TQ2_0], 120)
PAIRED |= dict.fromkeys([Kind.Q5_0, Kind.Q5_1, Kind.Q5_K, Kind.MXFP4, Kind.IQ1_S, Kind.IQ3_S], 112)

# On AVX2, these have one scale for 256 activations, and those have scales of six significant bits.
SUMMED_BY_UNITS = {Kind.Q3_K, Kind.Q4_K, Kind.Q5_K, Kind.Q6_K}
SHORT_SCALES = {Kind.Q4_0, Kind.Q5_0, Kind.MXFP4, Kind.NVFP4, Kind.Q1_0, Kind.Q2_0}


def dequantize(blocks, kind):
    if kind == Kind.I8:
        return blocks.view(np.int8).astype(np.float32)
    if kind == Kind.F8_E4M3:
        sign, exponent, fraction = np.int32([blocks >> 7, blocks >> 3 & 15, blocks & 7])
        return np.float32((1 - 2 * sign) * ((exponent > 0) + fraction / 8) * 2.0 ** (np.maximum(exponent, 1) - 7))
    if kind in (Kind.Q1_0, Kind.Q2_0):
        scales, codes = np.split(blocks.reshape(-1, 18), [2], axis=1)
        bits = np.unpackbits(codes, axis=1, bitorder="little").astype(np.float32)
        values = 2 * bits - 1 if kind == Kind.Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        return (scales.copy().view(np.float16) * values).reshape(*blocks.shape[:-1], -1)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind))


@functools.cache
def codebook(kind):
    """For each weight of each entry, its rank among the values in use. Empty for most types."""
    if not kind.name.startswith(("IQ1", "IQ2", "IQ3")):
        return np.empty(0, np.uint8)
    decoder = getattr(gguf.quants, kind.name)
    decoder.init_grid()
    return np.unique(decoder.grid, return_inverse=True)[1].astype(np.uint8)


def round_activations(kind, inputs, isa):
    """Each 32 activations become int8, with the largest at 127. For the types with 256-wide units, just under it."""
    if BLOCKS[kind][0] == 1:  # a matrix of floats takes them as they are
        return inputs.astype(np.float64)
    by_units = isa == "avx2" and kind in SUMMED_BY_UNITS
    blocks = inputs.reshape(-1, 256 if by_units else 32)
    peak = PAIRED.get(kind, 127) if isa == "avx512-zen" else 127
    scales = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), np.float32(1e-25)) / np.float32(peak)
    if kind in GUARDED:  # and lower still, if eight that share an int16 would add up to too much
        eights = np.maximum([blocks, -blocks], 0).reshape(2, -1, 2, 4, 2, 2).sum(axis=(3, 5))
        scales = np.maximum(scales, eights.max(axis=(0, 2, 3))[:, None] / (32767 // GUARDED[kind] - 4))
    if isa == "avx2" and kind in SHORT_SCALES:
        fractions, exponents = np.frexp(scales)
        scales = np.ldexp(np.ceil(fractions * 64) / 64, exponents)
    if BLOCKS[kind][0] == 256 and not by_units:
        scales = np.float32(2 ** np.ceil(np.log2(scales, dtype=np.float64)))
    return (np.rint(blocks * (1 / scales)).astype(np.float64) * scales).reshape(inputs.shape)


def multiply(kind, blocks, inputs, isa):
    return round_activations(kind, inputs, isa) @ dequantize(blocks, kind).astype(np.float64).T


def multiply_experts(kind, experts, inputs, ids, isa):
    """[token, used, row]. An id of -1 chooses no expert."""
    products = np.stack([multiply(kind, blocks, inputs, isa) for blocks in experts])
    tokens, slots = np.indices(ids.shape)
    return np.where(ids[..., None] < 0, 0, products[ids, tokens, slots % inputs.shape[1]])


@dataclass
class Attention:
    kind: gguf.GGMLQuantizationType  # of the cache
    queries: np.ndarray  # [head, query, size]
    keys: np.ndarray  # [cell, kv_head, encoded head]
    values: np.ndarray
    mask: np.ndarray  # [query, column], float16
    cells: np.ndarray | None = None  # [column]
    sinks: np.ndarray | None = None  # [head]
    positions: np.ndarray | None = None  # [cell]; they decide only which cells are summed together
    is_rounded: bool = False  # whether the kernels write the cells again first, in their own form
    scale: float = 0.125
    softcap: float = 0.0
    max_bias: float = 0.0  # of ALiBi, for a power of two of heads

    def decoded(self, cache):
        return gguf.dequantize(cache, self.kind).astype(np.float64)


def attend(case):
    """[query, head, size]"""
    cells = np.arange(case.mask.shape[1]) if case.cells is None else case.cells
    group = len(case.queries) // case.keys.shape[1]
    keys, values = (case.decoded(cache)[cells].repeat(group, axis=1) for cache in (case.keys, case.values))
    scores = np.einsum("hqd,chd->qhc", case.queries, keys) * case.scale
    if case.softcap:
        scores = case.softcap * np.tanh(scores / case.softcap)
    slopes = 2.0 ** (-case.max_bias * np.arange(1, len(case.queries) + 1) / len(case.queries))
    scores = scores + case.mask[:, None, :] * slopes[:, None]
    sinks = np.full(len(case.queries), -1e30) if case.sinks is None else case.sinks
    peaks = np.maximum(scores.max(axis=2), sinks)
    weights = np.exp(scores - peaks[..., None])
    return np.einsum("qhc,chd->qhd", weights, values) / (weights.sum(axis=2) + np.exp(sinks - peaks))[..., None]


EPSILON = 0.01
# What an encoder does to rows, in the order of RowOperation.
ROW_STEPS = {
    "add": np.add,
    "multiply": np.multiply,
    "norm": lambda x: (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + EPSILON),
    "gelu": lambda x, other=1: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2 * other,
    "gelu_erf": lambda x, other=1: x * ndtr(x) * other,
    "gelu_quick": lambda x, other=1: x * expit(1.702 * x) * other,
    "to_halves": np.float16,
}
