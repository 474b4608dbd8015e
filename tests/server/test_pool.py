"""Which models make way, with processes that only pretend to load."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from edgespec.server.offered import Offered
from edgespec.server.router import pool as pools
from edgespec.server.router.launch import Flags
from edgespec.server.router.process import ModelProcess
from edgespec.store.model_settings import ModelSettings

NEEDS = 200 << 20


class Pretending(ModelProcess):
    async def run(self, launch, log, notify):
        self.needs, self.stopped = NEEDS, asyncio.Event()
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
