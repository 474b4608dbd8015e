import json

import numpy as np
import pytest
from helpers import check_refusal
from tiny_embedders import random_texts, write_embedder

from edgespec import Embedder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with Embedder(write_embedder(tmp_path_factory.mktemp("model") / "embedder.gguf", context=128)) as embedder:
        yield embedder


def test_texts_files_and_lines_get_their_vectors_in_order(cli, model, tmp_path):
    (tmp_path / "é note.md").write_bytes(b"\xef\xbb\xbfc\r\nd\r\n")
    (tmp_path / "lines.txt").write_bytes(b"\xef\xbb\xbfe\r\n\r\nf g")
    (tmp_path / "items.jsonl").write_text('{"id": 7, "text": "h\\ni"}\n"j"\n')
    sources = "-i", "lines.txt", "-i", "items.jsonl", "-f", "é note.md"
    done = cli("embed", model.model, "a", "b", *sources, "--prefix", "q ", "--dimensions", 9, cwd=tmp_path)
    lines = list(map(json.loads, done.stdout.splitlines()))
    expected = model.embed([f"q {text}" for text in ("a", "b", "c\nd", "e", "f g", "h\ni", "j")], dimensions=9)
    assert np.array_equal(np.array([line.pop("embedding") for line in lines], np.float32), expected)
    assert lines[1:6] == [
        {"index": 1},
        {"index": 2, "file": "é note.md"},
        {"index": 3, "file": "lines.txt", "line": 1},
        {"index": 4, "file": "lines.txt", "line": 3},
        {"index": 5, "file": "items.jsonl", "line": 1, "id": 7},
    ]
    assert done.stderr == "Note: Blank lines get no vector, and lines.txt has 1.\n"


def test_piped_lines_become_an_array_with_progress(cli, model, tmp_path):
    texts, output = [*random_texts(200), "a " * 500], tmp_path / "vectors.npy"
    piped = "\n".join(texts).encode()
    check_refusal(cli("embed", model.model, "-o", output, stdin=piped), 1, "Line 201 of the piped input", "--truncate")
    assert not list(tmp_path.glob("*vectors*"))
    done = cli("embed", model.model, "-o", output, "--truncate", "--no-normalize", stdin=piped)
    assert "Embedding: 1 of 201" in done.stderr and "has 201 vectors" in done.stderr and done.stdout == ""
    assert np.array_equal(np.load(output), model.embed(texts, truncate=True, normalize=False))
    check_refusal(cli("embed", model.model, "a", "-o", output), 1, "exists already")


def test_bad_input_is_refused(cli, model, tiny, tmp_path):
    (items := tmp_path / "items.jsonl").write_text('{"body": "a"}')
    check_refusal(cli("embed", model.model, "-i", items), 1, "Line 1 of", "has no text")
    check_refusal(cli("embed", model.model, stdin="é".encode("latin-1")), 1, "not UTF-8")
    check_refusal(cli("embed", model.model, "caf\udce9"), 1, "not UTF-8")
    check_refusal(cli("embed", model.model), 1, "no text to embed")
    check_refusal(cli("embed", model.model, "-i", tmp_path / "none"), 1, "Cannot read")
    check_refusal(cli("embed", model.model, "a", "-o", "out.csv"), 2, ".npy or .jsonl")
    check_refusal(cli("embed", tiny(), "a"), 1, "generates text", "edgespec run")
    check_refusal(cli("run", model.model, "-p", "a"), 1, "embedding model", "edgespec embed")
