"""A command runs the model that it was given, and batch records that one."""

import json
import shlex

import click
import pytest
from click.testing import CliRunner

from edgespec import EdgespecError
from edgespec.cli import main, opening
from edgespec.progress import no_progress
from edgespec.store import digests

LINE = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 1}}


def respelled(line):
    return main.cli.resolve_command(click.Context(main.cli), shlex.split(line))[2]


@pytest.mark.parametrize("line", ["run a.gguf -m b.gguf", "run -hf a/b smollm2:135m hi", "run hf.co/a/b -m b.gguf"])
def test_a_second_name_of_a_model_does_not_become_the_prompt(line):
    with pytest.raises(click.UsageError, match="both name the model"):
        respelled(line)


def test_a_number_after_draft_is_llama_cpps_length(capsys):
    assert respelled("run -m a -md b --draft 16 'what is a.gguf'") == ["--draft", "b", "--", "a", "what is a.gguf"]
    assert "no effect: --draft 16" in capsys.readouterr().err


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setattr(opening.aborts, "report", lambda _: None)  # it would end pytest's process at an abort
    (requests := tmp_path / "in.jsonl").write_text(json.dumps(LINE))
    flags = ["-i", requests, "-o", tmp_path / "out.jsonl", "--draft", "none"]
    return lambda *words: CliRunner().invoke(main.cli, map(str, ["batch", *words, *flags]), catch_exceptions=False)


def test_batch_writes_nothing_for_a_model_that_was_replaced_after_its_digest(batch, tiny, tmp_path, monkeypatch):
    model, other, load = tiny(), tiny(seed=1), opening.open_engine
    monkeypatch.setattr(opening, "open_engine", lambda spec: other.replace(model) and load(spec))
    with pytest.raises(EdgespecError, match="changed while it loaded"):
        batch(model)
    assert not (tmp_path / "out.jsonl").read_bytes()


def test_batch_refuses_a_wrong_adapter_as_run_does(batch, tiny, tmp_path):
    with pytest.raises(EdgespecError, match="is a folder"):
        batch(tiny(), "--lora", tmp_path)


def test_a_damaged_record_of_a_digest_is_not_believed(tiny, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_AFTER", 0)
    right = digests.digest_of(model := tiny(), no_progress)
    (note,) = (digests.home() / "digests").iterdir()
    whole = note.read_bytes()
    for damaged in (bytes([whole[0] ^ 1]) + whole[1:], bytes(4), b""):
        note.write_bytes(damaged)
        assert digests.digest_of(model, no_progress) == right and note.read_bytes() == whole
