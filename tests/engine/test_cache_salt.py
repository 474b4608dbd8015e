"""Requests share what was read only if their salts are equal, and only if they ask to."""

import numpy as np
import pytest
from helpers import PLAIN, OpenEngine
from tiny_heads import write_pair
from tiny_models import TOKENS, write_eagle

from edgespec import Prompt, Sampling, Speculation
from edgespec.engine.engine_request import EngineRequest
from edgespec.engine.stream import Multiplexer, whole_reply
from edgespec.llama.heads.pairs import HeldPairs

SECRET, OTHER = (np.random.default_rng(seed).integers(5, len(TOKENS), 300).tolist() for seed in (0, 1))
ALL = len(SECRET)


def submit(engine, tokens=SECRET, speculation=PLAIN, max_tokens=3, **scope):
    sampling = Sampling(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    return engine.core.submit(EngineRequest(Prompt(tuple(tokens)), sampling, speculation, **scope))


def read(engine, tokens=SECRET, **scope):
    return whole_reply(submit(engine, tokens, **scope)).stats.prompt_tokens_read


@pytest.mark.parametrize(
    "loading", [{"parallel": 4}, {"parallel": 1, "saved_cache_bytes": 1 << 28}], ids=["slots", "copies"]
)
def test_each_salt_finds_its_own_text_and_no_other(tiny, engine, kernels, loading):
    model, salts = engine(tiny(), **loading), ["a", "", "b\ud83c"]
    assert [read(model, cache_salt=salt) for salt in salts * 2] == [ALL] * 3 + [1] * 3
    assert [read(model, cache_salt=salt, reuses_cache=False) for salt in salts] == [ALL] * 3
    assert read(model, cache_salt="a") == 1


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_a_lone_slot_is_emptied_for_another_salt(tiny, engine, family):
    model = engine(tiny(family, layers=3), parallel=1)
    reply = whole_reply(submit(model, cache_salt="a"))
    longer = SECRET + reply.tokens
    assert read(model, longer, cache_salt="b") == len(longer)
    assert read(model, [*longer, *OTHER[:9]], cache_salt="b", reuses_cache=False) == len(longer) + 9


@pytest.mark.parametrize(
    ("scope", "shares"), [({}, True), ({"cache_salt": "b"}, False), ({"reuses_cache": False}, False)]
)
def test_nobody_waits_for_a_prefix_that_it_may_not_share(tiny, engine, kernels, scope, shares):
    model = engine(tiny(), parallel=2)
    with Multiplexer() as reader:
        reader.add(submit(model), None)
        reader.add(second := submit(model, **scope), None)
        list(reader.step())
        assert model.core.activity().waiting == shares
        while reader.streams:
            list(reader.step())
    assert second.reply.stats.prompt_tokens_read == (1 if shares else ALL)


def test_on_disk_too_and_forget_clears_every_salt(tiny, tmp_path, notices):
    path, folder = tiny(), tmp_path / "cache"

    def after_a_restart(**scope):
        with OpenEngine(path, None, notices.append, cache_dir=folder) as model:
            return read(model, **scope)

    assert [after_a_restart(cache_salt=salt) for salt in ("my salt", "", "my salt", "")] == [ALL, ALL, 1, 1]
    assert after_a_restart(reuses_cache=False) == ALL
    assert [b"my salt" in file.read_bytes() for file in folder.iterdir()] == [False, False]
    with OpenEngine(path, cache_dir=folder) as model:
        model.forget()
    assert not list(folder.iterdir()) and not notices


@pytest.mark.parametrize("scope", [{"cache_salt": "b"}, {"cache_salt": "a", "reuses_cache": False}])
@pytest.mark.parametrize("kind", ["draft", "eagle", "dflash"])
def test_a_draft_or_a_head_reads_it_all_again_too(tiny, engine, tmp_path, monkeypatch, kind, scope):
    if kind == "dflash":
        pair = write_pair(tmp_path, kind)
    else:
        pair = tiny(), tiny(seed=1) if kind == "draft" else write_eagle(tmp_path / "head.gguf")
    model, starts = engine(*pair, parallel=1), []
    drafter = next(iter(model.models.speculator.drafters.values()))
    if kind == "draft":
        run = model.models.draft.run
        monkeypatch.setattr(model.models.draft, "run", lambda f: starts.append(len(f[0].slot.tokens)) or run(f))
    elif kind == "eagle":
        shared = HeldPairs.shared_with
        monkeypatch.setattr(HeldPairs, "shared_with", lambda *a: starts.append(shared(*a)) or starts[-1])
    else:
        first_unread = type(drafter)._first_unread
        monkeypatch.setattr(type(drafter), "_first_unread", lambda *a: starts.append(first_unread(*a)) or starts[-1])

    def first_read(**scope):
        starts.clear()
        read(model, speculation=Speculation(draft_length=2), max_tokens=6, **scope)
        return min(starts)

    assert first_read(cache_salt="a") == 0 and first_read(cache_salt="a") > ALL - 10 and first_read(**scope) == 0


@pytest.mark.parametrize("method", ["lookup", "recycle"])
def test_the_accepted_guesses_tell_nothing_of_a_strangers_reply(tiny, engine, method):
    model = engine(tiny(), parallel=1)

    def accepted(**scope):
        sampling = Sampling(temperature=0, max_tokens=30, ignore_eos=True, presence_penalty=100 * (method == "lookup"))
        request = EngineRequest(Prompt((7, 8)), sampling, Speculation(methods=[method], draft_length=3), **scope)
        return whole_reply(model.core.submit(request)).stats.accepted

    fresh = accepted(cache_salt="a")
    assert [accepted(), accepted(cache_salt="b"), accepted(reuses_cache=False)] == [fresh] * 3 and accepted() > fresh
