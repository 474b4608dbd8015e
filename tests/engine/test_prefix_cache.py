"""Several conversations in turn, on one model."""

import numpy as np
import pytest
from helpers import EIGHT, PLAIN, ask
from tiny_models import TOKENS

from edgespec.engine.caching import saved_prefixes
from edgespec.settings import Speculation

NO_END = {"logit_bias": dict.fromkeys(range(5), -100), "max_tokens": 10}


def opening(number, length=100):
    return np.random.default_rng(number).integers(5, len(TOKENS), length).tolist()


@pytest.mark.parametrize(
    ("family", "cache_type", "way", "parallel"),
    [
        ("llama", "f16", EIGHT, 1),
        ("llama", "q8_0", Speculation(), 2),
        ("gemma3", "f16", EIGHT, 2),
        ("gemma3", "q8_0", Speculation(), 1),
        ("hybrid", "f16", PLAIN, 1),
    ],
)
def test_each_conversation_reads_only_its_new_part_and_equals_a_fresh_run(
    tiny, engine, kernels, family, cache_type, way, parallel
):
    paths = tiny(family), tiny(family, seed=1)
    shared = engine(*paths, cache_type=cache_type, saved_cache_bytes=1 << 30, parallel=parallel, always_plans=True)
    alone = engine(paths[0], cache_type=cache_type, parallel=1)
    texts = [opening(number) for number in range(3)]
    for turn in range(3):
        for text in texts:
            reply = ask(shared, text, way, logprobs=0, **NO_END)
            alone.forget()
            fresh = ask(alone, text, PLAIN, logprobs=0, **NO_END)
            assert reply.tokens == fresh.tokens and (family == "hybrid" or reply.logprobs == fresh.logprobs)
            assert reply.stats.prompt_tokens_read == (6 if turn else 100)
            text += reply.tokens + opening(turn, 5)


def test_the_draft_is_restored_too(tiny, engine, monkeypatch):
    pair = engine(tiny(), tiny(), parallel=1, saved_cache_bytes=1 << 30)
    for number in (0, 1):
        ask(pair, opening(number), EIGHT, **NO_END)
    read, run = [], pair.models.draft.run
    monkeypatch.setattr(pair.models.draft, "run", lambda feeds: read.append(feeds[0].width) or run(feeds))
    ask(pair, opening(0), EIGHT, **NO_END)
    assert pair.draft_slot.tokens[:100] == opening(0) and 0 < max(read) < 10


@pytest.mark.parametrize(("capacity", "kept"), [(1 << 30, saved_prefixes.MAX_ENTRIES), (400_000, 3), (1000, 0)])
def test_the_oldest_go_to_stay_within_the_bounds(tiny, engine, capacity, kept):
    model = engine(tiny(), parallel=1, saved_cache_bytes=capacity)
    for number in range(12):
        ask(model, opening(number), PLAIN, **NO_END)
        assert model.models.prefix_cache.saved.size <= capacity
    assert [entry.tokens[:100] for entry in model.models.prefix_cache.saved.entries] == list(
        map(opening, range(11 - kept, 11))
    )


def test_a_conversation_that_only_shares_a_start_leaves_the_other_saved(tiny, engine):
    model, system = engine(tiny(), parallel=1, saved_cache_bytes=1 << 30), opening(9)
    texts = system + opening(0), opening(1), system + opening(2), system + opening(0)
    assert [ask(model, text, PLAIN, **NO_END).stats.prompt_tokens_read for text in texts] == [200, 100, 100, 1]


@pytest.mark.parametrize("goes_on_first", [False, True])
def test_going_back_in_a_conversation_whose_sliding_window_was_saved(tiny, engine, kernels, goes_on_first):
    model = engine(tiny("gemma3"), parallel=1, saved_cache_bytes=1 << 30)
    first = ask(model, opening(0), PLAIN, **NO_END)
    ask(model, opening(1), PLAIN, **NO_END)
    if goes_on_first:
        ask(model, opening(0) + first.tokens + [7], PLAIN, **NO_END)
    edited = ask(model, [*opening(0)[:70], 7], PLAIN, logprobs=0, **NO_END)
    model.forget()
    assert edited.logprobs == ask(model, [*opening(0)[:70], 7], PLAIN, logprobs=0, **NO_END).logprobs
