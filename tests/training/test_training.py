"""edgespec train: each kind for seconds, on tiny models."""

import functools
import importlib.util
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from helpers import AUTO, PLAIN, ask, check_refusal
from tiny_families import Family, attention, feed_forward, norms
from tiny_models import write_model

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.llama.files.quantize import quantize
from edgespec.llama.heads.layer_head import Reading, Step
from edgespec.machine import memory
from edgespec.message import Message
from edgespec.settings import TRAINED_KINDS, Speculation
from edgespec.store import trained

if not importlib.util.find_spec("torch") and not os.environ.get("CI"):
    pytest.skip("needs the train extra", allow_module_level=True)

import torch

from edgespec.training import batches, corpus, fit, prompts
from edgespec.training.distill import Distilled
from edgespec.training.eagle import Eagle
from edgespec.training.material import Material, taps_for
from edgespec.training.student import Lesson
from edgespec.training.train import Order, train, write_file

QUESTIONS = Material([[Message("user", f"question {number}")] for number in range(51)])
# Fitting takes time in proportion to the weights, and this has a sixth of the usual tiny model's.
NARROW = Family("llama", [norms(128, "attn_norm", "ffn_norm") | attention(128, 32) | feed_forward(128, 128)], width=128)
write_narrow = functools.partial(write_model, family=NARROW, metadata={"feed_forward_length": 128})


@pytest.fixture(scope="module", autouse=True)
def whatever_the_machines_speed():
    """Fitting ends after some passes over the corpus, and long before its time does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "MAX_EPOCHS", 1)
        patch.setitem(fit.BATCH_TOKENS, "cpu", 256)
        patch.setattr(fit, "bfloat16_is_faster", lambda _: False)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a target, a coarser copy, a draft that shares its first layer, and a corpus."""
    folder = tmp_path_factory.mktemp("training")
    write_narrow(folder / "target.gguf", layers=3, name="Tiny")
    write_narrow(folder / "small.gguf", layers=1, kind=Kind.Q4_0)
    quantize(folder / "target.gguf", folder / "coarser.gguf", "q4_k_m", lambda *_: None)
    run(folder, None)
    return folder


def run(folder, kind, output=None, progress=lambda *_: None, notify=print, **changes):
    draft = folder / "small.gguf" if kind == "distill" else None
    order = {"target": folder / "target.gguf", "kind": kind, "draft": draft, "output": output, "material": QUESTIONS}
    order |= {"work": folder / "work", "minutes": 600, "tokens": 10_000, "threads": None}
    return train(Order(**order | changes), notify, progress)


def corpus_in(folder):
    (found,) = (folder / "work").iterdir()
    return corpus.Corpus(found)


@pytest.fixture(scope="module", params=TRAINED_KINDS)
def made(request, folder):
    output = folder / request.param / "draft.gguf"
    output.parent.mkdir()
    return request.param, output, run(folder, request.param, output)


def test_it_learns_and_is_as_right_at_run_time_as_in_training(made):
    _, _, result = made
    assert result.trial.positions > 200 and result.acceptance > 0.05  # chance is 0.003
    assert result.trial.acceptances[0] == pytest.approx(result.acceptance, abs=0.06)


def test_it_runs_with_the_text_of_plain_decoding(made, folder, engine, kernels):
    kind, output, _ = made
    loaded, method = engine(folder / "target.gguf", output, always_plans=True), kind.replace("distill", "draft")
    for temperature in (0.0, 0.7):
        ways = PLAIN, Speculation(methods=(method,), draft_length=3), AUTO
        plain, chain, planned = (ask(loaded, "question 3", way, temperature, seed=2, max_tokens=80) for way in ways)
        assert plain.tokens == chain.tokens == planned.tokens and 0 < chain.stats.sources[method] < chain.stats.drafted


def test_another_quantisation_takes_it_and_another_target_refuses_it_by_name(made, folder, engine, tmp_path):
    _, output, _ = made
    assert engine(folder / "coarser.gguf", output).draft == output
    with pytest.raises(EdgespecError, match="it was trained for Tiny, and this is Other"):
        engine(write_narrow(tmp_path / "other.gguf", layers=3, seed=1, name="Other"), output)
    (newer := tmp_path / "newer.gguf").write_bytes(
        output.read_bytes().replace(b"draft.version\4\0\0\0\1", b"draft.version\4\0\0\0\2")
    )
    with pytest.raises(EdgespecError, match="version 2"):
        engine(folder / "target.gguf", newer)


