"""Requests that wait, for the model or for a thread to prepare them."""

import asyncio
import json
import threading
from contextlib import ExitStack, contextmanager

import openai
import pytest
from scripted import ASK, Scripted, post, serving_in_process, write_agent
from servers import DIRECT, check_error, metrics_of, raw_request, serving, wait_for_requests, wait_until

from edgespec.cancellation import Cancelled, check_cancelled
from edgespec.chat import jinja
from edgespec.server.web import answering, open_requests

SHORT = {"prompt": "<|im_start|>assistant\n", "max_tokens": 1}
STREAMS = {
    "/v1/chat/completions": ({"messages": ASK}, "[DONE]"),
    "/v1/responses": ({"input": ASK}, "response.completed"),
    "/v1/messages": ({"messages": ASK}, "message_stop"),
    "/completion": ({"prompt": "<|im_start|>assistant\n"}, '"stop": true'),
}


@pytest.fixture(scope="module")
def one_slot(tmp_path_factory):
    path = write_agent(tmp_path_factory.mktemp("model") / "agent.gguf")
    with Scripted(path, parallel=1) as engine, serving_in_process(engine) as server:
        engine.turns = ["Rain."]
        yield server


@pytest.fixture
def server(one_slot):
    yield one_slot
    one_slot.engine.may_run.set()
    wait_for_requests(one_slot, 0)


@contextmanager
def stalled(server, requests=1):
    """The model is held up in the middle of the first of these requests."""
    server.engine.may_run.clear()
    with ExitStack() as stack:
        for count in range(requests):
            stack.enter_context(raw_request(server, SHORT))
            wait_for_requests(server, count + 1)
        yield


def test_sixty_chats_at_once_all_get_their_replies(tiny):
    async def ask_all(url):
        direct = openai.DefaultAsyncHttpxClient(**DIRECT)
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=direct) as client:
            asked = (client.chat.completions.create(model="m", messages=ASK, max_tokens=1) for _ in range(60))
            gathered = asyncio.gather(*asked)
            await asyncio.to_thread(wait_for_requests, server, 61)
            blocker.close()
            return await gathered

    endless = {"prompt": "hi", "max_tokens": 90_000, "ignore_eos": True}
    flags = "-c", 100_000, "--parallel", 1, "--threads", 1, "--spec", "off"
    with serving(tiny(), *flags) as server, raw_request(server, endless) as blocker:
        wait_until(lambda: metrics_of(server)["requests_running"])
        assert [len(reply.choices) for reply in asyncio.run(ask_all(server.url))] == [1] * 60


def test_requests_far_back_keep_their_order_and_a_bad_one_is_refused_at_once(server, monkeypatch):
    monkeypatch.setattr(open_requests, "READY_AHEAD", 0)
    with stalled(server), ExitStack() as stack:
        connections = []
        for number in range(4):
            connections.append(stack.enter_context(raw_request(server, SHORT | {"prompt": str(number)})))
            wait_for_requests(server, number + 2)
        check_error(post(server, grammar="root ::= missing", stream=True), 400, "missing")
        wait_until(lambda: metrics_of(server)["requests_waiting"] == 4)
        connections.pop(1).close()
        wait_for_requests(server, 4)
        server.engine.may_run.set()
        assert all(connection.recv(12) == b"HTTP/1.1 200" for connection in connections)
    assert [prompt[-1] for prompt in server.engine.prompts[-3:]] == ["0", "2", "3"]


def test_waiting_requests_have_a_limit_of_memory(server, monkeypatch):
    monkeypatch.setattr(open_requests, "MAX_HELD_BYTES", 1000)
    large = SHORT | {"user": "a" * 900}
    with stalled(server):
        wait_until(lambda: metrics_of(server)["requests_running"])
        check_error(server.http.post("/v1/completions", json=large), 429, "limit")
    server.engine.may_run.set()
    wait_for_requests(server, 0)
    assert all(server.http.post("/v1/completions", json=large).is_success for _ in range(2))


