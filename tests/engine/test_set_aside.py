"""A reply that loses its model's only slot goes on from its saved state, since reading again could round otherwise."""

import itertools

import pytest
from helpers import PLAIN, ask

from edgespec import Sampling, Speculation
from edgespec.engine.stream import whole_reply
from edgespec.machine import memory

PROMPT = list(range(5, 155))
SAMPLING = Sampling(temperature=0, max_tokens=40, ignore_eos=True, logprobs=0)
INTERRUPTIONS = {
    "another reply": lambda engine: ask(engine, [7] * 20, PLAIN, max_tokens=2),
    "forget": lambda engine: engine.forget(),
    "time_passes": lambda engine: engine.time_passes(1),
}


def widths_of_passes(engine, monkeypatch):
    widths, run = [], engine.models.target.run
    monkeypatch.setattr(engine.models.target, "run", lambda *a: widths.append(a[0][0].width) or run(*a))
    return widths


def begun(engine, speculation=PLAIN):
    stream = engine.stream(PROMPT, SAMPLING, speculation)
    list(itertools.islice(stream, 5))
    return stream


@pytest.mark.parametrize(
    ("family", "kernels"), [("llama", "stock"), ("gemma3", "stock"), ("qwen35", "auto"), ("recurrent", "auto")]
)
def test_it_reads_nothing_again_and_has_the_same_logits(tiny, engine, monkeypatch, family, kernels):
    model = engine(tiny(family, layers=3), kernels=kernels, threads=1)
    expected, widths = model.generate(PROMPT, SAMPLING, PLAIN).logprobs, widths_of_passes(model, monkeypatch)
    for name, interrupt in INTERRUPTIONS.items():
        model.forget()
        stream = begun(model)
        interrupt(model)
        widths.clear()
        assert whole_reply(stream).logprobs == expected, name
        assert set(widths) == {1}, name


def test_the_saved_state_has_no_rejected_guesses(tiny, engine, monkeypatch):
    model = engine(tiny("qwen35", layers=3), tiny(seed=1), threads=1)
    speculation = Speculation(draft_length=3)
    expected, widths = model.generate(PROMPT, SAMPLING, speculation).logprobs, widths_of_passes(model, monkeypatch)
    model.forget()
    stream = begun(model, speculation)
    model.forget()
    widths.clear()
    assert whole_reply(stream).logprobs == expected and max(widths) <= 4
    assert stream.reply.stats.accepted < stream.reply.stats.drafted


def test_without_memory_for_the_copy_it_is_read_again_with_a_notice(tiny, engine, notices, monkeypatch):
    model = engine(tiny(), kernels="stock", threads=1)
    stream = begun(model)
    monkeypatch.setattr(memory, "available", lambda: 1000)
    model.forget()
    assert len(whole_reply(stream).tokens) == 40 and ["read again" in notice for notice in notices] == [True]


def test_the_copy_is_freed_with_its_stream(tiny, engine):
    model = engine(tiny(), threads=1, parallel=1)
    stream = begun(model)
    model.forget()
    assert model.scheduler.admission.saved
    stream.cancel()
    ask(model, [7], PLAIN, max_tokens=1)
    assert not model.scheduler.admission.saved
