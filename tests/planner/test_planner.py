"""The planner's speed on simulated machines. The clock is simulated too, so nothing here is timed."""

import json

import numpy as np
import pytest
from helpers import ask

from edgespec.drafters.base import Guesses
from edgespec.planner.acceptance import Calibration
from edgespec.planner.allocator import Allocator
from edgespec.planner.cost_cache import CostCache
from edgespec.planner.costs import Costs
from edgespec.planner.experience import TARGET
from scripts.planner.simulation import MACHINES, Recording, Simulation

VOCAB = 2000
CODE, POEM, NOISE = 0.9, 0.5, 0.0  # how often the draft is right


def recording(*parts, seed=0, prompt_length=60):
    """Random text in parts, each with its length and the draft's accuracy. The draft is surer when it is right."""
    rng = np.random.default_rng(seed)
    target, draft = [], []
    for length, accuracy in parts:
        for _ in range(length):
            token, *others = (int(token) for token in rng.choice(np.arange(8, VOCAB), 8, replace=False))
            is_right = rng.random() < accuracy
            guesses = [token, *others] if is_right else others
            target.append(list(zip([token, *others[4:]], [3.0, 0, 0, 0], strict=True)))
            draft.append([(guesses[0], rng.exponential(3 if is_right else 1) + 0.1), *((g, 0.0) for g in guesses[1:6])])
    return Recording("random", rng.integers(8, VOCAB, prompt_length).tolist(), target, draft)


def widths_between(simulation, start, end):
    return [width for length, width in simulation.target.passes if start <= length < end]


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("draft_size", "accuracy"), [(0, NOISE), (0.1, CODE), (0.1, POEM), (0.1, NOISE)])
def test_never_slower_than_plain_decoding(machine, accuracy, draft_size):
    simulation = Simulation(machine, VOCAB, draft_size)
    speedups = [simulation.run(recording((256, accuracy), seed=seed))[0] for seed in range(3)]
    assert np.mean(speedups) >= 0.97


def test_where_planning_costs_more_than_it_gains_only_rounds_with_a_sure_guess_are_planned(monkeypatch):
    simulation, allocate = Simulation("knee", VOCAB, draft_size=0), Allocator.allocate

    def slow(allocator, trees):
        simulation.clock.spend(0.2)
        allocate(allocator, trees)

    monkeypatch.setattr(Allocator, "allocate", slow)
    noise = recording((256, NOISE))
    assert [simulation.run(noise)[0] for _ in range(2)][1] > 0.985
    copied = Recording("copy", noise.text, noise.target[20:], noise.draft[20:])
    assert simulation.run(copied)[0] > 2.5


@pytest.mark.parametrize("machine", ["flat", "knee", "staircase"])
def test_it_is_about_as_fast_as_the_best_fixed_length_or_faster(machine):
    text = recording((250, CODE), (250, POEM))
    best_fixed = max(Simulation(machine, VOCAB).run(text, length)[0] for length in (2, 3, 5, 7))
    assert Simulation(machine, VOCAB).run(text)[0] > 0.97 * best_fixed > 1.3


@pytest.mark.parametrize("draft_size", [1.0, 4.0])
def test_a_draft_as_large_as_the_target_is_ruled_out_without_a_probe(draft_size):
    simulation = Simulation("flat", VOCAB, draft_size)
    speedup, counts = simulation.run(recording((200, 1.0)))
    assert simulation.draft.passes == [] and speedup >= 0.97 and counts.accepted < 5


def test_where_cost_is_linear_in_width_the_statistics_claim_no_gain():
    _, counts = Simulation("linear", VOCAB).run(recording((300, CODE)))
    assert counts.accepted < 10


def test_a_staircase_is_filled_up_to_a_step():
    simulation = Simulation("staircase", VOCAB)
    simulation.run(recording((600, 0.75)))
    widths = np.bincount(widths_between(simulation, 200, 660), minlength=9)
    assert widths[4] > 5 * widths[5]


