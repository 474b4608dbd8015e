"""A hybrid's own layer for multi-token prediction. Those of tiny_mtp.py guess well, but only if they are fed right."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from helpers import AUTO, PLAIN, ask
from tiny_hybrids import HYBRIDS_WITH_MTP
from tiny_models import TOKENS
from tiny_mtp import CYCLE, HYBRID, WIDTH, write_copying_layer, write_counting_layer

from edgespec.drafters.base import Question
from edgespec.engine.core import EngineCore
from edgespec.engine.loading.memory_plan import for_drafting
from edgespec.engine.loading.spec import ModelSpec
from edgespec.kernels.shortlist import Shortlist
from edgespec.llama.files.header import Header
from edgespec.llama.heads.layer_head import Layer
from edgespec.llama.placement import Placement
from edgespec.model import rewind
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Loading, Sampling, Speculation

TEXT = np.random.default_rng(0).integers(5, len(TOKENS), 70).tolist()
GREEDY = Sampler(Sampling(temperature=0), True)
CHAIN, TREES = Speculation(draft_length=3), Speculation(methods=("mtp",))
LONG = {"max_tokens": 41, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def copying(tmp_path_factory):
    return write_copying_layer(tmp_path_factory.mktemp("mtp") / "copying.gguf")


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    return write_counting_layer(tmp_path_factory.mktemp("mtp") / "counting.gguf")


@pytest.fixture
def passes(monkeypatch):
    """The width of each pass of any layer, and whether it had outputs."""
    seen, decode = [], Layer._decode
    monkeypatch.setattr(Layer, "_decode", lambda *a, wanted: seen.append((len(a[1]), wanted)) or decode(*a, wanted))
    return seen


def drafter_at(loaded, text, slot=0):
    own = loaded.models.target.slots[slot]
    own.feed(rewind(own, text)[:-1], 0)
    return loaded.models.speculator.drafters["mtp"].for_slot(own)


def fix_costs(loaded, target, layer, widest=48):
    """Each is a function from a pass's width to its seconds."""
    loaded.models.planner.clock = lambda: 0.0  # a pass that takes no time is not recorded
    for name, seconds in (("target", target), ("mtp", layer)):
        costs = loaded.models.planner.experience.costs[name]
        for width in [*range(1, widest + 1)] * 6:
            costs.record(width, 100, seconds(width))
        costs.record = lambda *_: None
        costs.rebuilds.record = lambda _, seconds: seconds
    loaded.models.planner.experience.overhead.record = lambda *_: None


@pytest.mark.parametrize("loading", [{}, {"kernels": "stock"}])
def test_a_layer_that_needs_the_right_states_is_always_right(counting, engine, loading):
    reply = ask(engine(counting, "auto", **loading), CYCLE[:5], CHAIN, **LONG)
    assert reply.tokens == CYCLE[5:46]
    assert reply.stats.sources["mtp"] == reply.stats.drafted == 30 and reply.stats.rounds == 11


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_layer_that_needs_the_right_cache_is_nearly_always_right(copying, engine, kernels, temperature):
    loaded = engine(copying, "auto")
    plain, chain = (ask(loaded, TEXT, way, temperature, **LONG) for way in (PLAIN, CHAIN))
    assert chain.tokens == plain.tokens and len(set(plain.tokens)) > 20
    assert chain.stats.sources["mtp"] >= 0.75 * chain.stats.drafted > 20


def test_nodes_that_share_a_pass_get_the_guesses_that_they_get_alone(copying, engine, kernels, passes):
    loaded, alone = engine(copying), engine(copying)
    texts = TEXT, TEXT[9:40]
    drafters = [drafter_at(loaded, text, slot) for slot, text in enumerate(texts)]
    levels = [[()], [(5,), (6,), (7,)], [(5, 8), (5, 9), (6, 8), (7, 7)], [(5, 9, 5), (5, 9, 6), (8,)], [(5, 8, 7)]]
    for first, *others in levels:
        passes.clear()
        questions = [
            Question(d, text, first, GREEDY, 1, tuple(others)) for d, text in zip(drafters, texts, strict=True)
        ]
        assert drafters[0].prepare(questions, 0) == 2 * (1 + len(others)) and not drafters[0].prepare(questions, 0)
        assert [width for width, has_outputs in passes if has_outputs] == [2 * (1 + len(others))]
    for drafter, text in zip(drafters, texts, strict=True):
        found = {path: drafter.guess(text, path, GREEDY) for level in levels for path in level}
        assert len(set(found.values())) == len(found)
        for path, guesses in found.items():
            alone.models.speculator.forget()
            assert drafter_at(alone, text).guess(text, path, GREEDY) == guesses


