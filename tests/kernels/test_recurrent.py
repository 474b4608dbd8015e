"""The recurrent layers of every instruction set against the reference, and against themselves in other passes."""

from dataclasses import replace

import kernel_driver
import numpy as np
import pytest
import recurrent_reference as reference
from numpy.testing import assert_allclose, assert_array_equal
from recurrent_reference import CONVOLUTION, DELAY, DELTA_NET, GATED_LINEAR, MAMBA, MAMBA2, RWKV6, RWKV7

from edgespec.kernels.recurrent import NONE, OWN, Step
from edgespec.llama.cache.logged_states import walk

driver = kernel_driver.driver

HEADS, ROWS = 3, 24
# The kind, the keys, the values, and whether each key has a decay of its own.
SHAPES = {
    "convolution of 4": (CONVOLUTION, 3, 256, False),
    "convolution of 2": (CONVOLUTION, 1, 48, False),
    "delta net": (DELTA_NET, 128, 128, False),
    "delta net with a decay for each key": (DELTA_NET, 48, 48, True),
    "mamba-2": (MAMBA2, 128, 80, False),
    "mamba-2 with a decay for each key": (MAMBA2, 16, 16, True),
    "mamba": (MAMBA, 16, 112, True),
    "delay of 1": (DELAY, 1, 256, False),
    "delay of 3": (DELAY, 3, 48, False),
    "gated linear attention": (GATED_LINEAR, 48, 48, True),
    "rwkv-6": (RWKV6, 64, 64, True),
    "rwkv-7": (RWKV7, 80, 80, True),
}


@pytest.fixture(params=SHAPES)
def layer(request):
    kind, keys, values, decays_by_key = SHAPES[request.param]
    rng, decays = np.random.default_rng(0), keys if decays_by_key else 1

    def draw(*shape):
        return rng.standard_normal(shape, np.float32)

    query, key, probe = (draw(ROWS, HEADS, keys) / np.float32(np.sqrt(keys)) for _ in range(3))
    gate, rate = -np.abs(draw(ROWS, HEADS, decays)) / 8, draw(ROWS, HEADS, values if kind == MAMBA else 1)
    if kind == DELTA_NET:
        rate = 1 / (1 + np.exp(rate))
        gate[5] = -200  # it forgets everything
    elif kind in (GATED_LINEAR, RWKV6, RWKV7):
        gate, rate = np.exp(gate), -probe / 2
    else:
        rate[5] = 100  # past the range of an exponential
    shape = {CONVOLUTION: (values, keys + 1), MAMBA: (values, keys)}.get(kind, (decays,))
    weights = draw(HEADS, *shape) if kind == CONVOLUTION else -np.abs(draw(HEADS, *shape)) / 8
    return reference.Layer(kind, weights, query, key, draw(ROWS, HEADS, values), gate, rate, probe)


def direct(rows):
    return [Step(row, NONE, OWN, OWN) for row in rows]


def replayed(rows):
    return [Step(NONE, row, OWN, OWN) for row in rows]


def test_a_text_agrees_with_the_reference(driver, layer):
    expected = reference.outputs(layer, range(-1, ROWS - 1))
    assert_allclose(driver.recur(layer, [direct(range(ROWS))], threads=2), expected, atol=2e-6 * np.abs(expected).max())


def test_each_node_of_a_tree_has_the_bits_of_its_own_text(driver, layer):
    rng, start = np.random.default_rng(1), 6
    parents = [int(rng.integers(max(-1, node - 4), node)) for node in range(ROWS - start)]
    tree = [Step(start + node, node, source, target) for node, source, target in walk(parents)]
    assert max(step.target for step in tree) > 1
    together = driver.recur(layer, [direct(range(start)), tree], threads=3)
    for leaf in set(range(len(parents))) - set(parents):
        way = [leaf]
        while parents[way[0]] >= 0:
            way.insert(0, parents[way[0]])
        rows = [*range(start), *(start + node for node in way)]
        assert_array_equal(together[rows], driver.recur(layer, [direct([row]) for row in rows])[rows])


@pytest.mark.parametrize("in_a_pass", [True, False])
def test_replaying_the_kept_guesses_gives_the_bits_of_reading_them(driver, layer, in_a_pass):
    guesses = [Step(row, row, 1 if row > 4 else OWN, 1) for row in range(4, 12)]
    rest = direct(range(12, ROWS))
    plain = driver.recur(layer, [direct(range(9)) + rest])[12:]

    def after(kept):
        passes = [replayed(kept) + rest] if in_a_pass else [replayed(kept), rest]
        return driver.recur(layer, [direct(range(4)) + guesses, *passes], threads=2)[12:]

    assert_array_equal(after(range(4, 9)), plain)
    assert not np.array_equal(after(range(4, 10)), plain)


def test_heads_do_not_affect_each_other(driver, layer):
    other = replace(layer, value=layer.value * np.float32([1, np.nan, 1])[:, None])
    first, second = (driver.recur(one, [direct(range(ROWS))])[:, ::2] for one in (layer, other))
    assert_array_equal(first, second)
