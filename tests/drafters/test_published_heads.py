"""Block heads, MTP layers in files of their own, and Gemma 4's assistants. test_same_guesses.py has llama-server's."""

import json
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from helpers import AUTO, PLAIN, ask, check_refusal
from numpy.testing import assert_allclose
from tiny_families import WIDTH, WITH_MTP
from tiny_heads import RANK, write_assistant, write_block_head, write_mtp_pair, write_pair
from tiny_models import TOKENS, write_model

from edgespec.drafters.base import Question
from edgespec.errors import EdgespecError, SettingsError
from edgespec.evaluation.texts import find_difference
from edgespec.llama.files.header import Header
from edgespec.llama.heads.block_head import BlockHead
from edgespec.model import rewind
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Sampling, Speculation

TEXT = np.random.default_rng(0).integers(5, len(TOKENS), 140).tolist()
FEW = list(range(261, 269))
# Random models agree only by chance, so both are kept to a few tokens.
NARROW = {"logit_bias": dict.fromkeys(FEW[:3], 100), "max_tokens": 40, "seed": 1}
GREEDY = Sampler(Sampling(temperature=0), True)
WINDOW = {"attention.sliding_window": 24, "attention.sliding_window_pattern": [True, False]}
# The method, the head's variant, the target's family and the head's options. A lattice has only its own candidates,
# which no bias can change, so those heads get a vocabulary of as few tokens.
PAIRS = {
    "dflash": ("dflash", "dflash", "qwen3", {"block": 16}),
    "dflash with a window": ("dflash", "dflash", "gemma4", {"metadata": WINDOW}),
    "dspark": ("dflash", "dspark", "llama3", {"block": 7}),
    "dflash2": ("dflash", "dflash2", "qwen3", {"vocabulary": FEW}),
    "lilicorr": ("dflash", "lilicorr", "qwen3", {"vocabulary": FEW}),
    "nextn": ("nextn", "nextn", "mellum", {}),
    "nextn with three layers": ("nextn", "nextn", "mimo2", {"layers": 5}),
    "assistant": ("assistant", "assistant", "gemma4", {}),
}


@pytest.fixture(params=PAIRS.values(), ids=PAIRS)
def pair(request, tmp_path):
    """The method's name, a target and its head."""
    name, variant, family, options = request.param
    return name, *write_pair(tmp_path, variant, family, **options)


def drafter_at(loaded, name, text, slot=0):
    """With the target where a round would find it."""
    own = loaded.models.target.slots[slot]
    own.feed(rewind(own, text)[:-1], 0)
    return loaded.models.speculator.drafters[name].for_slot(own)


def chances(drafter, text, path=(), sampler=GREEDY):
    guesses = drafter.guess(text, path, sampler)
    return dict(zip(guesses.tokens, guesses.chances, strict=True))


def along_second_guesses(drafter, text, depth=3):
    path, found = (), []
    for _ in range(depth):
        found.append(chances(drafter, text, path))
        path += (list(found[-1])[1],)
    return found


def is_same_text(loaded, plain, reply):
    """Where the kernels are not batch-invariant, a near tie may turn."""
    difference = find_difference(
        loaded, loaded.models, loaded.prepare(TEXT), Sampling(temperature=0, **NARROW), plain, reply
    )
    return not difference or (difference.is_rounding and difference.margin < 0.05)


def test_the_text_is_that_of_the_target_alone(pair, engine, kernels):
    name, target, head = pair
    alone, loaded = engine(target), engine(target, head, always_plans=True)
    for temperature in (0.0, 1.0):
        plain = ask(alone, TEXT, PLAIN, temperature, **NARROW)
        chain, planned = (ask(loaded, TEXT, way, temperature, **NARROW) for way in (Speculation(draft_length=4), AUTO))
        assert plain.tokens == chain.tokens == planned.tokens
    assert 0 < chain.stats.sources[name] == chain.stats.accepted < chain.stats.drafted
    assert ask(loaded, TEXT, Speculation(draft_length=2, verify="rejection"), 1.0, **NARROW).stats.accepted > 0


