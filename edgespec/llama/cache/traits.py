"""What the KV cache of a llama.cpp model can do. Nothing else asks whether a model is recurrent."""

import ctypes

import llama_cpp

from edgespec.model import CacheTraits

# These do something with their states that our kernels lack, or keep them beside a cache of a further kind.
STOCK_STATES = frozenset(["deepseek4", "deepseek41", "glm5-next", "kimi-k31", "minimax-01", "qwen4exp", "zaya1"])


def is_recurrent(model: int) -> bool:
    """`model` is a llama_model, with or without its weights."""
    return bool(llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model))


def traits_of(model: int, rollback_states: int = 0, on_our_kernels: bool = True) -> CacheTraits:
    """`rollback_states` are copies of a recurrent state, which only llama.cpp needs."""
    if not is_recurrent(model):
        return CacheTraits()
    name = ctypes.create_string_buffer(64)
    llama_cpp.llama_model_meta_val_str(model, b"general.architecture", name, len(name))
    if on_our_kernels and name.value.decode() not in STOCK_STATES:
        return CacheTraits()
    return CacheTraits(can_fork=False, max_rollback=rollback_states)
