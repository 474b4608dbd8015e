"""Programs and files from the last release keep working.

chat.json, costs.json and medusa.gguf were written by commit 638f21f, and the other files here by commit 295555f.
"""

import json
import shutil
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Kind
from surface import surface

from edgespec import Message
from edgespec.cli.chat import saved
from edgespec.machine import cpu
from edgespec.planner.cost_cache import CostCache
from edgespec.store.catalog import home

HERE = Path(__file__).parent
# Lines of the surface that were changed on purpose. CHANGELOG.md has the upgrade step for each.
CHANGED = {
    "ChatOptions(continue_final_message): keyword, default True",
    "edgespec batch --reasoning-format: default 'none'",
    "edgespec serve --max-queue: default 16",
    "edgespec serve --reasoning-format: default 'none'",
}


def test_nothing_is_missing_from_the_released_surface(tiny):
    model = tiny()
    released = set((HERE / "surface.txt").read_text("utf-8").splitlines())
    assert len(released) > 800 and released - surface(model.rename(model.with_name("tiny.gguf"))) == CHANGED


def test_a_saved_chat_opens_whole():
    assert saved.load(HERE / "chat.json") == [
        Message("system", "Be brief."),
        Message("user", "Un café ☕?\n\tTwo lines."),
        Message("assistant", "<think>hm</think>Oui."),
    ]


def test_a_trained_head_still_drafts(cli, tiny, kernels):
    command = "run", tiny(layers=3, name="Tiny"), "-p", "question 7", "--temp", 0, "-n", 200, "--json"
    plain = json.loads(cli(*command, "--spec", "off").stdout)
    drafted = json.loads(cli(*command, "--draft", HERE / "medusa.gguf", "--draft-length", 1).stdout)
    assert drafted["tokens"] == plain["tokens"] and drafted["stats"]["accepted"] > 3


@pytest.mark.parametrize(("choice", "still_hold"), [("auto", False), ("stock", True)])
def test_costs_are_kept_unless_the_kernels_have_changed(tiny, engine, kernels, choice, still_hold):
    path, settings = tiny(kind=Kind.Q8_0), {"kernels": choice, "threads": 1}
    target, file = engine(path, **settings).models.target, path.stat()
    released = target.kernels, 1, "f16", (0, []), target.placement.common_tokens, ()
    cache = CostCache(home() / "costs", (cpu.identity(), str(path.resolve()), file.st_size, file.st_mtime_ns, released))
    cache._path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(HERE / "costs.json", cache._path)
    assert bool(engine(path, **settings).models.planner.experience.costs["target"].curves) == still_hold


def test_a_cost_cache_is_read(tmp_path):
    cache = CostCache(tmp_path, "this")
    shutil.copy(HERE / "costs.json", cache._path)
    assert cache.load().curve(100).seconds(128) == pytest.approx(0.076415, rel=1e-4)
