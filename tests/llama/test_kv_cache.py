"""Trees and rollback inside llama.cpp: ordinary caches, sliding windows, and recurrent states."""

import llama_cpp
import numpy as np
import pytest
from helpers import AUTO, PLAIN, ask
from numpy.testing import assert_allclose, assert_array_equal
from tiny_models import TOKENS

from edgespec.errors import SettingsError
from edgespec.model import Branch, Feed, rewind
from edgespec.settings import Sampling, Speculation

TEXT = np.random.default_rng(0).integers(5, len(TOKENS), 300).tolist()
THREE = Speculation(draft_length=3)


def logits_after(model, text):
    return model.feed(rewind(model, text), 1)[0].copy()


@pytest.mark.parametrize(
    ("family", "cache_type"), [("llama", "f16"), ("llama", "q8_0"), ("gemma2", "f16"), ("gemma3", "q8_0")]
)
def test_every_node_of_a_tree_gets_the_bits_of_plain_decoding(tiny, load, kernels, family, cache_type):
    path, rng = tiny(family), np.random.default_rng(1)
    model, plain = (load(path, kernels, cache_type=cache_type) for _ in range(2))
    text = TEXT[:200]
    for _ in range(25):  # past a multiple of 256 cells, and far past the sliding window
        trunk, branches = rng.choice(TEXT, rng.integers(4)).tolist(), []
        texts = [text + trunk[:length] for length in range(len(trunk) + 1)]
        for _ in range(rng.integers(13)):
            branches.append(Branch(int(rng.choice(TEXT)), int(rng.integers(len(texts)))))
            texts.append([*texts[branches[-1].parent], branches[-1].token])
        model.feed(rewind(model, text)[:-2], 0)
        feed = Feed(model, rewind(model, text) + trunk, len(trunk) + 1, branches)
        assert_array_equal(model.model.run([feed])[0], [logits_after(plain, node) for node in texts])
        text = [*texts[row := int(rng.integers(len(texts)))], 7]
        if row >= feed.outputs and rng.random() < 0.7:  # or else the branch is read again
            model.keep_branch(feed, row)
            assert model.tokens == text[:-1]


def test_a_tree_on_the_stock_kernels(tiny, load):
    path = tiny()
    model, plain = load(path, None), load(path, None)
    logits = model.feed([*TEXT[:30], 10], 2, [Branch(11, 0), Branch(12, 2), Branch(13, 1)])
    paths = [[], [10], [11], [11, 12], [10, 13]]
    assert_allclose(logits, [logits_after(plain, TEXT[:30] + path) for path in paths], atol=0.15)


def test_ctrl_c_right_after_a_pass_leaves_a_usable_cache(tiny, load, kernels, monkeypatch):
    path, decode = tiny(), llama_cpp.llama_decode
    model = load(path, kernels)
    model.feed(TEXT[:20], 0)

    def interrupted(*arguments):
        decode(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llama_cpp, "llama_decode", interrupted)
        model.feed([9, 9], 2, [Branch(11, 0)])
    assert_array_equal(logits_after(model, TEXT[:25]), logits_after(load(path, kernels), TEXT[:25]))


@pytest.mark.parametrize("family", ["gemma3", "hybrid"])
def test_a_sliding_window_or_hybrid_target_speculates_with_the_right_text(tiny, engine, notices, kernels, family):
    models = engine(tiny(family), tiny(family, layers=4), always_plans=True)
    expected = ask(models, TEXT[:60], PLAIN, 0.8, seed=1, max_tokens=80).tokens
    for way in (THREE, AUTO):
        reply = ask(models, TEXT[:60], way, 0.8, seed=1, max_tokens=80)
        assert reply.tokens == expected and notices == []
        assert way is AUTO or 0 < reply.stats.accepted < reply.stats.drafted


def test_a_hybrid_target_reads_its_text_once_after_an_overflow(tiny, engine, kernels, monkeypatch):
    models, read = engine(tiny("hybrid"), tiny(), context_size=256), []
    run = models.models.target.run
    monkeypatch.setattr(models.models.target, "run", lambda feeds, *a: read.append(feeds[0].width) or run(feeds, *a))
    sampling = Sampling(seed=1, max_tokens=80, logit_bias=dict.fromkeys(range(5), -100))
    stream = models.stream(TEXT[:240], sampling, THREE, make_room=lambda _: TEXT[100:240])
    list(stream)
    assert len(stream.reply.tokens) == 80 and stream.reply.stats.drafted > stream.reply.stats.accepted + 50
    assert sum(width for width in read if width > 4) == 240 + 156


def test_on_the_stock_kernels_a_hybrid_refuses_a_draft_longer_than_it_can_take_back(tiny, engine):
    with pytest.raises(SettingsError, match="at most 10"):
        ask(engine(tiny("hybrid"), kernels="stock"), "hi", Speculation(draft_length=11))


def test_a_recurrent_target_that_cannot_roll_back_says_once_that_speculation_is_off(tiny, engine, notices):
    models = engine(tiny("recurrent"), tiny(), always_plans=True, kernels="stock")
    plain, drafted, again = (ask(models, TEXT[:30], way, max_tokens=20) for way in (PLAIN, THREE, AUTO))
    assert plain.tokens == drafted.tokens == again.tokens and drafted.stats.drafted == 0
    assert len(notices) == 1 and "Speculation is off" in notices[0]


@pytest.mark.parametrize("family", ["recurrent", "hybrid", "gemma3"])
def test_a_draft_of_any_kind_rolls_back_without_reading_the_text_again(
    tiny, engine, load, kernels, monkeypatch, family
):
    draft = tiny(family)
    models, read = engine(tiny(), draft, parallel=1), []
    run = models.models.draft.run
    monkeypatch.setattr(models.models.draft, "run", lambda feeds: read.append(feeds[0].width) or run(feeds))
    reply = ask(models, TEXT[:100], THREE, max_tokens=30)
    assert reply.tokens == ask(models, TEXT[:100], PLAIN, max_tokens=30).tokens
    assert reply.stats.drafted > 60 and sum(width for width in read if width > 4) <= 101
    text = TEXT[:100] + reply.tokens
    assert_allclose(logits_after(models.draft_slot, text), logits_after(load(draft, kernels), text), atol=0.02)