@pytest.mark.parametrize("is_width_free", [True, False])
def test_the_planner_gives_a_step_several_nodes_where_that_pays(tiny, engine, kernels, passes, is_width_free):
    loaded, narrow = engine(tiny("qwen3.5-mtp")), {"logit_bias": dict.fromkeys(CYCLE[:3], 100)}
    fix_costs(loaded, lambda _: 1.0, lambda width: 0.01 if is_width_free or width == 1 else 0.5 * width)
    planned, plain = (ask(loaded, TEXT[:9], way, **LONG, **narrow) for way in (TREES, PLAIN))
    assert planned.tokens == plain.tokens
    assert (max(width for width, has_outputs in passes if has_outputs) > 1) == is_width_free


@pytest.mark.parametrize("family", HYBRIDS_WITH_MTP)
def test_trees_of_several_requests_leave_a_hybrids_texts_unchanged(tiny, engine, kernels, family):
    loaded, kept = engine(tiny(family)), []
    fix_costs(loaded, lambda _: 1.0, lambda _: 1e-3)
    for slot in loaded.models.target.slots:
        slot.keep_branch = lambda *a, keep=slot.keep_branch: kept.append(keep(*a))
    prompts = [TEXT[start : 20 + 9 * start] for start in range(4)]
    sampling = Sampling(temperature=0, logit_bias=dict.fromkeys(CYCLE[:3], 100), **LONG | {"max_tokens": 24})
    feeds, run = [], loaded.models.target.run
    loaded.models.target.run = lambda *a: feeds.extend(a[0]) or run(*a)
    replies = loaded.generate(prompts, sampling, TREES)
    sure = sum(len(feed.tokens) - max(0, feed.outputs - 1) for feed in feeds)
    assert sure == sum(len(one) + reply.stats.rounds - 1 for one, reply in zip(prompts, replies, strict=True))
    assert len(kept) > 3 and all(0 < reply.stats.sources["mtp"] < reply.stats.drafted for reply in replies)
    loaded.forget()
    assert [reply.tokens for reply in replies] == [loaded.generate(one, sampling, PLAIN).tokens for one in prompts]


@pytest.mark.parametrize("parallel", [1, 4])
def test_it_guesses_as_well_after_a_cached_prefix_and_a_checkpoint(counting, engine, kernels, parallel):
    loaded = engine(counting, parallel=parallel, saved_cache_bytes=1 << 26)
    system = {"role": "system", "content": "be brief " * 20}
    for question, is_cached in (("one", False), ("another", True), (None, False), ("one more", True)):
        messages = [system, {"role": "user", "content": question}] if question else "something else"
        sampling = Sampling(temperature=0, max_tokens=14, logit_bias={CYCLE[0]: 5})
        stats = loaded.chat(messages, sampling, CHAIN).stats
        assert not question or (stats.prompt_tokens_read < 60) == is_cached
        assert stats.sources["mtp"] >= 6


def test_a_long_text_is_read_in_part_and_guesses_depend_on_it_alone(
    copying, counting, engine, monkeypatch, kernels, passes
):
    for module in ("pairs", "head_formats"):
        monkeypatch.setattr(f"edgespec.llama.heads.{module}.PAIR_WINDOW", 96)
    loaded, text = engine(copying, parallel=1), TEXT * 6
    loaded.slot.feed(text, 0)
    drafter = loaded.models.speculator.drafters["mtp"]
    assert drafter._head.placement.cache_size < len(text)
    assert drafter.guess(text, (), GREEDY).tokens and 48 < sum(width for width, _ in passes) <= 96
    for length in (90, 96, 97, 100, 144, 145, 420, 390, 20, 99):
        winding = drafter.guess(text[:length], (5, 6), GREEDY)
        drafter.forget()
        assert drafter.guess(text[:length], (5, 6), GREEDY) == winding
    seen = [*text[:32], *text[80:99]]  # the start and the end, as if nothing lay between them
    assert drafter_at(loaded, seen).guess(seen, (5, 6), GREEDY) == winding
    assert ask(engine(counting), [*TEXT, *CYCLE[:5]], CHAIN, **LONG).stats.sources["mtp"] == 30


def test_a_good_layer_is_used_without_a_flag_from_its_first_long_prompt(counting, engine, kernels):
    loaded = engine(counting, "auto")
    fix_costs(loaded, lambda width: 0.85 + 0.15 * width, lambda width: 0.06 + 0.02 * width, widest=8)
    reply = ask(loaded, [*TEXT * 25, *CYCLE[:3]], AUTO, **LONG)
    assert reply.tokens == CYCLE[3:44] and reply.stats.sources["mtp"] > 30


