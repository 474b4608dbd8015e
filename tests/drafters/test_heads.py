"""Heads that read the target's hidden states, in the formats that are published: EAGLE-3 and MTP."""

import json
import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from helpers import AUTO, PLAIN, ask, check_refusal
from numpy.testing import assert_allclose, assert_array_equal
from tiny_models import TOKENS, WITH_MTP, write_eagle

from edgespec.errors import EdgespecError, SettingsError
from edgespec.evaluation.texts import find_difference
from edgespec.llama.files import architectures
from edgespec.model import Branch
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Sampling, Speculation
from scripts import llama_source

TEXT = np.random.default_rng(0).integers(5, len(TOKENS), 140).tolist()
FEW = list(range(261, 269))
# Random models agree only by chance, so both are kept to a few tokens.
NARROW = {"logit_bias": dict.fromkeys(FEW[:3], 100), "max_tokens": 60, "seed": 1}


def chances(loaded, name, text, path=()):
    guesses = loaded.models.speculator.drafters[name].guess(text, path, Sampler(Sampling(temperature=0), True))
    return dict(zip(guesses.tokens, guesses.chances, strict=True))


def is_same_text(loaded, plain, reply, temperature=0.0):
    """Where the kernels are not batch-invariant, a near tie may turn."""
    difference = find_difference(
        loaded, loaded.models, loaded.prepare(TEXT), Sampling(temperature=temperature, **NARROW), plain, reply
    )
    return not difference or (difference.is_rounding and difference.margin < 0.05)


@pytest.fixture(params=["eagle", *WITH_MTP])
def headed(request, tiny, engine, tmp_path):
    """The method's name, and an engine that has it."""
    options = {"parallel": 1, "saved_cache_bytes": 1 << 28, "always_plans": True}
    if request.param == "eagle":
        return "eagle", engine(tiny(), write_eagle(tmp_path / "head.gguf"), **options)
    return "mtp", engine(tiny(request.param, layers=3), "auto", **options)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_text_is_that_of_plain_decoding(headed, temperature):
    name, loaded = headed
    plain, chain, planned = (
        ask(loaded, TEXT, way, temperature, **NARROW) for way in (PLAIN, Speculation(draft_length=3), AUTO)
    )
    assert all(is_same_text(loaded, plain, reply, temperature) for reply in (chain, planned))
    assert 0 < chain.stats.sources[name] == chain.stats.accepted < chain.stats.drafted
    assert ask(loaded, TEXT, Speculation(draft_length=2, verify="rejection"), 1.0, **NARROW).stats.accepted > 0


def test_a_guess_depends_on_the_text_and_not_on_how_the_caches_got_there(headed):
    name, loaded = headed
    text = TEXT + ask(loaded, TEXT, Speculation(draft_length=3), 1.0, **NARROW).tokens
    ask(loaded, TEXT[::-1], Speculation(draft_length=3), **NARROW)
    text += ask(loaded, text, Speculation(draft_length=3), **NARROW | {"max_tokens": 5}).tokens  # from a saved prefix
    paths = [(), (7, 8), (9,), (7, 9), (7,)]
    winding = [chances(loaded, name, text, path) for path in paths]
    for path, found in zip(paths, winding, strict=True):
        loaded.forget()
        loaded.slot.feed(text[:-1], 0)
        assert found and chances(loaded, name, text, path) == pytest.approx(found, rel=0.1)
    loaded.slot.truncate(0)
    loaded.slot.feed([*text[:-3], 5, 6], 0)
    assert chances(loaded, name, [*text[:-3], 5, 6, text[-1]]) != pytest.approx(winding[0], rel=0.1)


def test_the_states_of_an_accepted_branch_are_kept(tiny, load, kernels):
    model = load(tiny(), kernels, taps=(0, 1))
    text = [*TEXT[:20], 30, 41, 42, 43]
    model.feed(text[:-1], 0)
    expected = model.states_before_last(text)
    model.truncate(0)
    model.feed([*TEXT[:20], 30, 31, 32], 4, [Branch(40, 1), Branch(41, 1), Branch(42, 5)])
    model.truncate(21)
    assert_array_equal(model.states_before_last(text), expected)
    assert model.states_before_last([*text, 44]) is None


