"""LongRoPE, as in Phi. Once a KV cache outgrows the original context, llama.cpp rotates every token differently."""

from edgespec.llama.cache.window import CACHE_STEP
from edgespec.llama.files.header import Header


def has_long_rope(model: Header) -> bool:
    return any(name.endswith("rope_factors_long.weight") for name in model.tensors)


def short_limit(model: Header) -> int | None:
    """The most cells with which it keeps the rotations for short texts. None if their number changes nothing."""
    original = model.count("rope.scaling.original_context_length") or model.trained_context
    return (original // CACHE_STEP * CACHE_STEP or None) if has_long_rope(model) else None


def is_long(model: Header, cells: int) -> bool:
    return cells > (short_limit(model) or cells)
