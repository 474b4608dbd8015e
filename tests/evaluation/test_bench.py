import json
from collections import Counter

import pytest
from helpers import check_refusal

from edgespec.evaluation import bench
from edgespec.replies import Reply, Stats

LINES = [
    {"id": "a", "category": "[bold]café", "messages": [{"role": "user", "content": "hello there"}]},
    {"messages": [{"role": "system", "content": "be brief"}, {"role": "user", "content": "why"}]},
]


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "mes requêtes.jsonl"
    path.write_text("\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in LINES), "utf-8-sig")
    return path


def test_json_compares_kernels_methods_and_drafts_and_recommends_the_fastest(cli, tiny, prompts, kernels):
    target, first, second = tiny(), tiny(seed=1), tiny(seed=2)
    done = cli("bench", target, "--draft", first, "--draft", second, "--prompts", prompts, "-n", 12, "--json")
    summary = json.loads(done.stdout)
    settings = {setting["name"]: setting for setting in summary["settings"]}
    ours = ["plain", "lookup", "recycle", "lookahead", "auto"]
    ours += [f"{spec} with {draft.name}" for spec in ("draft", "auto") for draft in (first, second)]
    assert set(settings) == {"stock, plain", f"stock, auto with {first.name}", *(f"edgespec, {name}" for name in ours)}
    for name, setting in settings.items():
        assert setting["kernels"] == ("stock" if name.startswith("stock") else kernels.chosen_set())
        assert list(setting["categories"]) == ["[bold]café", "all"]
        assert setting["same_as_plain"] == 2 or name.startswith("stock")
    fastest = max(settings, key=lambda name: settings[name]["tokens_per_second"])
    assert all((str(draft) in summary["recommended"]) == (draft.name in fastest) for draft in (first, second))


def test_the_table(cli, tiny, prompts):
    done = cli("bench", tiny(), "--prompts", prompts, "-n", 8, "--kernels", "stock", "--spec", "lookup,recycle")
    assert all(
        words in done.stdout for words in ("stock, plain", "stock, lookup,recycle", "[bold]café", "Fastest here")
    )


def test_bad_input(cli, tiny, prompts, tmp_path):
    model, bad = tiny(), tmp_path / "bad.jsonl"
    for content, words in [
        ("", "no prompts"),
        ("\n{oops", "line 2"),
        ('{"id": 1}', "lacks 'messages'"),
        ("[1]", "line 1"),
    ]:
        bad.write_text(content)
        check_refusal(cli("bench", model, "--prompts", bad), 1, words)
    check_refusal(cli("bench", bad, "--prompts", prompts), 1, "not a GGUF")
    check_refusal(cli("bench", model, "--prompts", prompts, "-c", 8), 1, "no room")
    check_refusal(cli("bench", model, "--spec", "draft"), 2, "--draft")


def test_settings_take_turns_in_a_changing_order():
    calls = []
    runners = {name: lambda prompt, name=name: calls.append(name + prompt) for name in "AB"}
    bench.alternate(runners, ["1", "2", "3"], 1, lambda *_: None)
    assert calls == ["A1", "B1", "B2", "A2", "A3", "B3"]


def test_speed_is_the_geometric_mean_of_medians():
    def replies(*speeds):
        return [Reply(1, stats=Stats(sources=Counter(plain=2), seconds=1 / speed)) for speed in speeds]

    assert bench.speed([replies(1, 2, 99), replies(8), [Reply(1, tokens=[0])]]) == pytest.approx(4)


def test_plot(cli, tiny, prompts, tmp_path):
    done = cli("bench", tiny(), "--prompts", prompts, "-n", 8, "--spec", "lookup", "--plot", tmp_path / "speed.svg")
    picture = (tmp_path / "speed.svg").read_text("utf-8")
    assert done.returncode == 0 and all(
        words in picture for words in ("[bold]café", "stock kernels", "edgespec, lookup")
    )
