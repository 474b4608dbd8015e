"""SmolLM2-360M with the 135M draft. As its own draft, a model gives the long accepted runs that some cases need."""

import itertools
import signal
from contextlib import closing

import llama_cpp
import numpy as np
import psutil
import pytest
from gguf import GGMLQuantizationType as Kind
from helpers import AUTO, EIGHT, PLAIN, OpenEngine, ask
from scipy.special import softmax
from scipy.stats import entropy
from tiny_models import TOKENS

from edgespec.chat.template import Rendered
from edgespec.cli.bench_runs import BUILT_IN, read_prompts
from edgespec.drafters.registry import FREE
from edgespec.llama.context import LlamaModel
from edgespec.llama.files.model_file import ModelFile
from edgespec.message import Message
from edgespec.model import Feed, PassCancelledError
from edgespec.settings import Sampling, Speculation
from scripts import llama_source
from scripts.check import kernels as check_kernels

COUNTING = "Count from 1 to 30, separated by commas."
TEXT = np.random.default_rng(0).integers(5, len(TOKENS), 4000).tolist()  # for tiny models
FOUR = Speculation(draft_length=4)


@pytest.fixture(scope="module")
def pair(real):
    with OpenEngine(real("360m"), real("135m"), parallel=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def twins(real):
    with OpenEngine(real("135m"), real("135m"), context_size=512, parallel=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def prose(real):
    """Some thousands of tokens of English."""
    text = (llama_source.source_folder() / "docs" / "build.md").read_text("utf-8")
    with closing(ModelFile(real("135m"))) as file:
        return file.vocabulary.encode(Rendered(text, None))


@pytest.mark.parametrize(
    ("prompt", "way"),
    [
        pytest.param(prompt, way, id=prompt.id)
        for prompt, way in zip(read_prompts(BUILT_IN)[::3], itertools.cycle([FOUR, AUTO, Speculation(methods=FREE)]))
    ],
)
def test_greedy_tokens_do_not_change_with_a_draft(pair, kernels, prompt, way):
    drafted, plain = (ask(pair, prompt.messages, one, max_tokens=28) for one in (way, PLAIN))
    assert drafted.tokens == plain.tokens
    assert way is not FOUR or 0 < drafted.stats.accepted <= drafted.stats.drafted


def test_seeded_text_depends_on_the_seed_alone(pair, kernels):
    ways = [PLAIN, AUTO, FOUR, *(Speculation(methods=(method,)) for method in ("draft", *FREE))]
    texts = [ask(pair, "Tell me a story.", way, 0.8, seed=7, max_tokens=20).text for way in ways]
    assert len(set(texts)) == 1
    assert ask(pair, "Tell me a story.", AUTO, 0.8, seed=8, max_tokens=20).text != texts[0]


def test_the_rejection_rule_repeats_with_a_seed_and_a_fixed_length(pair):
    way = Speculation(methods=("draft",), draft_length=3, verify="rejection")
    first, second = (pair.forget() or ask(pair, "Tell me a story.", way, 0.8, seed=7, max_tokens=20) for _ in range(2))
    assert first.tokens == second.tokens and 0 < first.stats.accepted < first.stats.drafted


def test_an_end_token_inside_an_accepted_draft(twins):
    question = [Message("user", "What is the capital of France? Answer in one word.")]
    plain, drafted = (ask(twins, question, way) for way in (PLAIN, EIGHT))
    assert (drafted.text, drafted.finish_reason) == (plain.text, "stop") and "Paris" in drafted.text
    assert drafted.stats.accepted <= drafted.stats.drafted <= len(drafted.tokens)
    assert twins.slot.tokens == twins.encode(question) + drafted.tokens


@pytest.mark.parametrize("way", [PLAIN, EIGHT])
def test_stop_strings_inside_a_draft_and_across_tokens(twins, way):
    prompt = twins.encode("1, 2, 3,")
    reply = ask(twins, prompt, way, stop=("9", "7, 8"))
    assert (reply.text, reply.finish_reason) == (" 4, 5, 6, ", "stop")
    assert twins.slot.tokens == (prompt + reply.tokens)[:-1]


@pytest.mark.parametrize("limit", range(1, 11))
def test_token_limit(twins, limit):
    reply = ask(twins, COUNTING, EIGHT, max_tokens=limit)
    assert (len(reply.tokens), reply.finish_reason) == (limit, "length")
    assert reply.stats.rounds + reply.stats.accepted == limit


def test_a_nearly_full_context_shrinks_the_draft_and_ends_cleanly(real, engine, prose):
    reply = ask(engine(real("135m"), real("135m"), context_size=256), prose[:250], EIGHT)
    assert (len(reply.tokens), reply.finish_reason, reply.stats.drafted) == (6, "length", 4)


def test_a_draft_with_a_smaller_context_goes_on_with_the_end_of_the_text(tiny, engine):
    models = engine(tiny(), tiny(context=256))
    prompt, way = [5 + index % 250 for index in range(240)], Speculation(methods=("draft",), draft_length=8)
    drafted = ask(models, prompt, way, max_tokens=60)
    assert drafted.tokens == ask(models, prompt, PLAIN, max_tokens=60).tokens and len(drafted.tokens) == 60
    assert drafted.stats.drafted > 100
    assert ask(models, prompt * 2, way, max_tokens=5).stats.drafted > 0


@pytest.mark.parametrize("penalty", [{"repeat_penalty": 1.8}, {"presence_penalty": 8.0}, {"frequency_penalty": 1.0}])
def test_penalties_count_committed_tokens_only(pair, kernels, penalty):
    prompt = pair.encode("The word apple, fifty times: apple apple apple apple")
    plain, drafted = (ask(pair, prompt, way, max_tokens=16, **penalty) for way in (PLAIN, FOUR))
    assert drafted.tokens == plain.tokens != ask(pair, prompt, FOUR, max_tokens=16).tokens
    assert drafted.stats.accepted < drafted.stats.drafted


def test_characters_split_across_tokens(twins):
    prompt = twins.encode("你好世界🙂é" * 4)
    texts = []
    for limit in range(1, 16):
        reply = ask(twins, prompt, EIGHT, max_tokens=limit)
        assert reply.text == b"".join(map(twins.vocabulary.piece, reply.tokens)).decode(errors="replace")
        texts.append(reply.text)
    assert any(text.endswith("\ufffd") for text in texts) and texts[-1].startswith("你好世界🙂")


def test_a_second_turn_reads_only_the_new_part_and_equals_a_fresh_run(pair, kernels, prose, monkeypatch):
    document = b"".join(map(pair.vocabulary.piece, prose[:200])).decode(errors="ignore")
    messages, way = (
        [Message("user", f"{document}\nWhat is this about?")],
        Speculation(methods=("draft",), draft_length=2),
    )
    messages += [Message("assistant", ask(pair, messages, way, max_tokens=8).text), Message("user", "Thanks. Why?")]

    read = {pair.models.target: [], pair.models.draft: []}
    run = LlamaModel.run
    monkeypatch.setattr(LlamaModel, "run", lambda m, feeds, *a: read[m].append(feeds[0].width) or run(m, feeds, *a))
    cached = ask(pair, messages, way, max_tokens=8)
    assert cached.prompt_tokens > 200 and all(0 < max(sizes) < 30 for sizes in read.values())
    pair.forget()
    assert ask(pair, messages, way, max_tokens=8).tokens == cached.tokens


def test_a_reply_abandoned_in_mid_draft_leaves_a_usable_cache(twins, kernels):
    prompt = twins.encode([Message("user", COUNTING)])
    with twins.stream(prompt, Sampling(temperature=0), EIGHT) as stream:
        for _ in range(4):
            next(stream)
    reply = stream.reply
    assert reply.finish_reason is None and len(reply.tokens) == 4 < len(twins.slot.tokens) - len(prompt)
    resumed = ask(twins, prompt + reply.tokens, EIGHT, max_tokens=12)
    twins.forget()
    assert reply.tokens + resumed.tokens == ask(twins, prompt, PLAIN, max_tokens=len(reply.tokens) + 12).tokens


def test_memory_does_not_grow_by_a_row_of_logits_for_each_prompt_token(tiny, engine):
    model = engine(tiny(padding=20_000, kind=Kind.F16, context=4096), parallel=1)
    ask(model, TEXT[:200], max_tokens=2)
    before = psutil.Process().memory_info().rss
    assert ask(model, TEXT, max_tokens=2).prompt_tokens == 4000
    cache = model.slot.saved_size()  # which takes memory as it fills
    assert psutil.Process().memory_info().rss - before - cache < 4000 * model.vocabulary.size * 4 / 20


def test_perplexity_is_within_one_percent_of_the_stock_kernels(real, load, kernels, prose):
    ours, stock = (check_kernels.perplexity(load(real("135m"), choice), prose[:1025]) for choice in (kernels, None))
    assert ours == pytest.approx(stock, rel=0.01) and ours < 30


@pytest.mark.parametrize("name", ["135m-q8_0", "135m-q4_k_m"])
def test_other_types_give_the_probabilities_of_the_stock_kernels(real, load, kernels, prose, name):
    """Their divergence needs far fewer tokens than perplexity does to rise above the noise."""
    slots = [load(real(name), choice) for choice in (kernels, None)]
    ours, stock = (np.concatenate([slot.feed(prose[at : at + 32], 32).copy() for at in (0, 32)]) for slot in slots)
    assert entropy(softmax(stock, axis=1), softmax(ours, axis=1), axis=1).mean() < 0.02


def test_logits_are_bit_identical_at_any_width_chunking_and_thread_count(real, load, kernels, prose):
    expected = load(real("135m"), kernels, chunk=512).feed(prose[:150], 8).tobytes()
    for threads, widths in {1: (2, 5, 8, 11, 14, 64), 3: (3, 6, 9, 12, 15), 8: (4, 7, 10, 13, 16)}.items():
        model = load(real("135m"), kernels, threads=threads, chunk=64)
        assert check_kernels.differing_widths(model, prose, 70, widths) == []
        model.truncate(70)
        assert model.feed(prose[70:150], 8).tobytes() == expected


def test_greedy_text_of_q4_k_m_does_not_change_with_guesses_after_1000_tokens(real, engine, kernels, prose):
    models = engine(real("135m-q4_k_m"))
    plain, drafted = (ask(models, prose[:1000], way, max_tokens=32) for way in (PLAIN, EIGHT))
    assert drafted.tokens == plain.tokens and drafted.stats.batch_invariant and drafted.stats.accepted > 0


def test_a_draft_scores_common_tokens_and_those_it_expects_and_nothing_else(real, load, kernels, prose):
    whole = load(real("135m"), kernels).feed(prose[:20], 2)
    draft = load(real("135m"), kernels, common_tokens=1024)
    draft.model.expect([40_000])
    logits = draft.feed(prose[:20], 2)
    scored = [*range(1024), *range(40_000, 40_032)]
    assert np.flatnonzero(logits[0] > -np.inf).tolist() == scored
    assert logits[:, scored].tobytes() == whole[:, scored].tobytes()

    draft.model.expect(range(20_000, 30_000, 100))  # as a text in another language would
    assert np.isfinite(draft.feed(prose[20:21], 1)).all()


@pytest.mark.parametrize("stock", [False, True])
def test_a_wide_pass_can_be_stopped_between_its_layers(real, load, kernels, prose, stock):
    model = load(real("135m"), None if stock else kernels)
    expected = model.feed(prose[:100], 1).copy()
    model.truncate(0)
    asked = itertools.count()
    with pytest.raises(PassCancelledError):
        model.model.run([Feed(model, prose[:100], 1)], cancelled=lambda: next(asked) == 60)
    assert model.tokens == [] and model.feed(prose[:100], 1).tobytes() == expected.tobytes()


@pytest.mark.parametrize("model", ["target", "draft"])
@pytest.mark.parametrize("passes", [1, 2, 5])
def test_ctrl_c_during_any_pass_and_the_next_turn_equals_a_fresh_run(tiny, engine, kernels, monkeypatch, model, passes):
    pair = engine(tiny(), tiny(kind=Kind.Q4_0))  # the draft is often right, but not always
    decode, count, context = llama_cpp.llama_decode, itertools.count(1), getattr(pair.models, model).context

    def interrupted(own, batch):
        status = decode(own, batch)
        if own == context and next(count) == passes:
            signal.raise_signal(signal.SIGINT)
        return status

    monkeypatch.setattr(llama_cpp, "llama_decode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ask(pair, TEXT[:140], Speculation(draft_length=2), max_tokens=20)
    after = ask(pair, TEXT[:150], EIGHT, max_tokens=12)
    pair.forget()
    assert after.tokens == ask(pair, TEXT[:150], PLAIN, max_tokens=12).tokens