@pytest.mark.parametrize("ahead", [0, 1, 2], ids=["in prefill", "waiting", "far back"])
@pytest.mark.parametrize("route", STREAMS)
def test_a_stream_that_waits_is_pinged(server, monkeypatch, route, ahead):
    monkeypatch.setattr(answering, "PING_SECONDS", 0.01)
    monkeypatch.setattr(open_requests, "READY_AHEAD", 1)
    body, last = STREAMS[route]
    with stalled(server, ahead), server.http.stream("POST", route, json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        for _ in range(3):
            assert any(line.startswith(":") for line in lines)
        server.engine.may_run.set()
        assert last in "".join(list(lines)[-3:])


def test_the_official_clients_read_past_pings(server, monkeypatch):
    monkeypatch.setattr(answering, "PING_SECONDS", 0.001)
    with server.anthropic.messages.stream(model="m", max_tokens=9, messages=ASK) as stream:
        assert stream.get_final_text() == "Rain."
    server.engine.may_run.clear()
    with server.openai.responses.stream(model="m", input="?") as stream:
        assert [next(stream).type for _ in range(3)][1:] == ["response.in_progress"] * 2
        server.engine.may_run.set()
        assert stream.get_final_response().output_text == "Rain."


@pytest.mark.parametrize("route", STREAMS)
def test_a_fault_that_is_found_after_a_ping_comes_as_an_event(server, monkeypatch, route):
    def slowly(*arguments):
        assert pinged.wait(60)
        return prepare(*arguments)

    prepare, pinged = server.engine.core.prepare, threading.Event()
    monkeypatch.setattr(server.engine.core, "prepare", slowly)
    monkeypatch.setattr(answering, "PING_SECONDS", 0.01)
    body = STREAMS[route][0] | {"stream": True, "grammar": "root ::= missing"}
    with server.http.stream("POST", route, json=body) as response:
        lines = response.iter_lines()
        assert next(lines).startswith(":")
        pinged.set()
        (event,) = (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))
    assert "missing" in event["error"]["message"]


@pytest.mark.parametrize("route", ["/v1/completions", "/tokenize"])
@pytest.mark.parametrize("is_native", [False, True])
def test_preparations_whose_clients_have_left_hold_nobody_up(server, monkeypatch, route, is_native):
    def endless(*_):
        busy.append(None)
        try:
            while not over.wait(0.005):
                if not is_native:
                    check_cancelled()
        finally:
            busy.pop()

    busy, over = [], threading.Event()
    with ExitStack() as stack:
        stack.callback(over.set)
        with monkeypatch.context() as patch, ExitStack() as clients:
            patch.setattr(server.engine.core, "tokenize" if route == "/tokenize" else "prepare", endless)
            for _ in range(open_requests.PREPARING_AT_ONCE):
                clients.enter_context(raw_request(server, {"prompt": "a"}, route))
            wait_until(lambda: len(busy) == open_requests.PREPARING_AT_ONCE)
        assert server.http.post("/v1/completions", json=SHORT, timeout=30).is_success
        wait_until(lambda: is_native or not busy)


def test_a_slow_template_stops_when_its_client_leaves(tiny, engine, monkeypatch):
    def noting_the_end(*arguments):
        try:
            ends.append("begun")
            return prepare(*arguments)
        except BaseException as error:
            ends.append(type(error))
            raise

    slow = "{% if messages[0].content == 'slow' %}{% for a in range(9999) %}{% for b in range(99999) %}"
    opened = engine(tiny(template=slow + "{% endfor %}{% endfor %}{% endif %}{{ messages }}"))
    monkeypatch.setattr(jinja, "MAX_STEPS", 10**12)
    prepare, ends = opened.core.prepare, []
    monkeypatch.setattr(opened.core, "prepare", noting_the_end)
    with serving_in_process(opened) as server:
        with raw_request(server, {"messages": [{"role": "user", "content": "slow"}]}, "/v1/chat/completions"):
            wait_until(lambda: ends)
        wait_until(lambda: len(ends) == 2)
    assert ends[1] is Cancelled
