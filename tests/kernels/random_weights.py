"""Matrices of random bytes in each weight type, which reach codes and factors that a quantiser seldom writes."""

import gguf
import numpy as np
from kernel_reference import BLOCKS, Kind, dequantize

# The packed types, and where the half-precision scale, and min, lie in each one's block.
HALVES = {
    **{kind: [0] for kind in (Kind.Q1_0, Kind.Q2_0, Kind.Q4_0, Kind.Q5_0, Kind.Q8_0, Kind.IQ4_NL, Kind.IQ4_XS)},
    **{kind: [0] for kind in (Kind.IQ1_S, Kind.IQ2_XXS, Kind.IQ2_XS, Kind.IQ2_S, Kind.IQ3_XXS, Kind.IQ3_S)},
    **{kind: [0, 2] for kind in (Kind.Q4_1, Kind.Q5_1, Kind.Q4_K, Kind.Q5_K)},
    **{kind: [] for kind in (Kind.IQ1_M, Kind.MXFP4, Kind.NVFP4)},
    Kind.Q2_K: [80, 82],
    Kind.Q3_K: [108],
    Kind.Q6_K: [208],
    Kind.TQ1_0: [52],
    Kind.TQ2_0: [64],
}


def set_scales(blocks, kind, scales):
    halves = np.float16(scales).reshape(-1, 1)
    for offset in HALVES.get(kind, []):
        blocks[:, offset : offset + 2] = halves.view(np.uint8)
    if kind == Kind.IQ1_M:  # its scale lies in four nibbles
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (halves.view(np.uint16) >> [0, 4, 8, 12] & 15) << 4


def matrix(rng, kind, rows, columns, fill=None):
    """Random bytes, or one byte repeated, under scales that are finite."""
    if kind in (Kind.F32, Kind.F16, Kind.BF16):
        values = rng.normal(size=(rows, columns)).astype(np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType(kind)).view(np.uint8)
    block_size, block_bytes = BLOCKS[kind]
    blocks = rng.integers(256, size=(rows * columns // block_size, block_bytes), dtype=np.uint8)
    if fill is not None:
        blocks[:] = fill
    set_scales(blocks, kind, rng.normal(0, 0.02, len(blocks)))
    if kind == Kind.MXFP4:
        blocks[:, 0] = rng.integers(118, 128, len(blocks))
    if kind == Kind.F8_E4M3:
        blocks[blocks & 0x7F == 0x7F] = 0  # NaN
    return blocks.reshape(rows, -1)


def layer(rng, kind, rows, columns):
    """A matrix at a scale that keeps a model's activations near 1."""
    blocks = matrix(rng, kind, rows, columns).reshape(-1, BLOCKS[kind][1])
    if kind == Kind.NVFP4:
        blocks[:, :4] = rng.integers(4, 14, (len(blocks), 4))
    elif kind == Kind.F8_E4M3:
        blocks &= 0x9F
    else:
        set_scales(blocks, kind, 1)
        set_scales(blocks, kind, columns**-0.5 / dequantize(blocks[:64], kind).std())
    return blocks.reshape(rows, -1)
