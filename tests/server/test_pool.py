"""Which models make way, with processes that only pretend to load."""

import asyncio
import os
import re
from contextlib import AsyncExitStack

import httpx
import pytest
from tiny_models import write_model
from tiny_vision import write_projector, write_text_model

from edgespec.server import offered
from edgespec.server.errors import ApiError
from edgespec.server.offered import Offered
from edgespec.server.router import pool as pools
from edgespec.server.router.app import routing
from edgespec.server.router.launch import Flags
from edgespec.server.router.process import ModelProcess
from edgespec.server.web import answering
from edgespec.server.web.guards import Access
from edgespec.store.model_settings import ModelSettings

NEEDS = 200 << 20


class Pretending(ModelProcess):
    async def run(self, launch, log, notify):
        self.stopped = asyncio.Event()
        if self.name == "huge" or self.asked_context:
            return self.end(ApiError(500, "It does not fit."))
        self.needs = NEEDS
        self.changed.give()
        await self.stopped.wait()
        assert not self.requests

    def go(self):
        self.port = self.context_size = 1
        self.changed.give()

    def stop(self):
        self.stopped.set()


@pytest.fixture
def pool(monkeypatch, tmp_path):
    monkeypatch.setattr(pools, "ModelProcess", Pretending)
    monkeypatch.setattr(pools, "LOOK_AGAIN", 0.001)
    made = pools.Pool(Flags(), 2 * NEEDS, 300, print, print)
    made.use = lambda name: made.using(Offered(name, tmp_path / name, ModelSettings(name)), None, None)
    made.states = lambda: {one.offered.name: one.state for one in made.running()}
    return made


async def settle():
    await asyncio.sleep(0.02)


def test_a_model_waits_for_one_that_becomes_idle_and_leaves_the_busy_one_alone(pool):
    async def scene():
        async with pool.use("a"), AsyncExitStack() as third:
            async with pool.use("b"):
                waiting = asyncio.create_task(third.enter_async_context(pool.use("c")))
                await settle()
                assert pool.states() == {"a": "ready", "b": "ready", "c": "waiting"}
            await waiting
            assert pool.states() == {"a": "ready", "c": "ready"}
        await pool.close()

    asyncio.run(scene())


def test_models_that_are_never_idle_cannot_starve_another(pool, monkeypatch):
    monkeypatch.setattr(pools, "PATIENCE", 0.01)
    served = []

    async def client(name):
        """It sends its next request before its last has ended."""
        while "c" not in served:
            async with pool.use(name):
                served.append(name)
                await asyncio.sleep(0.003)

    async def scene():
        clients = [asyncio.create_task(client(name)) for name in "ab"]
        await asyncio.sleep(0.001)
        clients += [asyncio.create_task(client(name)) for name in "ab"]
        async with pool.use("a"), pool.use("b"):
            clients.append(asyncio.create_task(client("c")))
            await settle()
            assert "leaving" in [one.state for one in pool.running()]
        await asyncio.wait_for(asyncio.gather(*clients), 30)
        await pool.close()

    asyncio.run(scene())
    assert set(served) == set("abc")


def test_a_client_that_stops_waiting_costs_no_model_its_place(pool):
    async def scene():
        async with pool.use("a"), pool.use("b"), AsyncExitStack() as third:
            waiting = asyncio.create_task(third.enter_async_context(pool.use("c")))
            await settle()
            waiting.cancel()
            await settle()
        await settle()
        assert pool.states() == {"a": "ready", "b": "ready"}
        await pool.close()

    asyncio.run(scene())


def test_a_model_that_can_never_fit_says_so_before_others_make_way(pool, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(3 * NEEDS)

    async def scene():
        async with pool.use("a"):
            pass
        with pytest.raises(ApiError, match="does not fit"):
            async with pool.use("huge"):
                pass
        assert pool.states()["a"] == "ready"
        await pool.close()

    asyncio.run(scene())


def test_a_context_that_does_not_fit_fails_only_the_request_that_asked_for_it(pool, tmp_path):
    async def ask(context_size):
        async with pool.using(Offered("a", tmp_path / "a", ModelSettings("a")), None, context_size):
            return "answered"

    async def scene():
        assert list(map(str, await asyncio.gather(ask(1 << 20), ask(None), return_exceptions=True))) == [
            "It does not fit.",
            "answered",
        ]
        await pool.close()

    asyncio.run(scene())


def test_a_projector_that_comes_later_loads_its_model_again(pool, home, monkeypatch):
    monkeypatch.setattr(offered, "FRESH_SECONDS", -1)
    (folder := home / "models").mkdir(parents=True)
    write_text_model(folder / "seer.gguf", "gemma3")

    async def process():
        async with pool.using(pool.find("seer.gguf"), None, None) as found:
            return found

    async def scene():
        assert (blind := await process()) is await process()
        write_projector(folder / "mmproj-seer.gguf", "gemma3")
        assert blind is not await process()
        await pool.close()

    asyncio.run(scene())


def test_each_name_is_offered_once_and_means_the_model_that_is_spelled_so(pool, home):
    (folder := home / "models").mkdir(parents=True)
    files = {write_model(folder / name).name for name in ("a.gguf", "b.gguf", "B.gguf")} & set(os.listdir(folder))
    (home / "models.toml").write_text('["a.gguf"]\nmodel = "b.gguf"')
    assert sorted(one.name for one in pool.offered()) == sorted(files)
    assert all(pool.find(name).name == name for name in files)


@pytest.mark.parametrize(
    ("route", "status", "expected"),
    [
        ("/v1/chat/completions", 400, ': ping.*data: {"error": {"message": "No."'),
        ("/v1/messages", 400, ": ping.*event: error.*invalid_request_error"),
        ("/apply-template", 200, '{"prompt":"Hello"}$'),
    ],
)
def test_only_a_stream_is_pinged_while_it_waits_for_its_model(pool, home, monkeypatch, route, status, expected):
    async def slowly(*_):
        await settle()
        return httpx.Response(status, json={"prompt": "Hello"} if status == 200 else ApiError(status, "No.").body())

    (home / "models").mkdir(parents=True)
    write_model(home / "models/a.gguf")
    monkeypatch.setattr(answering, "PING_SECONDS", 0.001)
    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", slowly)

    async def scene():
        served = routing(pool, Access(), print, 1)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(served.app)) as client:
            response = await client.post(f"http://localhost{route}", json={"model": "a.gguf", "stream": True})
        await served.requests.closed()
        return response.text

    assert re.match(expected, asyncio.run(scene()), re.DOTALL)