def test_it_backs_off_when_the_text_turns_unpredictable_and_then_comes_back():
    simulation = Simulation("knee", VOCAB, draft_size=0.2)
    simulation.run(recording((200, CODE), (200, NOISE), (200, CODE)))
    steps = np.bincount([length // 100 for length, _ in simulation.draft.passes], minlength=7)
    speeds = [100 / (simulation.times[start + 100] - simulation.times[start]) for start in (99, 299, 499)]
    assert speeds[0] > 1.4 and speeds[1] > 0.93 and speeds[2] > 1.4 and steps[3] < steps[1] / 2


@pytest.mark.parametrize("model", ["target", "draft"])
@pytest.mark.parametrize("stalled_pass", range(6))
def test_one_stall_while_costs_are_first_learned_does_not_end_speculation(model, stalled_pass, monkeypatch):
    simulation = Simulation("knee", VOCAB)
    replayed = getattr(simulation, model)
    run = replayed.run

    def stalling(*arguments, **options):
        simulation.clock.now += 0.4 * (len(replayed.passes) == stalled_pass)
        return run(*arguments, **options)

    monkeypatch.setattr(replayed, "run", stalling)
    assert simulation.run(recording((200, CODE)))[0] > 1.6


def test_a_slow_first_read_of_a_prompt_does_not_keep_the_draft_from_later_ones(monkeypatch):
    simulation = Simulation("knee", VOCAB)
    run = simulation.draft.run

    def cold_at_first(*arguments):
        simulation.clock.now += 0.5 * (not simulation.draft.passes)
        return run(*arguments)

    monkeypatch.setattr(simulation.draft, "run", cold_at_first)
    simulation.run(recording((10, CODE), prompt_length=40))
    assert simulation.draft.passes and simulation.run(recording((128, CODE), prompt_length=300))[0] > 1.4


def test_the_first_token_does_not_wait_for_the_draft():
    simulation = Simulation("knee", VOCAB)
    for seed in range(2):  # the second time, costs are known
        started = simulation.clock.exact
        simulation.run(recording((50, CODE), seed=seed))
        assert simulation.times[0] - started == pytest.approx(MACHINES["knee"](60))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("requests", [2, 4, 12])
def test_requests_that_share_passes_are_never_slower_than_with_one_token_each(machine, requests):
    texts = [recording((120, (CODE, POEM)[seed % 2]), seed=seed, prompt_length=20) for seed in range(requests)]
    planned, plain = (Simulation(machine, VOCAB).run_together(texts, length)[0] for length in (None, 0))
    assert planned >= (1.2 if machine == "flat" and requests < 12 else 0.96) * plain


def test_the_width_goes_to_the_requests_with_the_likeliest_guesses_and_the_drafts_steps_are_shared():
    simulation = Simulation("flat", VOCAB)
    texts = [recording((200, accuracy), seed=seed) for seed, accuracy in enumerate([0.95, 0.95, 0.3, 0.3])]
    _, stats = simulation.run_together(texts)
    widths = [one.drafted / one.rounds for one in stats]
    assert min(one.accepted / one.rounds for one in stats[:2]) > 1.5 and min(widths[:2]) > max(widths[2:])
    assert np.mean([width for _, width in simulation.draft.passes if width < 16]) > 2


def test_chances_are_calibrated_for_each_drafter():
    rng, calibration = np.random.default_rng(0), Calibration()
    offer = Guesses((1,), (0.6,))
    for _ in range(1500):
        for name, accuracy in [("boaster", 0.1), ("modest", 0.9)]:
            calibration.learn(calibration.merge({name: offer}), int(rng.random() < accuracy))
    chances = [calibration.merge({name: offer})[0].chance for name in ("boaster", "modest", "new")]
    assert chances == pytest.approx([0.1, 0.9, 0.6], abs=0.07)


def measured_costs():
    costs = Costs()
    for _ in range(10):
        for width, seconds in [(1, 0.03), (4, 0.04)]:
            costs.record(width, 100, seconds)
    return costs


def test_costs_are_kept_apart_by_context_and_survive_an_outlier():
    costs = measured_costs()
    costs.record(4, 100, 5.0)
    for _ in range(40):
        for width, seconds in [(1, 0.06), (4, 0.12)]:
            costs.record(width, 3000, seconds)
    ratios = [costs.curve(context).seconds(4) / costs.curve(context).seconds(1) for context in (100, 3000)]
    assert ratios == pytest.approx([4 / 3, 2], rel=0.1)


def test_costs_are_cached_for_one_identity(tmp_path):
    CostCache(tmp_path, "this").save(measured_costs())
    assert CostCache(tmp_path, "this").load().curve(100).table()[1:5:3] == pytest.approx([0.03, 0.04])
    assert CostCache(tmp_path, "that").load().curve(100) is None


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\xfe",
        b"[]",
        b'{"version": 2, "seconds": {"0": {"1": 1}}}',
        *(
            b'{"version": 1, "seconds": {"0": %s}}' % bad
            for bad in (b"{}", b"7", b'{"1": -1}', b'{"1": NaN}', b'{"0": 1}')
        ),
    ],
)
def test_a_damaged_cost_cache_is_measured_again(tmp_path, content):
    cache = CostCache(tmp_path, "this")
    cache.save(measured_costs())
    next(tmp_path.glob("*.json")).write_bytes(content)
    assert cache.load().curves == {}


def test_costs_are_learned_for_each_file_and_setting_and_no_text_is_stored(tiny, engine, home):
    first, second = tiny(), tiny(seed=1)
    used = engine(first)
    ask(used, "a secret", max_tokens=20)
    used.close()
    loaded = [engine(first), engine(second), engine(first, threads=3), engine(first, cache_type="q8_0")]
    assert [bool(one.models.planner.experience.costs[TARGET].curves) for one in loaded] == [True, False, False, False]
    (file,) = (path for path in home.rglob("*") if path.is_file())
    assert set(json.loads(file.read_text())) == {"version", "seconds", "rebuild"}
