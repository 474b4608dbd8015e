"""Several requests in each pass: on a fake model, on tiny real ones, and on SmolLM2."""

import random
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from fakes import VOCAB, FakeEngine, FakeModel, close_logits
from helpers import AUTO, EIGHT, PLAIN, OpenEngine, ask
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import TOKENS, write_eagle

from edgespec import EdgespecError, Sampling, Speculation
from edgespec.cli.bench_runs import read_prompts
from edgespec.engine import prefill
from edgespec.engine.stream import Multiplexer
from edgespec.model import shared_length

ALL = ("draft", "lookup", "recycle", "lookahead")
GREEDY = Sampling(temperature=0, max_tokens=30)
NO_END = dict.fromkeys(range(5), -100)


def random_prompt(rng, earlier, longest, tokens):
    """Half of them begin like an earlier one."""
    start = rng.choice(earlier)[: rng.randrange(longest)] if earlier and rng.random() < 0.5 else []
    return (start + rng.choices(tokens, k=rng.randint(1, longest)))[:longest]


@settings(derandomize=True, database=None, deadline=None, max_examples=10)
@given(st.integers(0, 2**32), st.integers(1, 8), st.sampled_from([None, 0, 3, 32]))
def test_each_request_gets_its_lone_tokens_whatever_arrives_leaves_or_is_preempted(seed, slots, length):
    rng, requests = random.Random(seed), []
    engine = FakeEngine(ALL, length, close_logits, FakeModel(context_size=180, slots=slots))
    while len(requests) < 8 or not all(request.is_over for request, _ in requests):
        if len(requests) < 8 and rng.random() < 0.3:
            prompt = random_prompt(rng, [prompt for _, prompt in requests], 140, range(VOCAB))
            sampling = Sampling(temperature=rng.choice([0, 1]), seed=rng.randrange(3), max_tokens=rng.randint(1, 50))
            requests.append((engine.request(prompt, sampling), prompt))
            engine.scheduler.add(requests[-1][0])
        if requests and rng.random() < 0.02:
            rng.choice(requests)[0].is_cancelled = True
        engine.scheduler.step()
    for request, prompt in requests:
        alone = FakeEngine(target=FakeModel(context_size=180))
        alone.scheduler.run(expected := alone.request(prompt, request.sampler.settings))
        assert not request.error
        assert request.text == expected.text[: len(request.text) if request.is_cancelled else None]


