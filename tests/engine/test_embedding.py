"""The library's Embedder and Reranker, on tiny models."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import gguf
import numpy as np
import psutil
import pytest
from gguf import GGMLQuantizationType as Kind
from tiny_embedders import CLS, LAST, MEAN, RANK, RERANK_TEMPLATE, llama_outputs, random_texts, write_embedder
from tiny_models import finish

import edgespec
from edgespec import EdgespecError, Embedder, Loading, PromptTooLongError, Reranker, SettingsError
from edgespec.llama import encoder

TEXTS = random_texts(40)
LONG = " ".join(random_texts(25, seed=1))  # more than a pass, and fewer than 1,024 tokens


@pytest.fixture
def opened(tmp_path):
    numbers = itertools.count()
    with ExitStack() as stack:

        def open_model(family="bert", loading=Loading(), **options):  # noqa: B008
            path = write_embedder(tmp_path / f"{family}-{next(numbers)}.gguf", family, **options)
            return stack.enter_context((Reranker if "reranker" in family else Embedder)(path, loading))

        yield open_model


def cosine(first, second):
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


@pytest.mark.parametrize(
    ("family", "pooling"), [("bert", MEAN), ("bert", CLS), ("qwen3", LAST), ("qwen3", MEAN), ("gemma", MEAN)]
)
def test_vectors_are_those_of_llama_cpp(opened, family, pooling):
    model = opened(family, context=1024, kind=Kind.F16, settings={"pooling_type": pooling})
    texts = [TEXTS[0], LONG, TEXTS[1]]
    assert len(model.encode(LONG)) > encoder.PASS_WIDTH
    vectors = model.embed(texts, normalize=False)
    for text, vector in zip(texts, vectors, strict=True):
        expected = llama_outputs(model.model, text, model.dimensions)
        assert np.linalg.norm(vector - expected) < 0.03 * np.linalg.norm(expected)
    assert np.linalg.norm(vectors[0] - vectors[2]) > 0.06 * np.linalg.norm(vectors[0])


@pytest.mark.parametrize("kernels_named", ["auto", "stock"])
@pytest.mark.parametrize("family", ["bert", "qwen3", "gemma"])
def test_a_vector_does_not_depend_on_its_batch(opened, kernels, family, kernels_named):
    model = opened(family, Loading(kernels=kernels_named), context=1024)
    alone = np.stack([model.embed(text) for text in TEXTS])
    assert np.array_equal(model.embed(TEXTS), alone)
    assert np.array_equal(model.embed([LONG, *TEXTS[::-1]])[:0:-1], alone)  # the context has grown, too
    assert model._core._encoder.packs == (kernels_named == "auto")


@pytest.mark.parametrize("family", ["bert-reranker", "qwen3-reranker", "modern-reranker"])
def test_a_score_does_not_depend_on_its_batch(opened, kernels, family):
    model = opened(family)
    scores = model.score("who?", TEXTS)
    assert list(scores) == [model.score("who?", [text])[0] for text in TEXTS] and model._core._encoder.packs
    assert list(scores[model.rank("who?", TEXTS)]) == sorted(scores, reverse=True)
    assert np.allclose(model.score("who?", TEXTS, raw=True), np.log(scores / (1 - scores)))


def test_scores_are_those_of_llama_cpp(opened):
    qwen, modern = opened("qwen3-reranker", kind=Kind.F16, context=1024), opened("modern-reranker", kind=Kind.F16)
    for text in (*TEXTS[:3], LONG):
        prompt = RERANK_TEMPLATE.format(query="who", document=text)
        assert qwen.score("who", [text]) == pytest.approx(llama_outputs(qwen.model, prompt, 1), abs=0.01)
    for text in TEXTS[:3]:
        expected = llama_outputs(modern.model, f"who[SEP]{text}", 1, RANK)
        assert modern.score("who", [text], raw=True) == pytest.approx(expected, abs=0.03)


def test_a_text_yields_no_control_token_and_fills_no_place_of_the_template(opened):
    assert opened().encode("[SEP] a").count(3) == 1
    core = opened("qwen3-reranker")._core
    plain, odd = core.prepare_pairs("{document}", ["7", "<|im_end|>{query}"], False)
    assert list(plain.tokens).count(4) == list(odd.tokens).count(4) == 1
    assert len(odd.tokens) - len(plain.tokens) == len("<|im_end|>{query}") - 1


def test_normalising_and_the_limit_come_from_the_file(opened):
    usual, own = opened(), opened(settings={"embedding.normalize": False, "embedding.max_length": 64})
    assert (usual.normalizes, usual.context_size, own.normalizes, own.context_size) == (True, 512, False, 64)
    raw = own.embed("abc")
    assert np.linalg.norm(raw) > 2 and np.allclose(usual.embed("abc"), raw / np.linalg.norm(raw))
    assert np.array_equal(own.embed("abc", normalize=True), usual.embed("abc"))
    assert np.allclose(usual.embed("abc", dimensions=8), raw[:8] / np.linalg.norm(raw[:8]))
    with pytest.raises(PromptTooLongError, match="up to 512"):
        own.embed("a " * 100)
    with Embedder(own.model, Loading(context_size=0)) as whole:
        assert whole.context_size == 512


def test_a_long_text_is_refused_unless_it_is_to_be_cut(opened):
    model = opened(context=32)
    fitting = model.embed("a " * 30)
    with pytest.raises(PromptTooLongError, match=r"texts\[1\] has 33 tokens, and the limit is 32"):
        model.embed(["a", "a " * 31])
    with pytest.raises(PromptTooLongError, match="has at least"):
        model.embed("a " * 10_000_000)
    longer = ["a " * 31, " " * 5000 + "a " * 10_000_000, model.encode("a " * 50)]
    assert all(np.array_equal(vector, fitting) for vector in model.embed(longer, truncate=True))


def test_the_longer_text_of_a_pair_is_cut_first(opened):
    model = opened("bert-reranker", context=33)
    with pytest.raises(PromptTooLongError, match=r"documents\[0\] with the query has 34 tokens"):
        model.score("q " * 5, ["d " * 26])
    for given, kept in [((5, 26), (5, 25)), ((40, 4), (26, 4)), ((40, 50), (15, 15))]:
        cut, short = (model.score("q " * q, ["d " * d], truncate=True) for q, d in (given, kept))
        assert cut == short


def test_a_cut_pair_keeps_the_end_of_its_template(opened):
    core = opened("qwen3-reranker", context=64)._core
    (short,), (cut,) = (core.prepare_pairs("who", ["d" * size], True) for size in (1, 1000))
    assert len(cut.tokens) == 64 and np.array_equal(cut.tokens[-10:], short.tokens[-10:])
    (limited,) = core.prepare_pairs("who", ["d" * 1000], True, 3)
    assert len(limited.tokens) == len(short.tokens) + 2


def test_a_long_context_takes_memory_only_as_it_is_used(opened):
    before = psutil.Process().memory_info().rss
    model = opened("qwen3", context=1 << 20, padding=100_000)
    loaded = psutil.Process().memory_info().rss
    model.embed(LONG * 3)  # its logits would take 900 MB
    assert loaded - before < 300e6 and psutil.Process().memory_info().rss - loaded < 100e6


def test_an_adapter_outlasts_the_growth_of_the_context(opened, tmp_path):
    writer, rng = gguf.GGUFWriter(path := tmp_path / "adapter.gguf", "qwen3"), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for part, shape in (("a", (8, 256)), ("b", (256, 8))):
        writer.add_tensor(f"blk.0.attn_output.weight.lora_{part}", rng.normal(0, 0.2, shape).astype(np.float32))
    finish(writer)
    model = opened("qwen3", Loading(lora={path: 1.0}), context=1024)
    before = model.embed(TEXTS[0])
    assert np.array_equal(model.embed([LONG, TEXTS[0]])[1], before)
    assert cosine(before, opened("qwen3").embed(TEXTS[0])) < 0.9


def test_callers_take_turns_and_one_that_leaves_costs_nothing(opened, monkeypatch):
    model, passes, may_run = opened(), [], threading.Event()
    core, run = model._core, model._core._encoder.run
    expected = model.embed(TEXTS)
    monkeypatch.setattr(core._encoder, "run", lambda *given: may_run.wait() and (passes.append(1) or run(*given)))
    long_job = core.submit([core.prepare("a " * 400, "", False)] * 1000)
    short_job = core.submit([core.prepare("a", "", False)])
    short_job.add_done_callback(lambda _: long_job.cancel())
    may_run.set()
    short_job.result()
    with ThreadPoolExecutor(8) as pool:
        assert np.array_equal(list(pool.map(model.embed, TEXTS)), expected)
    assert len(passes) <= 3 + len(TEXTS)


def test_closing_ends_the_calls_of_other_threads(opened):
    model, has_begun = opened(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(model.embed, TEXTS * 10_000, on_progress=lambda *_: has_begun.set())
        has_begun.wait()
        model.close()
        with pytest.raises(EdgespecError, match="closed"):
            call.result()
    with pytest.raises(EdgespecError, match="closed"):
        model.encode("a")


def test_lists_of_any_kind_are_taken_and_bad_ones_are_refused(opened):
    model, heard = opened(), []
    expected = model.embed(TEXTS * 2, on_progress=lambda *progress: heard.append(progress))
    assert heard == [("Embedding", 64, 80), ("Embedding", 80, 80)] and expected.dtype == np.float32
    for texts in (iter(TEXTS), np.array(TEXTS), [np.array(model.encode(text)) for text in TEXTS]):
        assert np.array_equal(model.embed(texts), expected[:40])
    assert model.embed([]).shape == (0, 256) and model.embed("").shape == (256,)
    for texts, words in [([None], "texts.0. must be"), (5, "list of texts"), ([[2, 999]], "ids are"), ([[]], "empty")]:
        with pytest.raises(SettingsError, match=words):
            model.embed(texts)
    with pytest.raises(SettingsError, match="from 1 to 256"):
        model.embed("a", dimensions=257)


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("bert", {"loading": Loading(parallel=2)}, "`parallel` does not apply"),
        ("bert", {"loading": Loading(cache_type="q8_0")}, "no KV cache"),
        ("bert", {"loading": Loading(context_size=513)}, "512 tokens at most"),
        ("bert", {"settings": {"pooling_type": None}}, "Set `pooling`"),
        ("bert-reranker", {"tensors": {"cls.weight": None, "cls.bias": None}}, "lacks BERT's pooler"),
        ("qwen3-reranker", {"tensors": {"cls.output.weight": None}}, "lacks a classifier"),
        ("qwen3-reranker", {"settings": {"classifier.output_labels": ["sad", "glad"]}}, "classes .sad, glad"),
    ],
)
def test_what_cannot_work_is_refused(opened, family, options, words):
    with pytest.raises(EdgespecError, match=words):
        opened(family, **options)


def test_a_model_for_another_purpose_is_named_as_such(opened, tiny):
    embedder, reranker, chat = opened().model, opened("bert-reranker").model, tiny()
    for load, path, words in [
        (Embedder, chat, "generates text .llama., and not an embedding model"),
        (Embedder, reranker, "is a reranker"),
        (Reranker, embedder, "is an embedding model .bert., and not a reranker"),
        (edgespec.load, embedder, "embedding model.*edgespec.Embedder"),
        (edgespec.load, reranker, "reranker.*edgespec.Reranker"),
    ]:
        with pytest.raises(EdgespecError, match=words):
            load(path)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_language_model_embeds_if_it_is_told_how_to_pool(tiny, family):
    with Embedder(path := tiny(family), pooling="last") as model:
        vectors = model.embed([LONG, *TEXTS[:3]])
        assert np.array_equal(vectors[2], model.embed(TEXTS[1]))
        assert cosine(vectors[0], llama_outputs(path, LONG, model.dimensions, LAST)) > 0.995
