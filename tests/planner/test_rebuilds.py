"""The price of changing a pass's shape. The clock is simulated, so nothing here is timed."""

import itertools

import llama_cpp
import numpy as np
import pytest
from test_planner import CODE, NOISE, POEM, VOCAB, measured_costs, recording

from edgespec.model import Branch, Feed
from edgespec.planner.cost_cache import CostCache
from edgespec.planner.costs import Curve
from edgespec.planner.experience import TARGET
from edgespec.planner.rebuilds import Rebuilds, shape_of
from scripts.planner.simulation import MACHINES, PASS, Simulation


def with_rebuilds(machine, cost, draft_size=0.11):
    """A change of shape takes `cost` of a model's pass over one token. Also returns the target's shapes."""
    simulation = Simulation(machine, VOCAB, draft_size)

    def charge(model, passes):
        run, shapes = model.run, [None]

        def charged(feeds, cancelled=None):
            shapes.append(shape_of(feeds))
            simulation.clock.spend(passes * (shapes[-1] != shapes[-2]))
            return run(feeds)

        model.run = charged
        return shapes

    charge(simulation.draft, cost * draft_size)
    return simulation, charge(simulation.target, cost)


def test_the_shape_tells_when_llama_cpp_builds_its_graph_again(tiny, load, kernels):
    model, rng, last, seen = load(tiny(), kernels, slots=2).model, np.random.default_rng(0), None, set()
    for _ in range(150):
        slot = model.slots[rng.integers(2)]
        slot.truncate(20)
        length = int(rng.integers(1, 3))
        outputs = int(rng.integers(1, length + 1))
        branches = [Branch(5 + n, int(rng.integers(outputs + n))) for n in range(3 - length)]
        before = llama_cpp.llama_perf_context(model.context).n_reused
        model.run(feeds := [Feed(slot, [5] * length, outputs, branches)])
        is_reused = llama_cpp.llama_perf_context(model.context).n_reused > before
        assert is_reused == (shape_of(feeds) == last)
        last = shape_of(feeds)
        seen.add(is_reused)
    assert seen == {True, False}


@pytest.mark.parametrize("cost", [0, 0.3])
def test_it_is_measured_for_each_model_and_kept_out_of_the_costs_of_widths(cost, monkeypatch):
    monkeypatch.setattr(Curve, "cheap_width", lambda *_: 0)  # padded steps never change their shape
    simulation, _ = with_rebuilds("knee", cost)
    simulation.run(recording((600, 0.7)))
    costs = simulation.experience.costs
    for measured in (costs[TARGET].rebuilds.seconds, costs["draft"].rebuilds.seconds / 0.11):
        assert cost - 0.08 < measured / PASS < cost + 0.04  # it errs low on purpose
    table = np.array(costs[TARGET].curve(100).table()[2:5]) / PASS
    assert table.mean() == pytest.approx(MACHINES["knee"](3), abs=0.08)


def test_a_planner_that_knows_it_changes_shape_less_often_and_is_faster(monkeypatch):
    def run():
        simulation, shapes = with_rebuilds("knee", 0.3)
        speed, _ = simulation.run(recording((300, POEM), (300, CODE), (300, POEM)))
        return speed, np.mean([a != b for a, b in itertools.pairwise(shapes)])

    speed, changes = run()
    monkeypatch.setattr(Rebuilds, "_learn", lambda *_: None)
    blind_speed, blind_changes = run()
    assert speed > blind_speed and changes < 0.6 * blind_changes


@pytest.mark.parametrize("machine", ["knee", "steep", "linear"])
@pytest.mark.parametrize("accuracy", [POEM, NOISE])
def test_where_guesses_do_not_pay_it_is_hardly_slower_than_plain_decoding(machine, accuracy):
    simulation, _ = with_rebuilds(machine, 0.1)
    assert np.mean([simulation.run(recording((256, accuracy), seed=seed))[0] for seed in range(2)]) >= 0.95


@pytest.mark.parametrize(("saved", "loaded"), [(0.001, 0.001), (-1.0, 0), (5.0, 0), (float("nan"), 0)])
def test_it_is_cached_unless_it_makes_no_sense(tmp_path, saved, loaded):
    costs, cache = measured_costs(), CostCache(tmp_path, "this")
    costs.rebuilds.seconds = saved
    cache.save(costs)
    assert cache.load().rebuilds.seconds == loaded and cache.load().curve(100)