def test_a_useless_layer_is_given_up(tiny, engine, kernels, passes):
    loaded = engine(tiny("qwen3.5-mtp"))
    fix_costs(loaded, lambda width: 0.85 + 0.15 * width, lambda _: 0.08)
    ask(loaded, TEXT, TREES, 1.0, **LONG)
    passes.clear()
    ask(loaded, TEXT[::-1], TREES, 1.0, **LONG | {"max_tokens": 100})
    assert sum(has_outputs for _, has_outputs in passes) < 20


def test_reading_a_text_stops_at_its_keys_and_values(copying, engine, kernels):
    drafter = drafter_at(engine(copying), TEXT)
    [layer] = drafter._head._layers
    layer._attached.follow(0)  # from now on, the kernels report any attention as out of order
    assert drafter.unread(TEXT, ()) == 70 and drafter.read_ahead(TEXT, 64) == 64 and layer._attached.kept_order
    assert drafter.unread(TEXT, ()) == 1 and drafter.guess(TEXT, (), GREEDY).tokens and not layer._attached.kept_order


@pytest.mark.parametrize("kind", [Kind.Q8_0, Kind.F16])
@pytest.mark.parametrize("output", ["tied", "the target's", "its own"])
def test_only_the_layer_scores_a_shortlist(tiny, engine, kernels, monkeypatch, kind, output):
    monkeypatch.setattr("edgespec.engine.loading.memory_plan.COMMON_AT_LEAST", 0)
    size = len(TOKENS) + 3000
    own = {"nextn.shared_head_head.weight": (size, WIDTH)} if output == "its own" else {}
    family = replace(HYBRID, tied=output == "tied", layers=[*HYBRID.layers[:-1], HYBRID.layers[-1] | own])
    loaded, text = engine(tiny(family, padding=3000, kind=kind)), [*TEXT[:9], size - 1, 2000, 7]
    drafter_at(loaded, other := [*TEXT[:5], 2500, 7], 1).guess(other, (), GREEDY)
    (drafter := drafter_at(loaded, text)).guess(text, (), GREEDY)
    listed, [layer] = [*range(1120), *range(1984, 2016), *range(3296, size)], drafter._head._layers
    assert drafter._outputs[()].ids.tolist() == np.flatnonzero(np.isfinite(layer._logits(1)[0])).tolist() == listed
    assert np.isfinite(loaded.models.target.slots[0].feed([7], 1)).all()
    stock = drafter_at(engine(loaded.model, kernels="stock"), text)
    stock.guess(text, (), GREEDY)
    assert np.corrcoef(stock._outputs[()].logits[listed], drafter._outputs[()].logits)[0, 1] > 0.99


def test_the_shortlist_of_a_large_vocabulary_has_32768_tokens(copying):
    (file := Header(copying)).vocab_size = 248_320
    assert for_drafting(Placement(512, 1, None), file).common_tokens == 32_768


def test_a_shortlist_is_whole_only_while_its_text_keeps_leaving_it():
    shortlist, foreign = Shortlist(10_000, 1024), list(range(2048, 3072, 32))
    shortlist.add(foreign)
    assert shortlist.ids.tolist() == list(range(10_000))
    shortlist.add([*foreign * 5, 9999, 10_000])
    assert shortlist.ids.tolist() == [*range(1024), *range(2048, 3072), *range(9984, 10_000)]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3.5-mtp", {"lacking": [4]}),
        ("qwen3.5-mtp", {"lacking": [4, 5], "layers": 6, "metadata": {"nextn_predict_layers": 2}}),
        ("mimo2", {"layers": 5, "lacking": [2, 3, 4]}),
    ],
)
def test_a_file_that_only_announces_a_layer_runs_without_it(tiny, engine, notices, family, options):
    loaded = engine(tiny(family, **options), "auto")
    assert "mtp" not in loaded.models.speculator.drafters and not notices
    assert len(ask(loaded, TEXT, AUTO, **LONG | {"max_tokens": 5}).tokens) == 5


@pytest.mark.parametrize(
    ("methods", "may_switch", "expected"),
    [
        (None, False, {"mtp"}),
        ((), False, set()),
        ((), True, {"mtp"}),
        (("lookup",), False, set()),
        (("draft",), True, {"draft"}),
        (("draft", "mtp"), False, {"draft", "mtp"}),
    ],
)
def test_the_layer_replaces_a_default_draft_unless_the_methods_say_otherwise(
    tiny, user_home, methods, may_switch, expected
):
    target, _ = tiny("qwen3.5-mtp"), tiny(layers=1, kind=Kind.Q4_0)
    spec = ModelSpec.find(
        str(target), "auto", Loading(), speculation=Speculation(methods=methods), may_switch=may_switch
    )
    with EngineCore.load(spec, print) as core:
        drafters = core._models.speculator.drafters
        assert {name for name, drafter in drafters.items() if drafter.size} == expected
        assert bool(core._models.target.placement.taps) == ("mtp" in expected)
