"""The agent's benchmark, apart from its times."""

import itertools
from contextlib import nullcontext

import pytest
from servers import serving

from edgespec.model import shared_length
from scripts.measure import agent
from scripts.measure.agent import Taken, Turn
from scripts.measure.agent_conversation import MESSAGES


def test_the_conversation_is_long_fits_the_context_and_only_grows(real):
    turns = agent.turns_of(MESSAGES, real("135m"))
    assert len(turns) >= 8 and len(turns[0].prompt) >= 6000 and min(turn.reply_length for turn in turns) > 10
    for turn, following in itertools.pairwise(turns):
        assert shared_length(list(turn.prompt), list(following.prompt)) == len(turn.prompt)


def test_a_server_does_the_work_that_is_asked_and_one_with_a_warm_cache_is_refused(tiny):
    turns = [Turn(list(range(5, 45)), 12), Turn(list(range(5, 70)), 7)]
    with serving(tiny()) as server:
        run = agent.replay("it", lambda: nullcontext(server.url), turns)
        assert [taken[2:] for taken in run] == [(40, 40, 12), (65, 25, 7)]
        with pytest.raises(SystemExit, match="turn 1 on it, its cache was not empty"):
            agent.replay("it", lambda: nullcontext(server.url), turns)


@pytest.mark.parametrize(
    ("counts", "problem"),
    [((41, 9, 12), "41 tokens, not 40"), ((40, 9, 11), "wrote 11 tokens"), ((40, 40, 12), "whole prompt again")],
)
def test_other_work_ends_the_benchmark(monkeypatch, counts, problem):
    answers = iter([Taken(1, 1, 40, 40, 12), Taken(1, 1, *counts)])
    monkeypatch.setattr(agent, "take", lambda *_: next(answers))
    with pytest.raises(SystemExit, match=f"turn 2 .*{problem}"):
        agent.replay("it", nullcontext, [Turn([1] * 40, 12)] * 2)
