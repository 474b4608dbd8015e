"""What `list` and the search for a draft read from a large store, and that what they remember is never stale."""

import json
import os
import shutil

import pytest
from tiny_models import TOKENS, write_eagle

from edgespec.llama.files.header import Header, Parsed
from edgespec.store import drafts, gguf_files, header_cache, trained, trial

FOREIGN = [*TOKENS[:-50], *reversed(TOKENS[-50:])]


def enlarge(model):
    os.truncate(model, 8_000_000)
    return model


@pytest.fixture
def reads(monkeypatch):
    """The names of the files whose headers were read, or that were tried in a process of their own."""
    found, read = [], Parsed.__init__
    monkeypatch.setattr(Parsed, "__init__", lambda file, path: found.append(path.name) or read(file, path))
    monkeypatch.setattr(trial, "survives", lambda path: found.append(path.name) or "aborts" not in path.name)
    monkeypatch.setattr(header_cache, "FINE_TICK", 0)  # or a test would have to wait for its files to settle
    monkeypatch.setattr(header_cache, "COARSE_TICK", 0)
    return found


@pytest.fixture
def store(home, user_home, tiny, reads):
    (folder := home / "models").mkdir(parents=True)
    shutil.copy(tiny(layers=2).rename(folder / "small.gguf"), folder / "target.gguf")
    enlarge(folder / "target.gguf")
    return folder


@pytest.fixture
def listed(cli, reads):
    def drafts_by_name():
        reads.clear()
        return {row["name"]: row["draft"] for row in json.loads(cli("list", "--json").stdout)}

    return drafts_by_name


def test_a_second_list_reads_no_header_and_a_new_model_only_its_own(store, listed, reads, tiny):
    for name, options in {"foreign": {"tokens": FOREIGN, "template": None}, "aborts": {}}.items():
        tiny(layers=1, **options).rename(store / f"{name}.gguf")
    (store / "truncated.gguf").write_bytes((store / "small.gguf").read_bytes()[:-100])
    (repository := store / "hf.co/maker/m").mkdir(parents=True)
    enlarge(tiny(seed=1).rename(repository / "m-Q8_0.gguf"))
    write_eagle(repository / "eagle3-m-Q8_0.gguf")
    other, small = Header(enlarge(tiny(seed=2).rename(store / "other.gguf"))), Header(store / "small.gguf")
    record = gguf_files.typed(trained.Record("distill", "Other", trained.fingerprint(other), 0.5).metadata())
    tensors = gguf_files.copy_tensors(small, list(small.tensors))
    gguf_files.write_gguf(store / "tuned.gguf", gguf_files.copy_metadata(small.path) | record, tensors)

    first = listed()
    assert {name: draft for name, draft in first.items() if draft} == {
        "target.gguf": "small.gguf",
        "other.gguf": "tuned.gguf",
        "hf.co/maker/m:Q8_0": "hf.co/maker/m:eagle3-m-Q8_0.gguf",
    }
    assert listed() == first and reads == []
    shutil.copy(store / "target.gguf", store / "new.gguf")
    assert listed() == first | {"new.gguf": "small.gguf"} and set(reads) == {"new.gguf"}


def test_the_search_for_a_draft_reads_only_the_one_that_it_takes(store, reads, tiny):
    for number in range(5):
        tiny(layers=1, tokens=FOREIGN, template=None).rename(store / f"foreign-{number}.gguf")
    target = Header(store / "target.gguf")
    drafts.best(target)[1].close()
    reads.clear()
    drafts.best(target)[1].close()
    assert set(reads) == {"small.gguf"}


def test_a_file_that_is_rewritten_with_the_same_size_and_date_is_read_again(store, listed, tiny):
    small, stranger = store / "small.gguf", tiny(layers=2, tokens=FOREIGN).read_bytes().replace(b"chat_t", b"chat_x")
    assert listed()["target.gguf"] == "small.gguf"
    before = small.stat()
    small.write_bytes(stranger)
    os.utime(small, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert small.stat().st_size == before.st_size and listed()["target.gguf"] is None


def test_every_part_of_a_split_model_counts(store, listed, tiny):
    (store / "small.gguf").unlink()
    parts = [shutil.move(part, store) for part in sorted(tiny(tensors_per_part=8).parent.glob("*-of-*"))]
    assert listed()["target.gguf"] == os.path.basename(parts[0])
    os.truncate(parts[-1], 1000)
    assert listed()["target.gguf"] is None


def test_a_file_that_could_still_change_within_its_date_is_not_remembered(store, listed, reads, monkeypatch):
    monkeypatch.setattr(header_cache, "FINE_TICK", 1 << 60)
    monkeypatch.setattr(header_cache, "COARSE_TICK", 1 << 60)
    assert listed() == listed() and set(reads) == {"target.gguf", "small.gguf"}


def test_a_failure_that_may_pass_is_not_held_against_a_draft(store, listed, monkeypatch):
    def fail(*_):
        raise OSError(24, "Too many open files")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Parsed, "read_tokens", fail)
        assert listed()["target.gguf"] is None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial, "survives", lambda _: False)
        assert listed()["target.gguf"] is None
    name, draft = drafts.best(Header(store / "target.gguf"))
    draft.close()
    assert name == listed()["target.gguf"] == "small.gguf"


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, _: path.unlink(),
        lambda path, _: path.write_bytes(path.read_bytes()[:-9]),
        lambda path, _: path.write_bytes(path.read_bytes().replace(b"true", b"null")),
        lambda path, _: path.write_bytes(b"\xff"),
        lambda _, patch: patch.setattr(header_cache, "VERSION", header_cache.VERSION + 1),
    ],
    ids=["deleted", "cut short", "still JSON", "not text", "another version"],
)
def test_a_damaged_cache_is_made_again(store, listed, reads, home, monkeypatch, damage):
    right = listed()
    damage(home / "headers", monkeypatch)
    assert listed() == right and reads
    assert listed() == right and not reads


def test_a_cache_that_cannot_be_written_does_no_harm(store, listed, home):
    (home / "headers").mkdir()
    assert listed() == listed() == {"target.gguf": "small.gguf", "small.gguf": None}
    assert sorted(path.name for path in home.iterdir()) == ["headers", "models"]


def test_answers_about_files_that_have_gone_do_not_pile_up(store, listed, home, monkeypatch):
    monkeypatch.setattr(header_cache, "MOST_UNUSED", 2)
    sizes = []
    for _ in range(4):
        (store / "target.gguf").touch()
        listed()
        sizes.append((home / "headers").stat().st_size)
    assert sizes[3] <= sizes[1]