def run_with_random_arrivals(engine, prompts, rng, longest_reply, logit_bias):
    """Returns each prompt with its sampling and its reply. Some are cancelled on the way."""
    waiting, started = list(prompts), []
    with Multiplexer() as reader:
        while waiting or reader.streams:
            if waiting and rng.random() < 0.4:
                sampling = Sampling(
                    temperature=rng.choice([0, 0.8]),
                    seed=rng.randrange(100),
                    max_tokens=rng.randint(longest_reply // 3, longest_reply),
                    logit_bias=logit_bias,
                    logprobs=0,
                )
                way = rng.choice([AUTO, AUTO, Speculation(draft_length=3), PLAIN])
                reader.add(stream := engine.stream(prompt := waiting.pop(), sampling, way), None)
                started.append((prompt, sampling, stream.reply))
            if reader.streams and rng.random() < 0.01:
                rng.choice(list(reader.streams)).cancel()
            assert [update.error for _, update in reader.step() if update.error] == []
    return started


def run_until_one_is_preempted(engine, *arguments):
    """Whether one is depends on how many guesses the planner finds worth their time."""
    for _ in range(10):
        started = run_with_random_arrivals(engine, *arguments)
        if engine.scheduler.activity().preemptions:
            return started
    pytest.fail("no request was preempted")


def check_against_lone_runs(engine, started):
    for prompt, sampling, reply in started:
        engine.forget()
        alone = engine.generate(prompt, sampling, PLAIN)
        # Equal log-probabilities show that the logits were the same to the bit.
        assert reply.logprobs == alone.logprobs[: None if reply.finish_reason else len(reply.tokens)]
    assert sum(reply.stats.accepted for _, _, reply in started) > 0


@pytest.fixture
def small_cache(monkeypatch):
    """It holds one context and no more."""
    monkeypatch.setattr("edgespec.engine.loading.memory_plan.CELLS_PER_REQUEST", 0)


@pytest.mark.parametrize(
    ("family", "draft", "loading"),
    [
        ("llama", "llama", {}),
        ("llama", "llama", {"cache_type": "q8_0", "saved_cache_bytes": 1 << 28}),
        ("gemma3", "gemma3", {}),
        ("experts", "experts", {}),
        ("gemma2", "hybrid", {"saved_cache_bytes": 1 << 28}),
        ("qwen3", "eagle", {"saved_cache_bytes": 1 << 28}),
    ],
)
def test_the_same_inside_llama_cpp(tiny, engine, kernels, small_cache, tmp_path, family, draft, loading):
    draft = write_eagle(tmp_path / "head.gguf") if draft == "eagle" else tiny(draft, layers=4)
    models = engine(tiny(family), draft, context_size=256, parallel=5, always_plans=True, **loading)
    rng, prompts = random.Random(family + str(loading)), []
    for _ in range(14):
        prompts.append(random_prompt(rng, prompts, 120, range(5, len(TOKENS))))
    few = NO_END | dict.fromkeys(range(261, 265), 100)  # random models agree only among few tokens
    started = run_until_one_is_preempted(models, prompts, rng, 80, few)
    assert models.parallel == 5
    check_against_lone_runs(models, started)


def test_the_same_on_the_real_pair(real, kernels, small_cache):
    with OpenEngine(real("360m"), real("135m"), context_size=256, parallel=6) as engine:
        prompts = [engine.encode(prompt.messages) for prompt in read_prompts(None) if len(str(prompt)) < 400]
        started = run_until_one_is_preempted(engine, prompts[:6], random.Random(0), 70, {})
        check_against_lone_runs(engine, started)


def tokens_read(model):
    return sum(len(feed.tokens) for feeds in model.passes for feed in feeds)


def test_requests_that_arrive_together_read_their_common_prefix_once():
    engine, prefix = FakeEngine(target=FakeModel(slots=4)), [1, 2] * 200
    engine.run_together([engine.request([*prefix, n, n, n], replace(GREEDY, max_tokens=10)) for n in range(4)])
    assert tokens_read(engine.target) <= 400 + 4 * (3 + 9) and max(map(len, engine.target.passes)) == 4


def test_a_long_prompt_is_read_in_pieces_and_every_pass_gives_the_others_a_token(monkeypatch):
    now, target = [0.0], FakeModel(context_size=5000, slots=3)
    engine, run, pauses = FakeEngine(target=target), target.run, []

    def slow_run(feeds, cancelled=None):
        pauses.append(0.05 + sum(feed.width * (0.01 + 1e-5 * len(feed.slot.tokens)) for feed in feeds))
        now[0] += pauses[-1]
        return run(feeds)

    monkeypatch.setattr(target, "run", slow_run)
    monkeypatch.setattr(engine.scheduler, "_clock", lambda: now[0])
    engine.scheduler.add(streaming := engine.request([0], replace(GREEDY, max_tokens=900)))
    engine.scheduler.step()
    engine.scheduler.add(long := engine.request([1] * 4000, GREEDY))
    while len(pauses) < 50:
        engine.scheduler.step()
    engine.scheduler.run(engine.request([2] * 20, replace(GREEDY, max_tokens=1)))
    assert len(pauses) < 55  # a short prompt does not wait for the long one
    while not long.stats.rounds:
        engine.scheduler.step()
    assert streaming.stats.rounds == len(pauses) and max(pauses) < 2 * prefill.PAUSE < 3 * np.median(pauses)


def test_a_lone_request_may_use_the_whole_context_and_others_wait_for_it():
    engine = FakeEngine(ALL, target=FakeModel(context_size=200, slots=4))
    requests = [engine.request([n] * 150, Sampling(temperature=0)) for n in range(3)]
    engine.run_together(requests)
    assert [(len(request.text), request.finish_reason) for request in requests] == [(200, "length")] * 3


def test_a_seed_under_the_rejection_rule_gives_its_lone_text_beside_others():
    def texts(others):
        engine = FakeEngine(["draft"], 32, close_logits, FakeModel(slots=4))
        request = engine.request([0, 1], Sampling(seed=1, max_tokens=100), coupled=False)
        engine.run_together([*(engine.request([2, n], GREEDY) for n in range(others)), request])
        return request.text

    assert texts(3) == texts(0)


def test_a_failing_drafter_grammar_or_callback_harms_no_other_request(tiny, engine, kernels):
    models, sampling = engine(tiny(), parallel=8), replace(GREEDY, logit_bias=NO_END)
    streams = {
        "good": models.stream("hi", sampling, EIGHT),
        "drafter": models.stream("hi", sampling, Speculation(drafter=lambda _: 1 / 0, draft_length=2)),
        "grammar": models.stream("hi", replace(sampling, grammar='root ::= "a" loop\nloop ::= loop "b"')),
        "callback": models.stream([5] * 300, sampling, on_reading=lambda *_: [][0]),
    }
    errors = {}
    with Multiplexer() as reader:
        for name, stream in streams.items():
            reader.add(stream, name)
        while reader.streams:
            errors |= {name: update.error for name, update in reader.step()}
    kinds = {"good": type(None), "drafter": ZeroDivisionError, "grammar": EdgespecError, "callback": IndexError}
    assert all(isinstance(errors[name], kind) for name, kind in kinds.items()), errors
    assert streams["good"].reply.tokens == models.generate("hi", sampling, PLAIN).tokens


def test_what_a_signal_handler_raises_during_anothers_round_goes_to_the_stepping_thread(monkeypatch):
    engine = FakeEngine(["draft"], 3)
    engine.scheduler.add(other := engine.request([0, 1], GREEDY))
    engine.scheduler.step()
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(engine.draft, "run", Mock(side_effect=TimeoutError))
        engine.scheduler.step()
    engine.run_together([expected := engine.request([0, 1], GREEDY)])
    assert (other.text, other.error) == (expected.text, None)


def test_cancelling_stops_the_draft_from_reading_a_long_prompt():
    engine = FakeEngine(["draft"], 3)
    request, run = engine.request([1] * 900, GREEDY), engine.draft.run
    engine.draft.run = lambda feeds: setattr(request, "is_cancelled", True) or run(feeds)
    engine.scheduler.run(request)
    assert 0 < tokens_read(engine.draft) < 100


@pytest.mark.parametrize("family", ["hybrid", "llama"])
def test_where_sharing_a_pass_could_change_the_text_requests_take_turns(tiny, engine, notices, family):
    models = engine(tiny(family), parallel=4, kernels="stock")
    assert models.parallel == 1 and "take turns" in notices[0]
    prompts = [[5 + n] * 30 for n in range(3)]
    together = models.generate(prompts, GREEDY, PLAIN)
    assert [reply.tokens for reply in together] == [ask(models, p, PLAIN, max_tokens=30).tokens for p in prompts]


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 300), st.lists(st.integers(0, 1), max_size=100), st.lists(st.integers(0, 1), max_size=100))
def test_the_length_of_a_common_prefix(start, first, second):
    first, second = [7] * start + first, [7] * start + second
    same = [a == b for a, b in zip(first, second, strict=False)]
    assert shared_length(first, second) == [*same, False].index(False)
