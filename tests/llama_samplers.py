"""Runs a chain of llama.cpp's own samplers."""

import ctypes

import llama_cpp
import numpy as np


def their_probs(steps, logits, history=()):
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for step in (*steps, llama_cpp.llama_sampler_init_dist(0)):
        llama_cpp.llama_sampler_chain_add(chain, step)
    for token in history:
        llama_cpp.llama_sampler_accept(chain, token)
    data = (llama_cpp.llama_token_data * len(logits))(*((token, logit, 0) for token, logit in enumerate(logits)))
    array = llama_cpp.llama_token_data_array(data, len(logits), -1, False)
    llama_cpp.llama_sampler_apply(chain, ctypes.byref(array))
    probs = np.zeros(len(logits))
    for entry in array.data[: array.size]:
        probs[entry.id] = entry.p
    llama_cpp.llama_sampler_free(chain)
    return probs
