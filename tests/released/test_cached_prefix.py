"""Cached prefixes of the last release still serve their model. prefix-*.bin were written by commit 295555f."""

import hashlib
import os
import zlib
from pathlib import Path

import pytest

import edgespec
from edgespec import Loading, Sampling
from edgespec.machine import cpu

PROMPT = [5 + n * 7 % 300 for n in range(270)]  # the files hold the first 260
LAYERS = {"llama": 1, "hybrid": 2}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.fixture
def released_file(folder, kernels):
    """As that release would have labelled it here. The label has the model's path and time, and the kernels' build."""

    def place(family, model, kind="stock"):
        parts = [(str(model.resolve()), model.stat().st_size, model.stat().st_mtime_ns)]
        build = hashlib.sha256(b"its library").hexdigest()
        arithmetic = ("stock", cpu.identity()) if kind == "stock" else (kernels.chosen_set(), build)
        facts = parts, "0.3.38", *arithmetic, ("q8_0", (), 0, None, ())
        identity = hashlib.sha256(repr((1, facts)).encode()).digest()
        data = bytearray(Path(__file__).with_name(f"prefix-{family}.bin").read_bytes())
        data[12:44] = identity
        data[-4:] = zlib.crc32(data[:-4]).to_bytes(4, "little")
        path = folder / f"{identity.hex()[:16]}-{hashlib.sha256(repr(PROMPT[:260]).encode()).hexdigest()[:16]}.prefix"
        path.write_bytes(data)
        return path

    return place


@pytest.fixture
def reply_of(folder, notices):
    def reply(model, prompt=PROMPT, **loading):
        usual = {"cache_dir": folder, "cache_type": "q8_0", "gpu_layers": 0, "parallel": 1, "kernels": "stock"}
        loading = Loading(**usual | loading)
        with edgespec.load(model, None, loading, on_notice=notices.append) as engine:
            return engine.generate(prompt, Sampling(temperature=0, max_tokens=1, logit_bias={9: 100}, logprobs=0))

    return reply


@pytest.mark.parametrize("family", LAYERS)
def test_it_opens_whole(tiny, released_file, reply_of, folder, notices, family):
    old = released_file(family, model := tiny(family, layers=LAYERS[family]))
    content = old.read_bytes()
    first, second, fresh = (reply_of(model, cache_dir=at) for at in (folder, folder, None))
    assert [reply.stats.prompt_tokens_read for reply in (first, second, fresh)] == [10, 10, 270] and not notices
    assert first.logprobs[0].logprob == pytest.approx(fresh.logprobs[0].logprob, abs=0.05)  # another CPU wrote it
    assert [file.read_bytes()[44:-4] for file in folder.iterdir()] == [content[44:-4]] and not old.exists()


@pytest.mark.parametrize("family", LAYERS)
def test_it_does_not_serve_weights_that_came_later_with_the_same_size_and_time(
    tiny, released_file, reply_of, notices, family
):
    model, other = (tiny(family, layers=LAYERS[family], seed=seed) for seed in (0, 1))
    old, written = released_file(family, model), model.stat().st_mtime_ns
    os.utime(old, ns=(written - 10**9,) * 2)
    os.utime(other.replace(model), ns=(written, written))
    assert reply_of(model).stats.prompt_tokens_read == 270
    assert not old.exists() and "is removed" in notices[0]


@pytest.mark.parametrize("family", LAYERS)
@pytest.mark.parametrize("written_by", ["auto", "stock"])
def test_our_kernels_round_in_another_way_and_leave_it(tiny, released_file, reply_of, notices, family, written_by):
    old = released_file(family, model := tiny(family, layers=LAYERS[family]), written_by)
    assert reply_of(model, kernels="auto").stats.prompt_tokens_read == 270 and old.exists() and not notices


def test_nor_weights_that_the_release_had_already_mistaken_for_its_own(tiny, released_file, reply_of):
    old = released_file("llama", model := tiny(layers=1, seed=1))
    assert reply_of(model).stats.prompt_tokens_read == 270 and not old.exists()


def test_it_waits_for_a_context_that_holds_it_and_counts_towards_the_limit(tiny, released_file, reply_of):
    old = released_file("llama", model := tiny(layers=1))
    reply_of(model, [5], context_size=200)
    assert old.exists()
    reply_of(tiny(layers=1, seed=1), [5], cache_dir_bytes=1000)
    assert not old.exists()