@pytest.mark.parametrize("made", ["distill"], indirect=True)
def test_distilling_raises_acceptance_and_changes_only_scales(made, folder):
    _, output, result = made
    assert result.acceptance > result.acceptance_before
    before, after = (
        Header(path).data("blk.0.ffn_up.weight").reshape(-1, 18) for path in (folder / "small.gguf", output)
    )
    assert (before[:, 2:] == after[:, 2:]).all() and (before[:, :2] != after[:, :2]).any()


def correlation(ours, theirs):
    return np.corrcoef(ours.detach().numpy().ravel(), np.ravel(theirs))[0, 1]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_training_codes_layers_are_llama_cpps(folder, tiny, load, family):
    header, example = Header(path := tiny(family)), corpus.load(corpus_in(folder).files()[0])
    student = Distilled(Lesson(header, header, corpus_in(folder), ()))
    ours = student.logits(student.guesses(batches.join([example, example], 0, torch.device("cpu")), 0)[0].states)
    assert correlation(ours[-20:], load(path, None).feed(example.tokens.tolist(), 20)) > 0.999


def test_eagles_later_steps_in_training_are_those_of_a_real_draft(folder, engine, tmp_path):
    torch.manual_seed(0)
    target = engine(folder / "target.gguf").models.file
    student = Eagle(Lesson(target, None, corpus_in(folder), taps_for(target)))
    write_file(student, trained.Record("eagle", "Tiny", trained.fingerprint(target), 0.0), tmp_path / "head.gguf")
    example = corpus.load(corpus_in(folder).files()[0])
    steps = [
        student.logits(guess.states) for guess in student.guesses(batches.join([example], 1, torch.device("cpu")), 1)
    ]
    loaded, tokens = engine(target.path, tmp_path / "head.gguf", parallel=1), example.tokens.tolist()
    loaded.slot.feed(tokens, 0)
    head, last, guessed = loaded.models.speculator.drafters["eagle"]._head, 12, []
    reading = Reading(0, tokens[: last + 1], loaded.slot.states_before_last(tokens[: last + 1]))
    for depth, ours in enumerate(steps):
        [(logits, _, state)] = head.run([Step(reading, tuple(tokens[last + 1 : last + 1 + depth]), guessed)])
        fits = [correlation(any_step[last - 1 + depth], logits) for any_step in steps]
        assert correlation(ours[last - 1 + depth], logits) == max(fits) > 0.9, fits
        guessed.append(state)


def test_the_corpus_has_what_the_target_gives_alone_and_held_out_prompts_stay_out(folder, load, kernels):
    found = corpus_in(folder)
    model = load(folder / "target.gguf", kernels, taps=taps_for(Header(folder / "target.gguf")))
    openings = {}
    for side in ("train", "held"):
        examples = list(map(corpus.load, found.files(side)))
        openings[side] = {tuple(e.tokens[: e.scored.argmax()]) for e in examples}
        model.truncate(0)
        assert model.feed(tokens := examples[-1].tokens.tolist(), 1)[0].argmax() == examples[-1].top_ids[-1, 0]
        assert (corpus.to_bfloat16(np.array(model.states_before_last([*tokens, 0]))) == examples[-1].states).all()
    assert len(openings["held"]) >= 2 and not openings["held"] & openings["train"]


@pytest.mark.parametrize("stage", ["Writing text", "Fitting"])
def test_it_goes_on_after_an_interruption(folder, tmp_path, stage):
    def interrupt(current, done, total):
        if current == stage and done > total // 2:
            raise KeyboardInterrupt

    shares, output = [], tmp_path / "draft.gguf"
    settings = {"work": tmp_path / "work", "tokens": 2000, "material": Material(texts=["abc de " * 400])}
    with pytest.raises(KeyboardInterrupt):
        run(folder, "medusa", output, interrupt, **settings)
    assert not output.exists()
    run(folder, "medusa", output, lambda current, done, _: current == stage and shares.append(done), **settings)
    assert shares[0] > 400 and output.exists() and not list(tmp_path.rglob("*.pt"))


