"""The books of recurrent states: the walk through a tree, a log that runs short, and the way back to llama.cpp's."""

import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tiny_models import TOKENS

from edgespec.kernels.recurrent import LOG_ENTRIES, NONE, OWN, RecurrentLayers
from edgespec.llama.cache.logged_states import walk
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.placement import footprint, state_bytes
from edgespec.model import MAX_OUTPUTS, Branch, Feed, PassCancelledError
from scripts.standins import families
from scripts.standins.layers import Scan

TEXT = np.random.default_rng(0).integers(5, len(TOKENS), 200).tolist()
COPIES = 8  # that the kernels have room for


def trees():
    rng = np.random.default_rng(0)
    yield [(node - 1) // 2 for node in range(LOG_ENTRIES)]  # a binary one needs most copies
    yield [node - 1 - (node % 2 == 0 < node) for node in range(LOG_ENTRIES)]
    for reach in rng.integers(1, 30, 200):
        yield [int(rng.integers(max(-1, node - reach), node)) for node in range(rng.integers(1, LOG_ENTRIES))]


def test_a_walk_gives_each_node_its_parents_state_and_never_writes_the_texts_own():
    for parents in trees():
        copies, steps = {OWN: -1}, walk(parents)
        assert sorted(node for node, _, _ in steps) == list(range(len(parents)))
        for node, source, target in steps:
            assert copies[source] == parents[node]
            assert OWN < target <= COPIES if node in parents else target == NONE
            copies[target] = node


def test_a_log_that_runs_short_costs_idle_slots_their_rollback_and_nobody_a_bit(tiny, load, kernels):
    path = tiny("qwen3.5")
    plain, slots = load(path, kernels).feed(TEXT[:48], 48).copy(), load(path, kernels, slots=4).model.slots
    for slot in slots:
        slot.feed(TEXT[:40], 40)
    assert [slot.can_cut_to(20) for slot in slots].count(True) == LOG_ENTRIES // 40
    for slot in slots:
        assert_array_equal(slot.feed(TEXT[40:48], 8), plain[40:])


def test_ctrl_c_while_an_idle_slots_log_is_emptied_leaves_that_slot_whole(tiny, load, kernels, monkeypatch):
    idle, other, busy = load(path := tiny("qwen3.5"), kernels, slots=3).model.slots
    idle.feed(TEXT[:41], 41)
    other.feed(TEXT[:40], 40)
    replay = RecurrentLayers.replay
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RecurrentLayers, "replay", lambda *given: replay(*given) or signal.raise_signal(signal.SIGINT))
        busy.feed(TEXT[:40], 40)
    assert_array_equal(idle.feed(TEXT[41:42], 1), load(path, kernels).feed(TEXT[:42], 1))


def test_texts_go_on_unharmed_after_ctrl_c_in_a_pass_that_they_shared(tiny, load, kernels, monkeypatch):
    model = load(path := tiny("qwen3.5"), kernels, slots=2).model
    model.run([Feed(slot, TEXT[:20], 0) for slot in model.slots])
    feeds, decode = [Feed(slot, TEXT[20:23], 1) for slot in model.slots], model._decode
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model, "_decode", lambda *given: decode(*given) or signal.raise_signal(signal.SIGINT))
        model.run(feeds)
    expected = load(path, kernels).feed(TEXT[:23], 1)
    for slot, logits in zip(model.slots, model.run(feeds), strict=True):
        assert slot.tokens == TEXT[:23]
        assert_array_equal(logits, expected)


def test_a_drafts_guesses_of_several_passes_can_be_taken_back(tiny, load, kernels):
    slot = load(path := tiny("granite4-h"), kernels)
    slot.feed(TEXT[:20], 0)
    for guess in TEXT[100:110]:
        slot.model.run([Feed(slot, [guess], 1, committed=20)])
    slot.truncate(20)
    assert slot.tokens == TEXT[:20]
    assert_array_equal(slot.feed(TEXT[20:22], 1), load(path, kernels).feed(TEXT[:22], 1))


def test_guesses_past_the_whole_log_enter_the_state(tiny, load, kernels):
    slot = load(path := tiny("mamba2"), kernels)
    for start in range(0, 200, 100):
        last = slot.model.run([Feed(slot, TEXT[start : start + 100], 1, committed=0)])[0]
    assert_array_equal(last, load(path, kernels).feed(TEXT, 1))


def test_a_cancelled_pass_leaves_nothing_of_itself_in_a_state(tiny, load, kernels):
    slot, asked = load(path := tiny("qwen3.5"), kernels), iter(range(1000))
    slot.feed(TEXT[:30], 0)
    with pytest.raises(PassCancelledError):
        slot.model.run([Feed(slot, TEXT[100:160], 0)], lambda: next(asked) > 4)
    assert_array_equal(slot.feed(TEXT[30:40], 1), load(path, kernels).feed(TEXT[:40], 1))


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "granite4-h", "mamba"])
def test_the_memory_for_states_is_as_planned_whatever_the_guesses(tiny, load, kernels, family):
    model = load(path := tiny(family), kernels, slots=3).model
    model.run([Feed(slot, TEXT[:2], 2) for slot in model.slots])
    before = model.states.memory
    model.slots[0].feed(TEXT[:8], 8, [Branch(9, row // 4) for row in range(MAX_OUTPUTS // 2)])
    assert model.states.memory == before <= footprint(ModelFile(path), model.placement).cache
    assert 0 <= state_bytes(ModelFile(path)) - model.states.size(0) < 2**15


def test_a_layer_that_the_kernels_lack_runs_on_llama_cpps_with_a_notice(tiny, load, kernels):
    path = tiny(families.mamba2(2, 256, Scan(64, 2, 8, 32)))  # its heads are narrower than a vector
    slot = load(path, kernels, slots=4)
    assert len(slot.model.slots) == 1 and not slot.model.cache.can_fork
    assert len(slot.model.notices) == 1 and "recurrent layers" in slot.model.notices[0]
    stock = load(path, None)
    assert not stock.model.notices and not load(tiny("mamba2"), kernels).model.notices
    assert_allclose(slot.feed(TEXT[:20], 20), expected := stock.feed(TEXT[:20], 20), atol=0.2 * expected.std())
