"""A wider pass of a mixture of experts reads more weights."""

import functools

import numpy as np
import pytest
from test_planner import CODE, POEM, VOCAB, recording

from edgespec.llama.files.header import Header
from edgespec.planner.costs import DENSE, Costs, prior_of
from edgespec.planner.experience import TARGET
from edgespec.store import drafts
from scripts.planner.simulation import MACHINES, Simulation

EXPERT = 3 * 256 * 512 * 34 // 32  # bytes, in one layer


def read(width, overlap=0.0):
    """Of a model whose tokens each wake one expert in 16. Neighbours may agree on them more often than by chance."""
    return 0.3 + 0.7 * 16 * (1 - (15 / 16) ** (1 + (width - 1) * (1 - overlap)))


def costs_after(prior, widths):
    costs = Costs(prior)
    for width in widths * 2:
        costs.record(width, 100, read(width))
    return costs.curve(100)


def test_the_weights_that_a_pass_reads_follow_from_the_numbers_of_experts(tiny):
    dense, mixture = Header(tiny()), Header(tiny("experts"))  # two layers, with two of four experts for each token
    assert dense.size_read() == dense.size_read(8) == dense.size
    asleep = [(mixture.size - mixture.size_read(tokens)) / (2 * EXPERT) for tokens in (1, 2, 3)]
    assert asleep == pytest.approx([2, 1, 0.5]) and prior_of(dense.size_read) == list(DENSE)


def test_untried_widths_follow_the_experts_that_wake():
    assert costs_after(DENSE, [1]).seconds(2) < 1.05 < 1.4 < costs_after(prior_of(read), [1]).seconds(2) < read(2)
    between, below = costs_after(prior_of(read), [1, 32]).seconds(12), costs_after(prior_of(read), [8]).seconds(1)
    assert (between, below) == pytest.approx((read(12), 1), rel=0.05)


@pytest.mark.parametrize(("overlap", "accuracy", "least"), [(0, POEM, 0.97), (0, CODE, 1.0), (0.9, CODE, 1.8)])
def test_the_planner_finds_out_how_far_tokens_share_their_experts(monkeypatch, overlap, accuracy, least):
    monkeypatch.setitem(MACHINES, "experts", functools.partial(read, overlap=overlap))
    simulation = Simulation("experts", VOCAB, draft_size=0.05)
    simulation.experience.costs[TARGET] = Costs(prior_of(read))
    assert simulation.run(recording((300, accuracy)))[0] > least


def test_an_engine_has_the_prior_and_counts_only_active_experts_in_a_drafts_size(tiny, engine):
    target, draft = tiny("experts", metadata={"expert_used_count": 1}), tiny(layers=1)
    models = engine(target, draft).models
    active = target.stat().st_size - 2 * 3 * EXPERT
    assert models.speculator.drafters["draft"].size == pytest.approx(draft.stat().st_size / active)
    priors = [models.planner.experience.costs[name].prior for name in (TARGET, "draft")]
    assert priors[0][2] == pytest.approx(DENSE[2] + 2 * 0.75 * EXPERT / active) and list(priors[1]) == list(DENSE)


def test_a_draft_that_is_small_only_beside_all_the_experts_is_not_chosen(tiny, user_home):
    draft = tiny(layers=4)
    few, every = (Header(tiny("experts", layers=4, metadata={"expert_used_count": used})) for used in (1, 4))
    assert [[path for _, path in drafts.candidates(target)] for target in (few, every)] == [[], [draft]]


def test_timed_passes_do_not_repeat_one_token(tiny, engine, monkeypatch):
    opened, timed = engine(tiny("experts"), threads=1), []
    run = opened.models.target.run
    monkeypatch.setattr(opened.models.target, "run", lambda feeds: timed.append(feeds[0]) or run(feeds))
    opened.time_passes(4)
    assert np.mean([len(set(feed.tokens)) for feed in timed if feed.outputs == 4]) > 3.5