def test_what_cannot_work_is_refused_before_any_text_is_written(folder, tiny, tmp_path, monkeypatch):
    cases = [
        ("eagle", {"target": tiny("phi3")}, "hidden states of phi3"),
        ("kangaroo", {"target": tiny("experts")}, "cannot be trained"),
        ("distill", {"draft": tiny(kind=Kind.F16)}, "f16 weights"),
        ("medusa", {"material": Material([[Message("user", "one")]])}, "two prompts"),
        ("medusa", {"tokens": 10**12}, "GB in .* is free"),
    ]
    for kind, changes, words in cases:
        with pytest.raises(EdgespecError, match=words):
            run(folder, kind, tmp_path / "draft.gguf", work=tmp_path / "work", **changes)
    monkeypatch.setattr(memory, "available", lambda: 10**7)
    with pytest.raises(EdgespecError, match="and 10 MB is available"):
        run(folder, "eagle", tmp_path / "draft.gguf", work=tmp_path / "work")
    assert not list(tmp_path.rglob("*.npz"))


def test_memory_that_runs_out_while_fitting_is_explained(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Eagle, "loss", lambda *_: torch.empty(1 << 58))
    with pytest.raises(EdgespecError, match="ran out of memory"):
        run(folder, "eagle", tmp_path / "draft.gguf")


def test_a_corpus_grows_only_when_it_is_given_more_time_or_more_tokens(folder, tmp_path):
    def tokens_after(**changes):
        run(folder, None, work=tmp_path / "work", **changes)
        return corpus_in(tmp_path).tokens()

    assert (first := tokens_after(tokens=5000)) + 100 >= 5000
    assert tokens_after(tokens=5000) == tokens_after(tokens=6000, minutes=1e-6) == first < tokens_after(tokens=6000)


def test_the_command_and_then_list_auto_and_rm_without_torch(cli, tmp_path, user_home):
    target, output = write_narrow(tmp_path / "tiny.gguf", layers=8, name="Tiny"), tmp_path / "ailleurs" / "tête.gguf"
    output.parent.mkdir()
    done = cli("train", target, "--kind", "medusa", "-o", output, "--tokens", 500, "--minutes", 0.1)
    assert done.stdout == f"{output}\n" and re.search(r"% at run time.*Predicted speed-up", done.stderr, re.DOTALL), (
        done
    )
    (row,) = json.loads(cli("list", "--json").stdout)
    assert (row["name"], row["trained"]) == ("trained/tête.gguf", "medusa for Tiny")

    program = [
        sys.executable,
        "-c",
        "import sys; sys.modules['torch'] = None; from edgespec.cli.main import main; main()",
    ]
    done = subprocess.run(
        [*program, "run", target, "-p", "hi", "-n", "9", "--draft-length", "2"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "The draft is trained/tête.gguf" in done.stderr
    assert (
        "The draft is"
        not in cli("run", write_narrow(tmp_path / "other.gguf", layers=8, seed=1), "-p", "hi", "-n", 1).stderr
    )
    assert cli("rm", row["name"]).returncode == 0 and output.exists()

    check_refusal(cli("train", target, "--kind", "eagle", "-o", output), 1, "exists already")
    check_refusal(cli("train", target, "--kind", "distill", "-o", "new.gguf"), 2, "--draft")
    check_refusal(cli("train", target, "--kind", "eagle"), 2, "-o")


def test_no_built_in_prompt_is_from_the_benchmark():
    from edgespec.cli.bench_runs import BUILT_IN, read_prompts

    def phrases(texts):
        return {
            tuple(words[at : at + 7])
            for text in texts
            for words in [text.lower().split()]
            for at in range(len(words) - 6)
        }

    ours, benchmark = prompts.built_in(), [m.content for prompt in read_prompts(BUILT_IN) for m in prompt.messages]
    assert len(ours) > 5000 and not phrases(ours) & phrases(benchmark)