@pytest.mark.parametrize("loading", [{"kernels": "stock"}, {"cache_type": "q8_0", "mmap": True}])
def test_other_ways_of_loading(pair, engine, loading):
    name, *files = pair
    loaded = engine(*files, **loading)
    reply = ask(loaded, TEXT, Speculation(methods=(name,), draft_length=3), **NARROW)
    assert is_same_text(loaded, ask(loaded, TEXT, PLAIN, **NARROW), reply) and reply.stats.drafted > 20


def test_trees_of_several_requests_until_the_context_is_full(pair, engine, kernels):
    """Each pass is told to cost the same at any width, so that the planner takes all the guesses that it can get."""
    name, target, head = pair
    alone, loaded = engine(target, context_size=256), engine(target, head, context_size=256, always_plans=True)
    experience = loaded.models.planner.experience
    for runner, seconds in (("target", 1.0), (name, 1e-4)):
        for width in [*range(1, 49)] * 3:
            experience.costs[runner].record(width, 100, seconds)
        experience.costs[runner].record = lambda *_: None
    prompts = [[*TEXT, *TEXT[:90], *TEXT[start : 2 * start]] for start in range(1, 9)]
    sampling = Sampling(**NARROW | {"temperature": 1.0, "max_tokens": None})
    streams = [loaded.stream(prompt, sampling, Speculation(methods=(name,))) for prompt in prompts]
    leaves, run = [], loaded.models.target.run
    loaded.models.target.run = lambda feeds, *rest: leaves.extend(len(f.branches) for f in feeds) or run(feeds, *rest)
    for stream in streams:
        loaded.scheduler.step()
        list(stream)
    for prompt, stream in zip(prompts, streams, strict=True):
        assert stream.reply.tokens == ask(alone, prompt, PLAIN, 1.0, **NARROW | {"max_tokens": None}).tokens
    assert sum(stream.reply.stats.accepted for stream in streams) > 20 and max(leaves) > 0


def test_a_guess_depends_on_the_text_and_not_on_how_the_caches_got_there(pair, engine, kernels):
    name, *files = pair
    loaded, chain = engine(*files, parallel=1, saved_cache_bytes=1 << 28), Speculation(draft_length=3)
    text = TEXT + ask(loaded, TEXT, chain, 1.0, **NARROW).tokens
    ask(loaded, TEXT[::-1], chain, **NARROW)
    reply = ask(loaded, text, chain, **NARROW | {"max_tokens": 5})
    assert reply.stats.prompt_tokens_read < 10  # from a saved prefix
    for text in ([*text, *reply.tokens], TEXT[:100], [*TEXT[:97], 5, 6, TEXT[99]]):  # noqa: B020
        winding = along_second_guesses(drafter_at(loaded, name, text), text)
        fresh = along_second_guesses(drafter_at(engine(*files), name, text), text)
        assert winding == [pytest.approx(found, rel=1e-3) for found in fresh]
    assert winding[0] != pytest.approx(chances(drafter_at(loaded, name, TEXT[:100]), TEXT[:100]), rel=0.01)


def test_requests_that_share_the_heads_pass_get_the_guesses_that_they_get_alone(pair, engine, kernels):
    name, *files = pair
    loaded, alone = engine(*files), engine(*files)
    texts = [TEXT[slot : 20 + 9 * slot] for slot in range(8)]
    questions = [
        Question(drafter_at(loaded, name, text, slot), text, (), GREEDY, 1.0) for slot, text in enumerate(texts)
    ]
    first, second = (questions[0].drafter.prepare(questions, 0) for _ in range(2))
    assert first >= 8 and second == 0
    for drafter, text, *_ in questions:
        assert drafter.unread(text, ()) == 0
        assert chances(drafter, text) == pytest.approx(chances(drafter_at(alone, name, text), text), rel=1e-3)


