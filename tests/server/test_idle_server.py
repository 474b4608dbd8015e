"""The server reads each API's next turn while it is idle."""

import pytest
from scripted import ASK, FLAT_TOOL, THEIR_TOOL, THOUGHT, TOOL, call, chat, message, post, respond
from servers import metrics_of, wait_until

from edgespec.cli import aborts, main
from edgespec.server.web import listening

pytestmark = pytest.mark.usefixtures("kernels")
ANSWER = "It will rain in the morning and clear up before the evening"
END = 19  # tokens from the start of "Wet" to the reply


@pytest.fixture
def server(scripted_server):
    scripted_server.engine.forget()
    return scripted_server


def idle_tokens(server):
    return metrics_of(server)["idle_prefill_tokens_total"]


def wait_for_idle_work(server, before):
    wait_until(lambda: idle_tokens(server) > before and not server.engine.core.idle_prefill._queue)


def go_on_with_chat(server, is_streamed, has_call):
    options = {"tools": [TOOL], "reasoning_effort": "high"}
    first = chat(server, is_streamed, **options).choices[0].message
    calls = [
        {"id": one.id, "type": "function", "function": {"name": "weather", "arguments": one.function.arguments}}
        for one in first.tool_calls or ()
    ]
    following = {"role": "tool", "tool_call_id": calls[0]["id"]} if has_call else {"role": "user"}
    yield
    answer = {"role": "assistant", "content": first.content, "tool_calls": calls}
    usage = chat(server, False, messages=[*ASK, answer, following | {"content": "Wet"}], **options).usage
    yield usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens


def go_on_with_messages(server, is_streamed, has_call):
    options = {"tools": [THEIR_TOOL], "thinking": {"type": "adaptive"}}
    blocks = [block.to_dict() for block in message(server, is_streamed, **options).content if block.type != "thinking"]
    result = [{"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "Wet"}] if has_call else "Wet"
    yield
    messages = [*ASK, {"role": "assistant", "content": blocks}, {"role": "user", "content": result}]
    yield message(server, False, messages=messages, **options).usage.input_tokens


def go_on_with_responses(server, is_streamed, has_call):
    options = {"tools": [FLAT_TOOL], "reasoning": {"effort": "high"}}
    output = respond(server, is_streamed, input=ASK, **options).output
    items = [{"type": "item_reference", "id": item.id} for item in output if item.type != "reasoning"]
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Wet"} if has_call else None
    yield
    usage = respond(server, False, input=[*ASK, *items, result or {"role": "user", "content": "Wet"}], **options).usage
    yield usage.input_tokens - usage.input_tokens_details.cached_tokens


@pytest.mark.parametrize(("has_call", "is_streamed"), [(False, False), (True, True)])
@pytest.mark.parametrize("go_on", [go_on_with_chat, go_on_with_messages, go_on_with_responses])
def test_a_client_that_drops_the_reasoning_finds_its_next_turn_read(server, go_on, has_call, is_streamed):
    server.engine.turns = [THOUGHT + ANSWER + f"\n{call()}" * has_call, "Yes"]
    before, steps = metrics_of(server), go_on(server, is_streamed, has_call)
    next(steps)
    wait_for_idle_work(server, before["idle_prefill_tokens_total"])
    between = metrics_of(server)
    assert between["idle_prefill_tokens_total"] - before["idle_prefill_tokens_total"] > 40
    assert between["requests_total stop"] + between["requests_total tool_calls"] == 1 + sum(
        before[f"requests_total {outcome}"] for outcome in ("stop", "tool_calls")
    )
    read, after = next(steps), metrics_of(server)
    added = {name: after[name] - between[name] for name in ("prompt_tokens_total", "prefix_cache_hit_tokens_total")}
    assert read == added["prompt_tokens_total"] - added["prefix_cache_hit_tokens_total"] <= END


def test_a_client_that_has_sent_reasoning_back_is_expected_to_do_so_again(server):
    server.engine.turns = [THOUGHT + ANSWER]
    answer = {"role": "assistant", "content": ANSWER, "reasoning_content": "I need a tool."}
    messages, before = [*ASK, answer, *ASK], idle_tokens(server)
    post(server, messages=messages, reasoning_effort="high")
    wait_for_idle_work(server, before)
    usage = post(server, messages=[*messages, answer, {"role": "user", "content": "Wet"}], reasoning_effort="high")
    usage = usage.json()["usage"]
    assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] <= END


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"cache_prompt": False}),
        ("/v1/chat/completions", {"n": 2}),
        ("/v1/chat/completions", {"messages": [*ASK, {"role": "assistant", "content": "It will", "prefix": True}]}),
        ("/v1/messages", {"max_tokens": 0}),
        ("/v1/completions", {"prompt": "Weather?", "messages": None}),
    ],
)
def test_no_turn_is_expected_after_these(server, monkeypatch, route, body):
    salts = []
    monkeypatch.setattr(server.engine.core.idle_prefill, "expect", lambda turn: salts.append(turn.cache_salt))
    assert post(server, route, cache_salt="one of these", **body).status_code == 200
    post(server, cache_salt="a usual request")
    wait_until(lambda: "a usual request" in salts)
    # A turn is expected after its response is sent, so that of an earlier test, which has no salt, may come this late.
    assert [salt for salt in salts if salt] == ["a usual request"]


def test_the_flag_turns_it_off(tiny, monkeypatch):
    found = []
    monkeypatch.setattr(aborts, "report", lambda *_: None)  # its handler would end pytest
    monkeypatch.setattr(
        listening.Server, "run", lambda self, _: found.append(self._jobs._prefill) or self._jobs.close()
    )
    for flags in ([], ["--no-idle-prefill"]):
        main.cli.main(["serve", str(tiny()), "--port", "0", "--draft", "none", *flags], standalone_mode=False)
    assert [bool(prefill) for prefill in found] == [True, False]
