"""An engine's passes all run on one set of threads, with OpenMP or without."""

import ctypes
import os
import sys
from pathlib import Path

import pytest
from helpers import EIGHT, ask
from tiny_models import write_eagle

from edgespec.llama.threads import ThreadPool
from edgespec.model import Feed


@pytest.fixture
def pools(monkeypatch):
    """Those that have been made."""
    made, make = [], ThreadPool.__init__
    monkeypatch.setattr(ThreadPool, "__init__", lambda pool, threads: made.append(pool) or make(pool, threads))
    return made


def state_of(pool):
    """ggml notes at the start of a pool which graph it computes."""
    return ctypes.string_at(pool._pool, 128)


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("model", ["target", "draft"])
def test_a_pass_runs_on_the_engines_only_pool_which_is_freed_with_it(tiny, engine, pools, model, kernels):
    opened = engine(tiny(), tiny(), threads=2, kernels=kernels)
    (pool,) = pools
    unused = state_of(pool)
    getattr(opened.models, model).slots[0].feed([5, 6], 1)
    assert state_of(pool) != unused
    opened.close()
    assert pool._pool is None


@pytest.mark.parametrize("head", ["eagle", "mtp"])
def test_a_head_is_served_by_its_targets_pool(tiny, engine, pools, tmp_path, monkeypatch, head):
    served, serve = [], ThreadPool.serve_context
    monkeypatch.setattr(ThreadPool, "serve_context", lambda pool, context: served.append(pool) or serve(pool, context))
    files = (tiny(), write_eagle(tmp_path / "head.gguf")) if head == "eagle" else (tiny("mellum", layers=3),)
    assert ask(engine(*files, threads=2), "hi", EIGHT, max_tokens=10).stats.drafted
    assert served == 2 * pools


@pytest.mark.skipif(sys.platform != "linux", reason="lists threads in /proc")
def test_no_pass_starts_threads_of_its_own(tiny, engine):
    models, seen = engine(tiny(), tiny(), threads=3).models, []

    def look():
        """ggml calls this in the middle of a wide pass."""
        seen.append({path.name for path in Path("/proc", str(os.getpid()), "task").iterdir()})

    models.target.slots[0].feed([5], 1)  # OpenMP starts its threads when they are first needed
    look()
    for model in (models.target, models.draft, models.target):
        model.run([Feed(model.slots[0], [5] * 20, 1)], look)
    assert len(seen) > 3 and set.union(*seen) == seen[0]
