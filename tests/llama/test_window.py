"""A model with a sliding window keeps few cells for those layers, and still gives the bits of one that keeps all."""

import random
from contextlib import closing

import llama_cpp
import numpy as np
import pytest
from helpers import AUTO, EIGHT, PLAIN, ask
from numpy.testing import assert_allclose, assert_array_equal
from tiny_models import TOKENS

from edgespec import Sampling, Speculation
from edgespec.engine.loading.memory_plan import MemoryPlanner
from edgespec.engine.stream import Multiplexer
from edgespec.llama.cache import window
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.placement import Placement, footprint
from edgespec.machine import memory
from edgespec.model import Branch, rewind
from edgespec.settings import Loading

CELL = 512  # bytes, in one layer
NO_END = dict.fromkeys(range(5), -100)
FEW = NO_END | dict.fromkeys(range(261, 265), 100)  # random models agree only among few tokens


def text_of(length, seed=0):
    return np.random.default_rng(seed).integers(5, len(TOKENS), length).tolist()


def logits_after(slot, text):
    return slot.feed(rewind(slot, text), 1)[0].copy()


@pytest.fixture
def keeping_all(monkeypatch):
    """Loads something as on a llama.cpp that hides the cache of its window."""

    def load_with(loader, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(window, "GET_PART", "hidden")
            return loader(*arguments, **options)

    return load_with


@pytest.fixture
def no_history(monkeypatch):
    """The cache of the window is then as small as it can be."""
    monkeypatch.setattr(window, "HISTORY", 0)


@pytest.mark.parametrize(("family", "whole_layers"), [("gemma3", 0), ("gemma2", 1)])
def test_only_the_layers_without_a_window_grow_with_the_context(tiny, load, family, whole_layers):
    path = tiny(family)
    with closing(ModelFile(path)) as file:
        for context in (2048, 8192, 100_000):
            cache = CELL * (whole_layers * context + (2 - whole_layers) * 768)
            assert footprint(file, Placement(context, 1, None)).cache == pytest.approx(cache, abs=20_000)
    slot = load(path, None, 8192)
    slot.feed(text_of(2000), 0)
    assert 2000 - 768 <= llama_cpp.llama_memory_seq_pos_min(slot.model.window_cache.memory, 0) <= 2000 - 24 - 512


def test_a_long_context_with_a_large_window_is_estimated_as_exactly(tiny):
    with closing(ModelFile(tiny("gemma2", metadata={"attention.sliding_window": 4096}))) as file:
        cache = footprint(file, Placement(131_072, 1, None, slots=4)).cache
    assert cache == pytest.approx(CELL * (131_072 + 5 * 4096 + 256), rel=0.002)


def test_the_plan_counts_a_window_for_each_slot(tiny, kernels, monkeypatch):
    def plan(available, **loading):
        monkeypatch.setattr(memory, "available", lambda: available)
        return MemoryPlanner(file, Loading(context_size=16384, gpu_layers=0, **loading)).plan(None, print)

    with closing(ModelFile(tiny("gemma3", metadata={"attention.sliding_window": 1024}))) as file:
        alone, ample = plan(1 << 40, parallel=1), plan(1 << 40)
        short = plan(alone.needs.total + 5 * 1024 * 2 * CELL)  # half of what is left may go to further slots
    assert [found.target.slots for found in (alone, ample, short)] == [1, 8, 3]
    for found in (alone, ample, short):
        assert found.needs.cache == pytest.approx((1024 * (found.target.slots + 1) + 256) * 2 * CELL, abs=20_000)


def test_a_cache_of_another_kind_keeps_all_its_cells(tiny, load, monkeypatch):
    monkeypatch.setattr(window, "CLASS", "_ZTV14llama_kv_cache")
    slot = load(tiny("gemma3"), None, 2048)
    slot.feed(text_of(1000), 0)
    assert not slot.model.window_cache and slot.can_cut_to(30)


@pytest.mark.parametrize(("family", "cache_type"), [("gemma2", "f16"), ("gemma3", "q8_0")])
def test_trees_and_cuts_give_the_bits_of_a_cache_that_keeps_all(
    tiny, load, kernels, no_history, keeping_all, family, cache_type
):
    path, rng, text, forgotten = tiny(family), random.Random(0), text_of(300), 0
    small = load(path, kernels, 4096, cache_type=cache_type)
    whole = keeping_all(load, path, kernels, 4096, cache_type=cache_type)
    assert small.model.window_cache.size.cells == 256 and not whole.model.window_cache
    for step in range(80):
        trunk = text_of(rng.randrange(4), step)
        branches = [Branch(5 + n, rng.randrange(len(trunk) + 1 + n // 2)) for n in range(rng.randrange(30))]
        logits = [slot.feed(rewind(slot, text) + trunk, len(trunk) + 1, branches) for slot in (small, whole)]
        assert_array_equal(*logits)
        assert small.can_cut_to(len(text) - window.ROLLBACK)
        # The shortest text that it can go on from, one token less, or a longer one.
        least = next(length for length in range(len(text)) if small.can_cut_to(length))
        length = rng.choices([least, least - 1, len(text)], [1, 1, 12])[0] if least else len(text)
        forgotten += not small.can_cut_to(length)
        text = text[:length] + text_of(window.ROLLBACK if length < len(text) else rng.randint(1, 20), step)
        assert_array_equal(*(logits_after(slot, text[: length + 1]) for slot in (small, whole)))
    assert forgotten > 1


def test_llama_cpp_takes_no_cell_that_a_slot_counts_on(tiny, load, no_history):
    slot, rng = load(tiny("gemma3"), None, 2048, threads=1), random.Random(0)
    while len(slot.tokens) < 1500:
        slot.feed([5] * rng.randint(1, 16), 0)
        first = llama_cpp.llama_memory_seq_pos_min(slot.model.window_cache.memory, 0)
        assert not first or (slot.can_cut_to(first + 23) and not slot.can_cut_to(first + 22))


def test_the_stock_kernels_agree_with_a_cache_that_keeps_all(tiny, load, keeping_all):
    path, text = tiny("gemma2"), text_of(1500)
    small, whole = load(path, None, 2048), keeping_all(load, path, None, 2048)
    assert_allclose(logits_after(small, text), logits_after(whole, text), atol=0.15)


def test_ctrl_c_while_cells_are_dropped_leaves_a_usable_cache(tiny, load, kernels, no_history, monkeypatch):
    path, text, remove = tiny("gemma2"), text_of(400), llama_cpp.llama_memory_seq_rm
    slot = load(path, kernels, 1024)

    def interrupted(part, *arguments):
        is_removed = remove(part, *arguments)
        if part == slot.model.window_cache.memory:
            raise KeyboardInterrupt
        return is_removed

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llama_cpp, "llama_memory_seq_rm", interrupted)
        slot.feed(text, 0)
    assert_array_equal(logits_after(slot, text), logits_after(load(path, kernels, 1024), text))


@pytest.mark.parametrize("parallel", [1, 2])
def test_a_next_turn_and_a_retry_read_little_and_an_early_edit_reads_all(tiny, engine, kernels, keeping_all, parallel):
    path = tiny("gemma2")
    models, whole, prompt = engine(path, parallel=parallel), keeping_all(engine, path, parallel=1), text_of(1200)

    def tokens_read(text):
        ways = (models, EIGHT), (whole, PLAIN)
        reply, expected = (ask(one, text, way, max_tokens=70, logit_bias=FEW, logprobs=0) for one, way in ways)
        assert reply.logprobs == expected.logprobs
        return reply.stats.prompt_tokens_read, reply.tokens

    read, reply = tokens_read(prompt)
    turn = prompt + reply + text_of(10)
    assert [read, *(tokens_read(text)[0] for text in (turn, turn, [*prompt[:300], 1]))] == [1200, 11, 1, 301]


def test_a_saved_conversation_is_restored_into_a_full_cache(tiny, engine, kernels, no_history):
    path = tiny("gemma2", metadata={"attention.sliding_window": 200})
    models = engine(path, parallel=2, saved_cache_bytes=1 << 28)
    texts = [text_of(length, length) for length in (600, 50, 700)]  # the last leaves no room for the first
    texts = [text + ask(models, text, PLAIN, max_tokens=5, logit_bias=NO_END).tokens for text in texts]
    replies = [ask(models, text, PLAIN, max_tokens=5, logprobs=0) for text in texts]
    assert [reply.stats.prompt_tokens_read for reply in replies] == [1, 1, 1]
    models.forget()
    assert [reply.logprobs for reply in replies] == [
        ask(models, t, PLAIN, max_tokens=5, logprobs=0).logprobs for t in texts
    ]


def test_a_draft_with_a_window_reads_a_long_text_once(tiny, engine, load, kernels, no_history, monkeypatch):
    draft = tiny("gemma2")
    models, read = engine(tiny(), draft, parallel=1), []
    run = models.models.draft.run
    monkeypatch.setattr(models.models.draft, "run", lambda feeds: read.append(feeds[0].width) or run(feeds))
    reply = ask(models, text_of(500), Speculation(draft_length=4), max_tokens=80, logit_bias=NO_END)
    assert sum(width for width in read if width > 2) <= 501 and not models.draft_slot.can_cut_to(400)
    text = text_of(500) + reply.tokens
    assert_array_equal(logits_after(models.draft_slot, text), logits_after(load(draft, kernels, 1024), text))


def test_a_head_follows_a_target_with_a_window(tiny, engine, kernels, no_history, keeping_all):
    path = tiny("mellum", layers=3, metadata={"attention.sliding_window": 24})
    small, whole = engine(path, threads=1, parallel=1), keeping_all(engine, path, threads=1, parallel=1)
    way = Speculation(draft_length=3)
    replies = [ask(one, text_of(300), way, max_tokens=60, logit_bias=FEW, logprobs=0) for one in (small, whole)]
    assert replies[0].logprobs == replies[1].logprobs and replies[0].stats.accepted == replies[1].stats.accepted > 0
    assert not small.slot.can_cut_to(100)


@pytest.mark.parametrize(
    ("family", "draft", "size", "saved", "seed"),
    [("gemma2", "gemma3", 24, 0, 0), ("gemma3", "gemma2", 64, 1 << 28, 1)],
)
def test_each_request_gets_its_lone_bits_whatever_arrives_leaves_or_is_preempted(
    tiny, engine, kernels, no_history, keeping_all, monkeypatch, family, draft, size, saved, seed
):
    monkeypatch.setattr("edgespec.engine.loading.memory_plan.CELLS_PER_REQUEST", 0)
    path = tiny(family, metadata={"attention.sliding_window": size})
    models = engine(path, tiny(draft), context_size=1024, parallel=3, saved_cache_bytes=saved, always_plans=True)
    assert models.parallel == 3 and models.models.target.window_cache.size.cells == 512
    rng, started = random.Random(seed), []

    def next_prompt():
        """A new text, or an earlier one again, continued, or changed somewhere."""
        prompt, _, reply = rng.choice(started) if started else ([], None, None)
        whole = prompt + (reply.tokens if reply else [])
        start = rng.choice([[], prompt, whole, whole, whole[: rng.randint(0, len(whole))]])[:800]
        return start + text_of(rng.randint(0, 30) if start else rng.randint(250, 500), rng.randrange(1000))

    with Multiplexer() as reader:
        while len(started) < 10 or reader.streams:
            if len(started) < 10 and len(reader.streams) < 4 and rng.random() < 0.1:
                length, temperature = rng.randint(20, 90), rng.choice([0, 0.8])
                sampling = Sampling(temperature=temperature, seed=seed, max_tokens=length, logit_bias=FEW, logprobs=0)
                way = rng.choice([AUTO, AUTO, Speculation(draft_length=3), PLAIN])
                reader.add(stream := models.stream(prompt := next_prompt(), sampling, way), None)
                started.append((prompt, sampling, stream.reply))
            if reader.streams and rng.random() < 0.005:
                rng.choice(list(reader.streams)).cancel()
            if rng.random() < 0.02:
                models.scheduler.set_all_aside()
            assert [update.error for _, update in reader.step() if update.error] == []

    alone = keeping_all(engine, path, context_size=1024, parallel=1)
    for prompt, sampling, reply in started:
        expected = alone.generate(prompt, sampling, PLAIN).logprobs
        assert reply.logprobs == expected[: None if reply.finish_reason else len(reply.tokens)]
    assert sum(reply.stats.accepted for _, _, reply in started) > 0
    assert any(0 < reply.stats.prompt_tokens_read < len(prompt) - 200 for prompt, _, reply in started)
