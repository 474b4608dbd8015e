"""Prefixes that outlast the process."""

import os
import random
import signal
import stat
import subprocess
import sys

import pytest
from helpers import OpenEngine, ask, check_refusal
from servers import serving
from tiny_models import write_eagle

from edgespec.engine.caching import disk_cache


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "the cäche"


@pytest.fixture
def once(folder, notices):
    """The reply of an engine that lives for one prompt."""

    def answer(path, prompt, draft=None, **loading):
        with OpenEngine(path, draft, notices.append, **{"cache_dir": folder} | loading) as engine:
            return ask(engine, prompt, max_tokens=12, ignore_eos=True)

    return answer


def text(seed, length=600):
    return "".join(random.Random(seed).choices("abcdefgh", k=length))


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
def test_after_a_restart_the_prompt_is_not_read_and_the_text_is_the_same(tiny, once, folder, family):
    first, second = (once(path, text(0)) for path in [tiny(family, layers=3)] * 2)
    assert first.stats.prompt_tokens_read > 600 and second.stats.prompt_tokens_read < 40
    assert second.tokens == first.tokens
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}


def test_a_head_gets_its_hidden_states_back(tiny, once, tmp_path):
    path, head = tiny(), write_eagle(tmp_path / "eagle.gguf")
    first, second = (once(path, text(0), head) for _ in range(2))
    assert second.stats.prompt_tokens_read == 1 and second.tokens == first.tokens


def test_a_prompt_that_only_begins_alike_gains_its_beginning(tiny, once):
    once(path := tiny(), text(0) + text(1, 100))
    other = once(path, text(0) + text(2, 100))
    assert 100 < other.stats.prompt_tokens_read < 150
    assert other.tokens == once(path, text(0) + text(2, 100), cache_dir=None).tokens


def test_another_model_or_cache_type_gains_nothing(tiny, once):
    once(path := tiny(), text(0))
    assert once(tiny(seed=1), text(0)).stats.prompt_tokens_read > 600
    assert once(path, text(0), cache_type="q8_0").stats.prompt_tokens_read > 600
    assert once(path, text(0)).stats.prompt_tokens_read == 1


@pytest.mark.parametrize("place", [0, 8, 12, 44, 2070, 50_000, -1, None], ids=str)
def test_a_damaged_or_foreign_file_is_skipped(tiny, once, folder, notices, place):
    first = once(path := tiny(), text(0))
    data = bytearray((file := next(folder.iterdir())).read_bytes())
    if place is None:
        del data[1000:]
    else:
        data[place] ^= 1
    file.write_bytes(data)
    second = once(path, text(0))
    assert second.stats.prompt_tokens_read > 600 and second.tokens == first.tokens
    assert ["is skipped" in notice for notice in notices] == [True]


def test_the_folder_keeps_to_its_limit_and_other_files_stay(tiny, once, folder):
    once(path := tiny(), text(0))
    limit = int(2.5 * next(folder.iterdir()).stat().st_size)
    (folder / "notes.prefix").write_text("mine")
    read = [once(path, text(seed), cache_dir_bytes=limit).stats.prompt_tokens_read > 1 for seed in (1, 0, 2, 0, 1)]
    assert read == [True, False, True, False, True]
    assert sum(file.stat().st_size for file in folder.iterdir()) <= limit and (folder / "notes.prefix").exists()


def test_a_kill_while_saving_loses_only_that_entry(tiny, once, folder):
    once(path := tiny(), text(0))
    program = (
        "import os, sys, edgespec; from edgespec.engine.caching import prefix_files\n"
        "def write(file, *_): file.write(b'half'); file.flush(); os.kill(os.getpid(), 9)\n"
        "prefix_files.write = write\n"
        "with edgespec.load(sys.argv[1], None, edgespec.Loading(cache_dir=sys.argv[2])) as engine:\n"
        "    engine.chat(sys.argv[3], edgespec.Sampling(max_tokens=1))"
    )
    longer = text(0) + text(1)
    assert subprocess.run([sys.executable, "-c", program, path, folder, longer]).returncode == -signal.SIGKILL
    os.utime(left := next(folder.glob(f"{disk_cache.SCRATCH}*")), (0, 0))
    assert 600 < once(path, longer).stats.prompt_tokens_read < 650 and not left.exists()


def test_forget_empties_it(tiny, once, folder, engine):
    once(path := tiny(), text(0))
    engine(path, cache_dir=folder).forget()
    assert not list(folder.iterdir())


def test_a_server_saves_its_last_turn_when_it_is_told_to_stop(tiny, folder):
    def cached(prompt):
        request = {"prompt": prompt, "max_tokens": 1}
        return server.http.post("/v1/completions", json=request).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    arguments = tiny(), "--cache-dir", folder
    with serving(*arguments, stop=signal.SIGTERM) as server:
        assert cached(text(0)) == 0 and cached(text(0) + text(1, 100)) >= 600
    with serving(*arguments) as server:
        assert cached(text(0) + text(1, 100)) >= 700


def test_a_folder_that_cannot_be_used_is_refused(tiny, cli):
    check_refusal(cli("run", path := tiny(), "-p", "hi", "--cache-dir", path), 1, "Cannot keep a cache", "--cache-dir")
