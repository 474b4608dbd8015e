"""The whole controller on a fake model: sampled sequences must come as often as from the target alone."""

import itertools
from collections import ChainMap, Counter
from dataclasses import replace

import numpy as np
import pytest
from fakes import VOCAB, FakeEngine, FakeModel, close_logits, opposite_logits, true_logits
from scipy.stats import chisquare

from edgespec.decoding import verify
from edgespec.decoding.tree import Node
from edgespec.engine.request import Request
from edgespec.planner.allocator import Allocator
from edgespec.replies import Stats
from edgespec.sampling.sampler import to_distribution
from edgespec.settings import Sampling

LEVEL = 0.001  # a right sampler fails one seeded test in a thousand
TRIALS = 800
PROMPT = [0, 1, 2, 0, 1]
LENGTH = 3  # tokens compared
OPEN = Sampling(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, max_tokens=10)
SHAPED = Sampling(
    temperature=1.5, top_k=3, top_p=0.9, min_p=0.1, repeat_penalty=1.3, frequency_penalty=0.3, max_tokens=10
)


def under_way():
    """A reply's very first token is never drafted, and so would add cost and cells, but test nothing."""
    return Stats(rounds=1)


def chain(draft_logits, length, target=None):
    return FakeEngine(["draft"], length, draft_logits, target)


def run(engine, settings, coupled, stats=None, prompt=PROMPT, stop_after=None):
    engine.scheduler.run(request := engine.request(prompt, settings, coupled, stats, stop_after))
    return request.text[len(prompt) :]


def sequence_probs(settings):
    probs = {}
    for sequence in itertools.product(range(VOCAB), repeat=LENGTH):
        histories = [(*PROMPT, *sequence[:index]) for index in range(LENGTH)]
        steps = [to_distribution(true_logits(h), h, settings).prob(t) for h, t in zip(histories, sequence, strict=True)]
        probs[sequence] = np.prod(steps)
    return probs


def p_value(engine, settings, coupled):
    seen, totals = Counter(), Stats()
    for seed in range(TRIALS):
        counts = under_way()
        seen[tuple(run(engine, replace(settings, seed=seed), coupled, counts, stop_after=LENGTH))] += 1
        totals.drafted += counts.drafted
        totals.accepted += counts.accepted
    assert totals.accepted > TRIALS / 20
    return fit(seen, settings), totals


def fit(seen, settings):
    """The p-value of the chi-squared test. Sequences too rare for it share one cell."""
    probs = sequence_probs(settings)
    if any(probs[sequence] == 0 for sequence in seen):
        return 0.0
    common = [sequence for sequence in probs if probs[sequence] * TRIALS >= 5]
    cells = [[sequence] for sequence in common] + [[s for s in probs if probs[s] and s not in common]]
    observed, expected = (np.array([sum(table[s] for s in cell) for cell in cells if cell]) for table in (seen, probs))
    return chisquare(observed, expected * TRIALS).pvalue


@pytest.mark.parametrize("coupled", [False, True], ids=["rejection", "coupled"])
@pytest.mark.parametrize(
    ("draft_logits", "length", "settings"),
    [(opposite_logits, 2, OPEN), (close_logits, 2, SHAPED)],
    ids=["opposite", "truncated-and-penalised"],
)
def test_sampled_sequences_follow_the_target(draft_logits, length, settings, coupled):
    p, totals = p_value(chain(draft_logits, length), settings, coupled)
    assert p > LEVEL and totals.drafted - totals.accepted > TRIALS / 20


@pytest.mark.parametrize("coupled", [False, True], ids=["rejection", "coupled"])
@pytest.mark.parametrize(
    "samplers",
    [
        [{"repeat_last_n": 2, "repeat_penalty": 1.5}, {"top_n_sigma": 1.8}, {"xtc_probability": 0.4}],
        [{"dry_multiplier": 0.8, "dry_allowed_length": 1}, {"typical_p": 0.7}],
    ],
    ids=lambda samplers: ",".join(next(iter(fields)) for fields in samplers),
)
def test_sequences_follow_the_target_under_the_further_samplers(samplers, coupled):
    settings = replace(OPEN, **ChainMap(*samplers))
    p, totals = p_value(chain(close_logits, 2), settings, coupled)
    assert p > LEVEL and totals.drafted > totals.accepted
    for fields in samplers:  # none is hidden by the others
        without = replace(settings, **{name: getattr(OPEN, name) for name in fields})
        assert sequence_probs(without) != sequence_probs(settings)


ALL = ("draft", "lookup", "recycle", "lookahead")