def test_a_tap_is_the_layers_input_and_changes_no_logit(tiny, load, kernels, engine):
    path = tiny()
    tapped = load(path, kernels, taps=(0, 1))
    assert_array_equal(tapped.feed(TEXT, 4), load(path, kernels).feed(TEXT, 4))
    embeddings = engine(path).models.file.values("token_embd.weight", np.array(TEXT))
    assert_allclose(np.array(tapped.states_before_last([*TEXT, 0]))[:, :256], embeddings, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"vocabulary": FEW, "own_embeddings": True, "norm_before_residual": True},
        {"vocabulary": FEW, "kind": Kind.BF16, "norm_before_fc": True},  # not packed, beside embeddings that are
        {"kind": Kind.F16},
    ],
)
@pytest.mark.parametrize("loading", [{}, {"kernels": "stock"}, {"cache_type": "q8_0"}])
def test_the_forms_in_which_eagle_heads_are_published(tiny, engine, tmp_path, options, loading):
    loaded = engine(tiny("qwen3"), write_eagle(tmp_path / "head.gguf", **options), parallel=1, **loading)
    reply = ask(loaded, TEXT, Speculation(methods=("eagle",), draft_length=2), **NARROW)
    guessed = set(chances(loaded, "eagle", TEXT + reply.tokens))
    assert guessed and (guessed <= set(FEW)) == ("vocabulary" in options)
    assert is_same_text(loaded, ask(loaded, TEXT, PLAIN, **NARROW), reply) and reply.stats.drafted > 50


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        *((family, {}, f"hidden states of {family} models") for family in ("qwen2", "gemma3", "phi3")),
        ("llama", {"width": 512}, "width 512"),
        ("llama", {"taps": (0, 1, 2)}, "shows 0 to 1"),
    ],
)
def test_a_head_that_does_not_suit_the_target_is_refused_first(tiny, engine, tmp_path, family, options, words):
    with pytest.raises(EdgespecError, match=words):
        engine(tiny(family), write_eagle(tmp_path / "head.gguf", **options))


def test_methods_that_the_files_cannot_give(tiny, engine, cli, tmp_path):
    head = write_eagle(tmp_path / "head.gguf")
    for draft, method, words in (
        (head, "medusa", "is for eagle"),
        (None, "eagle", "needs a draft"),
        (None, "mtp", "multi-token"),
    ):
        with pytest.raises(SettingsError, match=words):
            ask(engine(tiny(), draft), TEXT, Speculation(methods=(method,)))
    check_refusal(cli("run", head, "-p", "hi"), 1, "is a head", "--draft")


def test_mtp_needs_no_flag_and_check_passes_with_it(cli, tiny, one_prompt):
    model = tiny("mellum", layers=3)
    done = cli("run", model, "-p", "hi", "-n", 9, "--seed", 1, "--draft-length", 1, "--json")
    assert json.loads(done.stdout)["stats"]["drafted"] >= 4
    assert "edgespec, mtp" in cli("bench", model, "--prompts", one_prompt, "-n", 2, "--kernels", "auto").stdout
    assert "multi-token prediction" in cli("inspect", model).stdout
    assert cli("check", model, "--spec", "mtp", "-n", 8, "--samples", 100).stdout.count(" fits\n") == 2


def test_auto_passes_over_a_head_that_does_not_say_which_model_it_is_for(tiny, engine, user_home):
    head, target = tiny("mellum", layers=3, lacking=range(2), kind=Kind.Q4_0), tiny("mellum", layers=3, lacking=[2])
    assert head.stat().st_size < 0.4 * target.stat().st_size  # as a model of its size would be taken
    assert engine(target, "auto").models.draft_path is None


@pytest.mark.parametrize(
    ("listed", "sign"),
    [
        (architectures.WITH_LAYER_INPUTS, "t_layer_inp"),
        (architectures.WITH_LAST_STATE, "t_h_nextn"),
        (architectures.WITH_LAST_OUTPUT, "t_layer_inp[n_layer]"),
        (architectures.WITH_MTP, "<graph_mtp"),
    ],
)
def test_the_lists_of_architectures_are_those_in_llama_cpps_source(listed, sign):
    source = llama_source.source_folder() / "src"
    names = dict(re.findall(r'\{ (LLM_ARCH_\w+),\s+"([^"]+)"', (source / "llama-arch.cpp").read_text("utf-8")))
    classes = re.findall(
        r"case (LLM_ARCH_\w+):\s+return new llama_model_(\w+)\(", (source / "llama-model.cpp").read_text("utf-8")
    )
    graphs = [text for path in source.glob("models/*.cpp") if sign in (text := path.read_text("utf-8"))]
    having = set(re.findall(r"llama_model_(\w+)::build_arch_graph", "".join(graphs)))
    if listed is not architectures.WITH_MTP:  # some take another's main graph
        header = (source / "models/models.h").read_text("utf-8")
        borrowers = re.findall(
            r"struct llama_model_(\w+) :(?:(?!\nstruct).)*using graph = llama_model_(\w+)::", header, re.S
        )
        having |= {name for name, lender in borrowers if lender in having}
    assert listed == {names[architecture] for architecture, name in classes if name in having}


def test_the_architectures_that_take_several_mtp_layers_are_those_in_llama_cpps_source():
    texts = {path.stem: path.read_text("utf-8") for path in llama_source.source_folder().glob("src/models/*.cpp")}
    several = {name for name, text in texts.items() if "<graph_mtp" in text and "n_layer_nextn == 1" not in text}
    assert {name.replace("-", "_") for name in several} == architectures.WITH_SEVERAL_MTP_LAYERS