def test_one_pass_answers_for_a_short_block_and_a_second_for_the_rest(engine, tmp_path, monkeypatch):
    loaded, lengths, predict = engine(*write_pair(tmp_path, "dflash", block=16)), [], BlockHead.predict
    monkeypatch.setattr(BlockHead, "predict", lambda *arguments: lengths.append(arguments[2]) or predict(*arguments))
    drafter, paths = drafter_at(loaded, "dflash", TEXT), [tuple(TEXT[:depth]) for depth in range(16)]
    assert drafter.unread(TEXT, ()) == 139 and drafter.read_ahead(TEXT, 64) == 64 and drafter.unread(TEXT, ()) == 75
    assert all(chances(drafter, TEXT, path) for path in paths[:7]) and lengths == [7]
    assert [drafter.unread(TEXT, path) for path in paths] == [0] * 7 + [1] * 8 + [None]
    assert [bool(chances(drafter, TEXT, path)) for path in paths] == [True] * 15 + [False] and lengths == [7, 15]


def test_a_head_with_a_window_reads_a_text_again_only_if_it_goes_back_past_its_cells(engine, tmp_path, kernels):
    files = write_pair(tmp_path, "dflash", metadata=WINDOW)
    loaded, alone, read = engine(*files, parallel=2), engine(*files), []
    head = loaded.models.speculator.drafters["dflash"]._head
    head._add_state = lambda *row, add=head._add_state, **flags: read.append(row[0]) or add(*row, **flags)
    for length in range(30, 140):  # slot 0 keeps starting over, and so takes the old cells of slot 1
        for slot, text in enumerate((TEXT[length:][::-1] + TEXT[: length % 60], TEXT[:length])):
            chances(drafter_at(loaded, "dflash", text, slot), text)
    assert read.count(1) == 138
    back = chances(drafter_at(loaded, "dflash", TEXT[:60], 1), TEXT[:60])
    assert back == pytest.approx(chances(drafter_at(alone, "dflash", TEXT[:60]), TEXT[:60]), rel=1e-3)
    assert read.count(1) == 138 + 59


@pytest.mark.parametrize("vocabulary", [None, list(range(300, 44, -2))])
def test_dspark_is_biased_by_the_guess_that_was_made_and_not_by_its_own(engine, tiny, tmp_path, vocabulary):
    target, rows, options = tiny("qwen3"), [], {"kind": Kind.F32, "vocabulary": vocabulary}
    for gain in (0, 1):
        head = write_block_head(tmp_path / f"{gain}.gguf", "dspark", gains={"markov_w2.weight": gain}, **options)
        drafter = drafter_at(engine(target, head), "dflash", TEXT)
        _, second, *_ = chances(drafter, TEXT)
        rows.append(lambda token, block=drafter._blocks[8]: block.logits_after((token,))[vocabulary or slice(None)])
    bias = Header(head).values("markov_w2.weight") @ Header(head).values("markov_w1.weight", second)
    assert np.abs(bias).max() > 1
    assert_allclose(rows[1](second), rows[0](second) + bias, atol=1e-3)


@pytest.mark.parametrize("variant", ["dflash2", "lilicorr"])
def test_a_lattice_scores_a_position_by_the_guess_before_it(engine, tmp_path, variant):
    drafter = drafter_at(engine(*write_pair(tmp_path, variant, vocabulary=FEW)), "dflash", TEXT)
    first, second, *_ = chances(drafter, TEXT)
    assert chances(drafter, TEXT, (first,)) != pytest.approx(chances(drafter, TEXT, (second,)), rel=0.01)
    assert drafter.unread(TEXT, (5,)) is None and not chances(drafter, TEXT, (5,))


