from contextlib import closing

import gguf
import numpy as np
import pytest
from helpers import EIGHT, PLAIN, ask, check_refusal
from numpy.testing import assert_array_equal
from tiny_models import HIDDEN, TOKENS

from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.skipping import Skipper
from edgespec.planner.theory import speed_ups
from edgespec.selfdraft import cut, make

TEXT = np.random.default_rng(0).integers(5, len(TOKENS), 80).tolist()


@pytest.mark.parametrize("family", cut.ARCHITECTURES)
def test_the_written_file_behaves_as_the_search_assumed(tiny, load, kernels, tmp_path, family):
    """Gemma's layers differ by their number, in their window and their rotation, and must keep their kind."""
    source, skipper = tiny(family, layers=8), Skipper()
    model = load(source, kernels, watcher=skipper.callback)
    whole = model.feed(TEXT, 8).copy()
    model.truncate(0)
    skipper.skip([1, 2, 4])
    cut.write_without(source, tmp_path / "cut.gguf", [1, 2, 4])
    assert_array_equal(written := load(tmp_path / "cut.gguf", kernels).feed(TEXT, 8), model.feed(TEXT, 8))
    assert not np.allclose(written, whole, atol=0.1)


def test_metadata_with_a_value_for_each_layer_is_rewritten(tiny, tmp_path):
    source = tiny(layers=4, metadata={"feed_forward_length": [HIDDEN, 1, 2, 3]})
    cut.write_without(source, tmp_path / "cut.gguf", [1])
    fields = gguf.GGUFReader(tmp_path / "cut.gguf").fields
    assert [fields[f"llama.{key}"].contents() for key in ("block_count", "feed_forward_length")] == [3, [HIDDEN, 2, 3]]


def test_the_search_sees_that_two_layers_stand_in_for_each_other():
    harm, calls = {1: 0.01, 2: 0.02, 3: 0.1, 4: 0.5, 5: 0.6, 6: 0.2}, []

    def agreement(dropped):
        calls.append(dropped)
        return np.prod([1 - harm[layer] for layer in dropped]) * (0.1 if {1, 2} <= set(dropped) else 1)

    assert make.choose_layers(list(harm), 3, agreement) == [1, 3, 6]
    assert len(calls) == make.evaluations(len(harm), 3)


def test_predicted_gain():
    assert max(speed_ups(0.5, 0.1, [1, 1, 1])) == pytest.approx(1.75 / 1.2)
    assert max(speed_ups(0.4, 0.75, [1, 1, 1])) == 1


def test_make_draft_writes_a_requantised_draft_that_runs(cli, tiny, engine, tmp_path):
    source, output = tiny(layers=8), tmp_path / "brouillon né.gguf"
    done = cli("make-draft", source, "-o", output, "--type", "q4_0")
    assert (done.returncode, done.stdout) == (0, f"{output}\n")
    assert all(words in done.stderr for words in ("Dropped 2 of 8", "Acceptance", "Predicted speed-up"))
    with closing(ModelFile(output)) as file:
        assert file.setting("block_count") == "6" and file.size < source.stat().st_size / 2
    pair = engine(source, output)
    assert ask(pair, "hi", EIGHT, max_tokens=20).tokens == ask(pair, "hi", PLAIN, max_tokens=20).tokens


def test_make_draft_refuses_what_it_cannot_do_and_overwrites_nothing(cli, tiny, tmp_path):
    source, output = tiny(layers=4), tmp_path / "draft.gguf"
    check_refusal(cli("make-draft", tiny("hybrid", layers=4), "-o", output), 1, "lfm2", "cannot be cut")
    check_refusal(cli("make-draft", source, "-o", output, "--drop", 3), 2, "--drop", "1 to 2")
    check_refusal(cli("make-draft", source, "-o", source), 1, "exists already")
    check_refusal(cli("make-draft", source, "-o", tmp_path / "absent" / "draft.gguf"), 1, "folder")
    assert not output.exists()
