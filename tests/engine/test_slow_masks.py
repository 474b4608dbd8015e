"""A grammar whose masks take long holds up only its own reply."""

import threading

import pytest
from helpers import AUTO, PLAIN

from edgespec import Sampling
from edgespec.sampling.matcher import GrammarConstraint

LETTERS = Sampling(temperature=0, max_tokens=12, grammar="root ::= [a-z ]{40,}")
FREE = Sampling(temperature=0, max_tokens=20, ignore_eos=True)


@pytest.fixture
def gate(monkeypatch):
    """While it is closed, no mask comes after a reply's third token."""
    gate, allowed = threading.Event(), GrammarConstraint.allowed
    gate.reached, gate.timed_out = threading.Event(), False

    def slowly(constraint, reply):
        if len(reply) >= 3 and not gate.is_set():
            gate.reached.set()
            gate.timed_out |= not gate.wait(60)
        return allowed(constraint, reply)

    monkeypatch.setattr(GrammarConstraint, "allowed", slowly)
    gate.set()
    yield gate
    gate.set()


def in_background(work):
    results = []
    (thread := threading.Thread(target=lambda: results.append(work()))).start()
    return lambda: thread.join() or results[0]


@pytest.mark.parametrize("speculation", [PLAIN, AUTO], ids=["plain", "guessed"])
def test_another_reply_is_finished_while_a_mask_is_awaited(engine, tiny, kernels, gate, speculation):
    opened = engine(tiny(), always_plans=True)
    expected = [opened.generate("a b", sampling, PLAIN).tokens for sampling in (LETTERS, FREE)]
    gate.clear()
    slow = in_background(lambda: opened.generate("a b", LETTERS, speculation))
    assert gate.reached.wait(60)
    beside = opened.generate("a b", FREE, speculation)
    assert not gate.timed_out
    gate.set()
    assert [slow().tokens, beside.tokens] == expected and len(expected[0]) == 12


def test_a_reply_is_cancelled_at_once_but_its_vocabulary_outlives_the_mask(engine, tiny, kernels, gate):
    opened = engine(tiny(), parallel=2)
    gate.clear()
    stream = opened.stream("a b", LETTERS, PLAIN)
    reading = in_background(lambda: list(stream))
    assert gate.reached.wait(60)
    stream.cancel()
    assert len(reading()) <= 3 and not gate.timed_out
    closed = threading.Event()
    closing = in_background(lambda: opened.close() or closed.set())
    assert not closed.wait(0.1)
    gate.set()
    closing()
    assert closed.is_set()