@pytest.mark.parametrize("variant", ["dflash", "dspark", "dflash2", "lilicorr", "nextn", "assistant"])
def test_a_head_scores_the_common_tokens_and_those_of_the_text(engine, tmp_path, kernels, monkeypatch, variant):
    monkeypatch.setattr("edgespec.engine.loading.memory_plan.COMMON_AT_LEAST", 0)
    files, text = write_pair(tmp_path, variant, padding=3000), [*TEXT[:20], 3000, 7]
    guessed = {}
    for which in ("stock", "auto"):
        drafter = drafter_at(engine(*files, kernels=which), PAIRS[variant][0], text)
        guessed[which] = {token for found in along_second_guesses(drafter, text) for token in found}
    assert all(token < 1120 or token // 32 == 3000 // 32 for token in guessed["auto"]) and max(guessed["stock"]) > 1120
    if variant not in ("dflash2", "lilicorr"):  # whose candidates no bias can change
        biased = Sampler(Sampling(logit_bias={3001: 50, 2000: 100}), True)
        assert next(iter(chances(drafter, text, (), biased))) == 3001


@pytest.mark.parametrize("options", [{"kind": Kind.BF16}, {"kind": Kind.Q4_0, "own_matrices": True}, {"block": 64}])
def test_a_block_head_need_not_be_stored_like_its_target(engine, tiny, tmp_path, options):
    loaded = engine(tiny("qwen3"), write_block_head(tmp_path / "head.gguf", "dspark", **options))
    reply = ask(loaded, TEXT, Speculation(draft_length=12), **NARROW)
    assert is_same_text(loaded, ask(loaded, TEXT, PLAIN, **NARROW), reply) and reply.stats.drafted > 100


@pytest.mark.parametrize(("variant", "family"), [("dflash", "qwen35"), ("dspark", "hybrid"), ("nextn", "qwen35")])
def test_a_hybrid_target_takes_back_a_block_of_ten(engine, tmp_path, variant, family):
    options = {} if variant == "nextn" else {"block": 16}
    loaded = engine(*write_pair(tmp_path, variant, family, **options))
    reply = ask(loaded, TEXT, Speculation(draft_length=10), **NARROW)
    assert is_same_text(loaded, ask(loaded, TEXT, PLAIN, **NARROW), reply)
    assert reply.stats.accepted > 0 and reply.stats.drafted > 7 * reply.stats.rounds


def test_an_assistant_waits_while_the_target_lacks_some_of_the_text(engine, tmp_path):
    drafter = drafter_at(engine(*write_pair(tmp_path, "assistant")), "assistant", TEXT[:30])
    assert drafter.unread(TEXT[:30], (7, 8)) == 3 and chances(drafter, TEXT[:30], (7, 8))
    assert drafter.unread(TEXT[:32], ()) is None and not chances(drafter, TEXT[:32])


def test_an_assistant_follows_a_window_whose_cells_are_reused(engine, tmp_path, kernels):
    target, head = write_pair(tmp_path, "assistant")
    loaded, text = engine(target, head, parallel=1), TEXT * 10
    assert loaded.models.target.window_cache.size.cells < len(text)
    reply = ask(loaded, text, Speculation(draft_length=3), **NARROW | {"max_tokens": 300})
    assert reply.tokens == ask(engine(target), text, PLAIN, **NARROW | {"max_tokens": 300}).tokens
    assert reply.stats.drafted > 2.5 * reply.stats.rounds


MELLUM = WITH_MTP["mellum"]
TWO_LAYERS = replace(MELLUM, layers=MELLUM.layers[-1:], metadata=MELLUM.metadata | {"nextn_predict_layers": 2})


def write_nextn(path, family="mellum", layers=3, **options):
    return write_model(path, family, **{"layers": layers, "lacking": range(layers - 1)} | options)


@pytest.mark.parametrize(
    ("family", "write", "options", "words"),
    [
        ("gemma3", write_block_head, {}, "hidden states of gemma3 models"),
        ("gpt-oss", write_block_head, {}, "width 256, and the target's have 288"),
        ("qwen3", write_block_head, {"taps": (0, 2)}, "shows 0 to 1"),
        ("gemma4", write_block_head, {"taps": (0, 4)}, "shows 0 to 3"),
        ("qwen3", write_block_head, {"padding": 8}, "borrows the target's embeddings"),
        ("qwen3", write_block_head, {"padding": 2000, "own_matrices": True}, "vocabularies differ"),
        ("qwen3", write_block_head, {"mask": None}, "no mask token"),
        ("qwen3", write_block_head, {"block": 1}, "blocks have 1 tokens"),
        ("qwen3", write_block_head, {"variant": "dspark", "metadata": {"block_size": None}}, "blocks have 0 tokens"),
        ("qwen3", write_block_head, {"variant": "lilicorr", "block": 49}, "blocks have 49 tokens"),
        ("qwen3", write_block_head, {"metadata": {"target_layers": None}}, "names no layers"),
        ("qwen3", write_block_head, {"vocabulary": [5, 9999]}, "tokens that it does not have"),
        ("qwen3", write_block_head, {"vocabulary": FEW, "shapes": {"output.weight": None}}, "no output matrix"),
        ("qwen3", write_block_head, {"metadata": {"attention.sliding_window": 8}}, "none of its layers uses"),
        ("qwen3", write_block_head, {"metadata": {"attention.value_length": 32}}, "differ in size"),
        ("qwen3", write_block_head, {"metadata": {"attention.head_count_kv": 3}}, "evenly"),
        ("qwen3", write_block_head, {"shapes": {"fc.weight": (WIDTH, WIDTH)}}, "wrong shape"),
        (
            "qwen3",
            write_block_head,
            {"variant": "dspark", "shapes": {"joint_proj.weight": (3 * RANK, WIDTH + 2 * RANK)}},
            "no recurrent Markov head",
        ),
        ("qwen3", write_assistant, {}, "assistant of a gemma4 model"),
        ("gemma4", write_assistant, {"target_width": 512}, "width 512"),
        ("gemma4moe", write_assistant, {}, "keys and values of the target's last two layers"),
        ("gemma4", write_assistant, {"metadata": {"nextn_predict_layers": None}}, "marked as drafting"),
        ("qwen3", write_nextn, {}, "part of a mellum model"),
        ("mellum", write_nextn, {"layers": 6}, "model of 5 layers, and the target has 2"),
        ("mellum", write_nextn, {"lacking": range(2), "layers": 4}, "neither a model's layers"),
        ("mellum", write_nextn, {"family": TWO_LAYERS, "lacking": range(2), "layers": 4}, "cannot run 2 layers"),
    ],
)
def test_a_head_that_is_flawed_or_for_another_model_is_refused(tiny, engine, tmp_path, family, write, options, words):
    target = tiny(family, layers=3 if family == "mellum" else None)
    with pytest.raises(EdgespecError, match=words):
        engine(target, write(tmp_path / "head.gguf", **options))


def test_a_head_is_no_model(engine, pair):
    with pytest.raises(EdgespecError, match=r"is a head.*`draft`"):
        engine(pair[2])


def test_a_head_replaces_the_targets_own_layer(engine, tiny, tmp_path):
    loaded = engine(tiny("mellum", layers=3), write_nextn(tmp_path / "head.gguf"))
    assert ask(loaded, TEXT, Speculation(draft_length=2), 1.0, **NARROW).stats.sources["nextn"]
    with pytest.raises(SettingsError, match="no other head"):
        ask(loaded, TEXT, Speculation(methods=("mtp",)))


def test_the_commands_know_these_heads(cli, tmp_path):
    target, head = write_mtp_pair(tmp_path / "target.gguf", tmp_path / "mtp.gguf", "mellum")
    flags = "--spec", "nextn", "--draft-length", 1, "-n", 9, "--temp", 0, "--json"
    done = cli("run", target, "--draft", head, "-p", "hi", *flags)
    assert json.loads(done.stdout)["stats"]["drafted"] > 0
    target, head = write_pair(tmp_path, "dspark")
    assert "It is a head, for --spec dflash" in cli("inspect", target, "--draft", head).stdout
    assert cli("check", target, "--draft", head, "-n", 8, "--samples", 100).stdout.count(" fits\n") == 2
    check_refusal(cli("run", head, "-p", "hi"), 1, "is a head", "--draft")


def test_auto_takes_a_published_head_only_from_the_targets_repository(engine, home, user_home, tmp_path):
    (own := home / "models/hf.co/maker/m-GGUF").mkdir(parents=True)
    target = write_model(own / "m-Q8_0.gguf", "qwen3", layers=12)
    (other := own.with_name("n-GGUF")).mkdir()
    head = write_block_head(other / "dflash-m-Q8_0.gguf", "dflash")
    assert engine(target, "auto").draft is None
    head = head.rename(own / head.name)
    assert engine(target, "auto").draft == head
