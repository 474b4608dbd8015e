"""What the kernels compute, said plainly. The gguf package decodes the formats, independently of our code."""

from dataclasses import dataclass

import gguf
import numpy as np


def round_activations(kind, inputs):
    """Each 32 activations become int8, with the largest at 127. For the types with 256-wide units, just under it."""
    if gguf.GGML_QUANT_SIZES[kind][0] == 1:  # a matrix of floats takes them as they are
        return inputs.astype(np.float64)
    blocks = inputs.reshape(-1, 32)
    scales = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), np.float32(1e-25)) / np.float32(127)
    if gguf.GGML_QUANT_SIZES[kind][0] == 256:
        scales = np.float32(2 ** np.ceil(np.log2(scales, dtype=np.float64)))
    return (np.rint(blocks * (1 / scales)).astype(np.float64) * scales).reshape(inputs.shape)


def multiply(kind, blocks, inputs):
    return round_activations(kind, inputs) @ gguf.dequantize(blocks, kind).astype(np.float64).T


def multiply_experts(kind, experts, inputs, ids):
    """[token, used, row]. An id of -1 chooses no expert."""
    products = np.stack([multiply(kind, blocks, inputs) for blocks in experts])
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
    positions: np.ndarray | None = None  # [cell]; they decide only the order of the sums
    scale: float = 0.125
    softcap: float = 0.0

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
    scores = scores + case.mask[:, None, :]
    sinks = np.full(len(case.queries), -1e30) if case.sinks is None else case.sinks
    peaks = np.maximum(scores.max(axis=2), sinks)
    weights = np.exp(scores - peaks[..., None])
    return np.einsum("qhc,chd->qhd", weights, values) / (weights.sum(axis=2) + np.exp(sinks - peaks))[..., None]
