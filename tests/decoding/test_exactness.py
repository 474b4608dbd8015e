"""The whole controller on a fake model: sampled sequences must come as often as from the target alone."""

import itertools
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from fakes import VOCAB, FakeModel, close_logits, opposite_logits, true_logits
from scipy.stats import chisquare

from edgespec.decoding import verify
from edgespec.decoding.round import generate
from edgespec.decoding.tree import Node
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.lookahead import Lookahead
from edgespec.drafters.lookup import Lookup
from edgespec.drafters.recycle import Recycle
from edgespec.planner.adaptive import AutoPlanner
from edgespec.planner.allocator import Growth, Limits
from edgespec.planner.costs import MAX_WIDTH, Curve
from edgespec.planner.experience import TARGET, Experience
from edgespec.planner.fixed import ChainPlanner
from edgespec.replies import Stats
from edgespec.sampling.sampler import Sampler, to_distribution
from edgespec.settings import Sampling

LEVEL = 0.001  # a right sampler fails one seeded test in a thousand
TRIALS = 3000
PROMPT = [0, 1, 2, 0, 1]
LENGTH = 4  # tokens compared; the first is never drafted
OPEN = Sampling(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, max_tokens=16)
SHAPED = Sampling(
    temperature=1.5, top_k=3, top_p=0.9, min_p=0.1, repeat_penalty=1.3, frequency_penalty=0.3, max_tokens=16
)


def drafters(*names, draft_logits=opposite_logits):
    known = [DraftModel(FakeModel(draft_logits), VOCAB, size=0.01), Lookup(), Recycle(), Lookahead()]
    return [drafter for drafter in known if drafter.name in names]


def chain(draft_logits, length):
    return ChainPlanner(drafters("draft", draft_logits=draft_logits), length, lambda _: False)


class Planned:
    """The automatic planner, on a machine whose costs change with every round, so that its trees do too."""

    def __init__(self, *names, draft_logits=opposite_logits):
        self._rng, self._experience = np.random.default_rng(0), Experience()
        chosen = drafters(*names, draft_logits=draft_logits)
        self._planner = AutoPlanner(chosen, self._experience, Limits(lambda _: False), clock=lambda: 0.0)
        self.review = self._planner.review

    @property
    def drafters(self):
        return self._planner.drafters

    def plan(self, *arguments):
        slope = self._rng.choice([0, 0.03, 0.15])
        shape = {width: 1 + slope * (width - 1) for width in range(1, MAX_WIDTH + 1)}
        self._experience.costs[TARGET].curves[0] = Curve(1e9, shape)
        self._experience.forget_acceptance()
        return self._planner.plan(*arguments)


def run(planner, settings, coupled, counts=None, target=None, prompt=PROMPT):
    with closing(
        generate(target or FakeModel(), planner, prompt, Sampler(settings, coupled), counts or Stats())
    ) as tokens:
        yield from (token.id for token in tokens)


def sequence_probs(settings):
    probs = {}
    for sequence in itertools.product(range(VOCAB), repeat=LENGTH):
        histories = [(*PROMPT, *sequence[:index]) for index in range(LENGTH)]
        steps = [to_distribution(true_logits(h), h, settings).prob(t) for h, t in zip(histories, sequence, strict=True)]
        probs[sequence] = np.prod(steps)
    return probs


def p_value(planner, settings, coupled, target=None):
    """Of the chi-squared test. Sequences too rare for it share one cell."""
    seen, totals, target = Counter(), Stats(), target or FakeModel()
    for seed in range(TRIALS):
        counts = Stats()
        seen[tuple(itertools.islice(run(planner, replace(settings, seed=seed), coupled, counts, target), LENGTH))] += 1
        totals.drafted += counts.drafted
        totals.accepted += counts.accepted
    assert totals.accepted > TRIALS / 20
    probs = sequence_probs(settings)
    if any(probs[sequence] == 0 for sequence in seen):
        return 0.0, totals
    common = [sequence for sequence in probs if probs[sequence] * TRIALS >= 5]
    cells = [[sequence] for sequence in common] + [[s for s in probs if probs[s] and s not in common]]
    observed, expected = (np.array([sum(table[s] for s in cell) for cell in cells if cell]) for table in (seen, probs))
    return chisquare(observed, expected * TRIALS).pvalue, totals


@pytest.mark.parametrize("coupled", [False, True], ids=["rejection", "coupled"])
@pytest.mark.parametrize(
    ("draft_logits", "length", "settings"),
    [(opposite_logits, 2, OPEN), (close_logits, 2, SHAPED)],
    ids=["opposite", "truncated-and-penalised"],
)
def test_sampled_sequences_follow_the_target(draft_logits, length, settings, coupled):
    p, totals = p_value(chain(draft_logits, length), settings, coupled)
    assert p > LEVEL and totals.drafted - totals.accepted > TRIALS / 20


ALL = ("draft", "lookup", "recycle", "lookahead")


@pytest.mark.parametrize("coupled", [False, True], ids=["rejection", "coupled"])
@pytest.mark.parametrize("names", [*((name,) for name in ALL), ALL], ids=",".join)
def test_planned_trees_of_every_drafter_follow_the_target(names, coupled):
    target = FakeModel()
    p, totals = p_value(Planned(*names), SHAPED if names == ALL else OPEN, coupled, target)
    assert p > LEVEL and totals.drafted - totals.accepted > TRIALS / 20 and target.branches_scored > TRIALS / 20


def test_the_test_catches_a_planner_that_keeps_only_the_likelier_of_the_tokens_it_drew(monkeypatch):
    grow = Growth.grow

    def grow_and_prune(growth):
        root = grow(growth)
        for node in root.walk():
            node.children = [child for child in node.children if child.draft_probs.prob(child.token) > 0.4]
        return root

    monkeypatch.setattr(Growth, "grow", grow_and_prune)
    assert p_value(Planned("draft", draft_logits=close_logits), OPEN, coupled=False)[0] < LEVEL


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
    planner = Planned(*ALL, draft_logits=close_logits) if length == "planned" else chain(close_logits, length)
    drafted = list(run(planner, settings, True, counts, FakeModel(context_size=len(PROMPT) + 200)))
    assert drafted == list(run(chain(close_logits, 0), settings, True))
    assert 0 < counts.accepted < counts.drafted and counts.rounds + counts.accepted == 200


@pytest.mark.parametrize("stop_after", range(1, 15))
@pytest.mark.parametrize("planned", [False, True])
def test_stopping_in_the_middle_of_a_draft_and_going_on_equals_a_fresh_run(stop_after, planned):
    planner = Planned(*ALL, draft_logits=close_logits) if planned else chain(close_logits, 6)
    settings, target = Sampling(seed=1, max_tokens=30), FakeModel()
    tokens = run(planner, settings, True, target=target)
    start = list(itertools.islice(tokens, stop_after))
    tokens.close()
    # An accepted branch is not in the cache until the next pass.
    assert target.tokens == (PROMPT + start)[:-1][: len(target.tokens) if planned else None]
    rest = run(planner, replace(settings, max_tokens=30 - stop_after), True, target=target, prompt=PROMPT + start)
    assert start + list(rest) == list(run(chain(close_logits, 0), settings, True))


def test_an_error_in_a_round_leaves_only_committed_tokens_in_the_cache():
    target, seen = FakeModel(lambda history: true_logits(history) * (np.nan if len(history) > 12 else 1)), []
    with pytest.raises(Exception, match="not finite"):
        for token in run(chain(true_logits, 4), Sampling(temperature=0), True, target=target):
            seen.append(token)
    assert seen and target.tokens == (PROMPT + seen)[:-1]