@pytest.mark.parametrize(
    ("names", "coupled"), [*(((name,), False) for name in ALL), (ALL, False), (ALL, True)], ids=str
)
def test_planned_trees_of_every_drafter_follow_the_target(names, coupled):
    engine = FakeEngine(names)
    p, totals = p_value(engine, SHAPED if names == ALL else OPEN, coupled)
    assert p > LEVEL and totals.drafted - totals.accepted > TRIALS / 20 and engine.target.branches_scored > TRIALS / 20


@pytest.mark.parametrize("length", [2, None], ids=["chains", "trees"])
def test_requests_that_share_passes_follow_the_target_under_either_rule(length, monkeypatch):
    """The seeds only make the test repeatable, so they need not keep the rejection rule's requests apart."""
    monkeypatch.setattr(Request, "runs_alone", False)
    engine = FakeEngine(ALL if length is None else ["draft"], length, target=FakeModel(slots=4))
    requests = [engine.request(PROMPT, replace(OPEN, seed=n), n % 4 == 0, under_way(), LENGTH) for n in range(TRIALS)]
    for first in range(0, TRIALS, 20):
        engine.run_together(requests[first : first + 20])
    assert fit(Counter(tuple(request.text[len(PROMPT) :]) for request in requests), OPEN) > LEVEL
    assert sum(request.stats.accepted for request in requests) > TRIALS / 20
    assert np.mean(list(map(len, engine.target.passes))) > 3


def test_the_test_catches_a_planner_that_keeps_only_the_likelier_of_the_tokens_it_drew(monkeypatch):
    allocate = Allocator.allocate

    def allocate_and_prune(allocator, trees):
        allocate(allocator, trees)
        for node in trees[0].round.root.walk():
            node.children = [child for child in node.children if child.draft_probs.prob(child.token) > 0.4]

    monkeypatch.setattr(Allocator, "allocate", allocate_and_prune)
    assert p_value(FakeEngine(["draft"], draft_logits=close_logits), OPEN, coupled=False)[0] < LEVEL


def test_siblings_are_drawn_without_replacement():
    node, rng = Node(), np.random.default_rng(0)
    draft_probs = to_distribution(true_logits(()), (), OPEN)
    assert sorted(node.draw(draft_probs, "draft", rng).token for _ in range(VOCAB)) == list(range(VOCAB))
    assert node.draw(draft_probs, "draft", rng) is None


def test_the_test_catches_a_verifier_that_always_accepts(monkeypatch):
    monkeypatch.setattr(verify, "accepts", lambda *_: True)
    assert p_value(chain(opposite_logits, 2), OPEN, coupled=False)[0] < LEVEL


def test_the_test_catches_a_verifier_that_recovers_from_the_target_instead_of_the_residual(monkeypatch):
    monkeypatch.setattr(verify, "residual", lambda target_probs, _: target_probs)
    assert p_value(chain(opposite_logits, 2), OPEN, coupled=False)[0] < LEVEL


@pytest.mark.parametrize(
    "settings", [Sampling(temperature=0, presence_penalty=0.5), Sampling(seed=3), replace(SHAPED, seed=4)]
)
@pytest.mark.parametrize("length", [1, 3, 8, "planned"])
def test_greedy_and_seeded_text_equal_plain_decoding(settings, length):
    settings, counts = replace(settings, max_tokens=200), Stats()
    target = FakeModel(context_size=len(PROMPT) + 200)
    engine = FakeEngine(ALL, None, close_logits, target) if length == "planned" else chain(close_logits, length, target)
    assert run(engine, settings, True, counts) == run(chain(close_logits, 0), settings, True)
    assert 0 < counts.accepted < counts.drafted and counts.rounds + counts.accepted == 200


@pytest.mark.parametrize("stop_after", range(1, 15))
@pytest.mark.parametrize("planned", [False, True])
def test_stopping_in_the_middle_of_a_draft_and_going_on_equals_a_fresh_run(stop_after, planned):
    engine = FakeEngine(ALL, draft_logits=close_logits) if planned else chain(close_logits, 6)
    settings, (slot,) = Sampling(seed=1, max_tokens=30), engine.target.slots
    start = run(engine, settings, True, stop_after=stop_after)
    # An accepted branch is not in the cache until the next pass.
    assert slot.tokens == (PROMPT + start)[:-1][: len(slot.tokens) if planned else None]
    rest = run(engine, replace(settings, max_tokens=30 - stop_after), True, prompt=PROMPT + start)
    assert start + rest == run(chain(close_logits, 0), settings, True)


def test_an_error_in_a_round_leaves_only_committed_tokens_in_the_cache():
    target = FakeModel(lambda history: true_logits(history) * (np.nan if len(history) > 12 else 1))
    engine = chain(true_logits, 4, target)
    with pytest.raises(Exception, match="not finite"):
        engine.scheduler.run(request := engine.request(PROMPT, Sampling(temperature=0)))
    assert len(request.text) == 13 and target.slots[0].tokens == request.text[:-1]
