"""What the recurrent kernels compute, said plainly: one token after the other, in 64-bit floats."""

from dataclasses import dataclass

import numpy as np

CONVOLUTION, DELTA_NET, MAMBA2, MAMBA, DELAY, GATED_LINEAR, RWKV6, RWKV7 = range(8)


@dataclass
class Layer:
    """Its inputs are [row, head, element]."""

    kind: int
    weights: np.ndarray  # a convolution's [head, value, key + 1], Mamba's [head, value, key], or [head, decay]
    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    gate: np.ndarray
    rate: np.ndarray
    probe: np.ndarray


def step(layer, state, row):
    """The output [head, value], and the next state [head, key, value]."""
    query, key, value, gate, rate = (
        vectors[row].astype(np.float64) for vectors in (layer.query, layer.key, layer.value, layer.gate, layer.rate)
    )
    if layer.kind in (CONVOLUTION, DELAY):
        window = np.concatenate([state, value[:, None]], axis=1)
        return window[:, 0] if layer.kind == DELAY else np.einsum("hkv,hvk->hv", window, layer.weights), window[:, 1:]
    if layer.kind in (GATED_LINEAR, RWKV6, RWKV7):
        update = key[:, :, None] * value[:, None]
        if layer.kind == RWKV7:
            update += rate[:, :, None] * np.einsum("hk,hkv->hv", layer.probe[row], state)[:, None]
        after = gate[:, :, None] * state + update
        read = state + layer.weights[:, :, None] * update if layer.kind == RWKV6 else after
        scale = key.shape[1] ** -0.5 if layer.kind == GATED_LINEAR else 1
        return scale * np.einsum("hk,hkv->hv", query, read), after
    if layer.kind == DELTA_NET:
        state = state * np.exp(gate)[:, :, None]
        delta = rate * (value - np.einsum("hk,hkv->hv", key, state))
        query = query / np.sqrt(value.shape[1])
    else:
        rate = np.logaddexp(0, rate)
        weights = layer.weights[:, :, None] if layer.kind == MAMBA2 else layer.weights.transpose(0, 2, 1)
        state, delta = state * np.exp(rate[:, None] * weights), rate * value
    state = state + key[:, :, None] * delta[:, None]
    return np.einsum("hk,hkv->hv", query, state), state


def outputs(layer, parents):
    """For each row, which follows its parent. The parent of the first is -1."""
    (_, heads, values), keys = layer.value.shape, layer.key.shape[2]
    results, states = [], {-1: np.zeros((heads, keys, values))}
    for row, parent in enumerate(parents):
        result, states[row] = step(layer, states[parent], row)
        results.append(result)
    return np.array(results)
