"""What the KV cache of a llama.cpp model can do. Nothing else asks whether a model is recurrent."""

import llama_cpp

from edgespec.model import CacheTraits


def is_recurrent(model: int) -> bool:
    """`model` is a llama_model, with or without its weights."""
    return bool(llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model))


def traits_of(model: int, rollback_states: int = 0, on_our_kernels: bool = True) -> CacheTraits:
    """`rollback_states` are copies of a recurrent state, which only llama.cpp needs."""
    if is_recurrent(model):
        return CacheTraits(can_fork=False, max_rollback=rollback_states, can_cut_anywhere=False)
    return CacheTraits(can_cut_anywhere=not llama_cpp.llama_model_n_swa(model))
