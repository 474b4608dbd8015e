"""The library from coroutines."""

import asyncio
import threading

import numpy as np
import pytest
from helpers import OpenEngine
from tiny_embedders import random_texts, write_embedder
from tiny_models import write_model

from edgespec import EdgespecError, Embedder, PromptTooLongError, Reranker, Sampling, SettingsError
from edgespec.engine.request import PAUSED_AFTER

NO_END = dict.fromkeys(range(5), -100)
TWENTY = Sampling(seed=1, max_tokens=20, logit_bias=NO_END)
ENDLESS = Sampling(seed=1, logit_bias=NO_END)  # it would take minutes


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf", context=131_072)


@pytest.fixture
def model(path):
    with OpenEngine(path, parallel=8) as engine:
        yield engine


async def until(condition):
    for _ in range(6000):
        if condition():
            return
        await asyncio.sleep(0.01)
    raise AssertionError("It never came true.")


def test_each_awaited_call_gives_what_the_plain_one_does(model):
    async def main():
        assert (await model.achat("Hello", TWENTY)).tokens == model.chat("Hello", TWENTY).tokens
        texts = [f"Once {number}" for number in range(11)]
        replies = await model.agenerate(texts, TWENTY)
        assert [one.text for one in replies] == [one.text for one in model.generate(texts, TWENTY)]
        stream = model.astream(texts[0], TWENTY)
        chunks = [chunk async for chunk in stream]
        assert "".join(chunk.text for chunk in chunks) == stream.reply.text == replies[0].text
        assert stream.reply.finish_reason == "length" and [chunk async for chunk in stream] == []
        scores = await model.ascore(["a cat", "a dog"], after="I see ")
        assert [one.logprobs for one in scores] == [
            one.logprobs for one in model.score(["a cat", "a dog"], after="I see ")
        ]

    asyncio.run(main())
    asyncio.run(main())  # an engine outlives a loop


def test_many_coroutines_share_passes_on_one_thread(model, kernels, monkeypatch):
    threads, step = set(), model.scheduler.step
    all_arrived = threading.Event()

    def noted_step():
        assert all_arrived.wait(60)
        threads.add(threading.current_thread())
        step()

    async def streamed(prompt):
        return "".join([chunk.text async for chunk in model.astream(prompt, TWENTY)])

    async def whole(prompt):
        return (await model.agenerate(prompt, TWENTY)).text

    async def main():
        before = threading.active_count()
        texts = asyncio.gather(*((streamed if index % 2 else whole)(one) for index, one in enumerate(prompts)))
        await until(lambda: len(model.scheduler.requests()) == len(prompts))  # so the loop runs while a pass is held up
        assert threading.active_count() - before <= 33  # asyncio's own pool has at most 32
        all_arrived.set()
        return await texts

    prompts = [f"Story {number}" for number in range(64)]
    expected = [reply.text for reply in model.generate(prompts, TWENTY)]
    monkeypatch.setattr(model.scheduler, "step", noted_step)
    before = model.driver.steps
    assert asyncio.run(main()) == expected
    assert len(threads) == 1 and model.driver.steps - before < 64 * 20 / 3


@pytest.mark.parametrize("way", ["one", "list", "stream"])
def test_a_timeout_cancels_the_reply_and_no_other(model, way):
    async def endless():
        if way != "stream":
            return await model.achat("Hello" if way == "one" else ["Hello"] * 20, ENDLESS)
        async for _ in model.astream("Hello", ENDLESS):
            pass

    async def main():
        task = asyncio.ensure_future(endless())
        await until(lambda: any(request.stats.rounds for request in model.scheduler.requests()))
        requests = model.scheduler.requests()
        other = asyncio.ensure_future(model.agenerate("Once", TWENTY))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(task, 0.01)
        assert all(request.is_cancelled for request in requests)
        assert (await other).text == expected and not model.scheduler.open_requests()

    expected = model.generate("Once", TWENTY).text
    asyncio.run(main())


def test_a_stream_that_is_left_pauses_and_its_block_cancels_it(model):
    async def main():
        async with model.astream("Hello", ENDLESS) as stream:
            await anext(stream)
            (request,) = model.scheduler.requests()
            await model.agenerate("Once", Sampling(max_tokens=200, logit_bias=NO_END))
            assert request.stats.rounds <= 2 * PAUSED_AFTER
            for _ in range(300):
                await anext(stream)
        assert request.is_cancelled and len(stream.reply.tokens) == 301 and stream.reply.finish_reason is None

    asyncio.run(main())


def test_failures_reach_their_own_coroutines(model, monkeypatch):
    async def main():
        with pytest.raises(PromptTooLongError, match=r"`messages\[1\]`"):
            await model.achat(["Hello", "word " * 200_000])
        with pytest.raises(SettingsError, match="`sampling`"):
            await anext(model.astream("Hello", 3))
        with pytest.raises(EdgespecError, match=r"`sampling\[1\]`"):
            await model.agenerate(["a", "b"], [ENDLESS, Sampling(grammar="nonsense")])
        assert not model.scheduler.open_requests()
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(model.scheduler, "step", lambda: 1 / 0)
            await model.achat("Hello", TWENTY)
        task = asyncio.ensure_future(model.achat("Hello", ENDLESS))
        await until(model.scheduler.open_requests)
        model.close()
        with pytest.raises(EdgespecError, match="closed"):
            await task

    asyncio.run(main())


def test_embedding_and_reranking_are_awaited_and_cancelled(tmp_path, monkeypatch):
    texts = random_texts(150)

    async def main(embedder, reranker):
        assert np.array_equal(await embedder.aembed(texts), embedder.embed(texts))
        singles = await asyncio.gather(*map(embedder.aembed, texts[:20]))
        assert np.allclose(singles, embedder.embed(texts[:20]), atol=1e-3)
        assert np.array_equal(await reranker.ascore("why", texts[:9]), reranker.score("why", texts[:9]))
        assert np.array_equal(await reranker.arank("why", texts[:9]), reranker.rank("why", texts[:9]))
        with pytest.raises(PromptTooLongError, match=r"texts\[1\]"):
            await embedder.aembed(["short", "word " * 9000])

        encoder, may_run, passes = embedder._core._encoder, threading.Event(), []
        run = encoder.run
        monkeypatch.setattr(encoder, "run", lambda *given: passes.append(1) or (may_run.wait(60) and run(*given)))
        task = asyncio.ensure_future(embedder.aembed(texts * 100))
        await until(lambda: passes)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(task, 0.01)
        may_run.set()
        await embedder.aembed("one more")
        assert len(passes) == 2

    with (
        Embedder(write_embedder(tmp_path / "e.gguf", "bert")) as embedder,
        Reranker(write_embedder(tmp_path / "r.gguf", "bert-reranker")) as reranker,
    ):
        asyncio.run(main(embedder, reranker))
