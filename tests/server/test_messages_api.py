"""What only Anthropic's Messages has."""

import pytest
from scripted import (
    ASK,
    THEIR_TOOL,
    THOUGHT,
    Scripted,
    call,
    message,
    post,
    serving_in_process,
    streamed_and_not,
    write_agent,
)


@pytest.fixture
def server(scripted_server):
    scripted_server.engine.turns = [THOUGHT + call(), "It rains."]
    return scripted_server


def exchange(id, name="weather", **result):
    """A thought, a call and its result."""
    thought = {"type": "thinking", "thinking": f"Thought {id}", "signature": ""}
    made = {"type": "tool_use", "id": id, "name": name, "input": {"city": f"City {id}"}}
    answer = {"type": "tool_result", "tool_use_id": id, "content": f"Result {id} " * 9} | result
    return [{"role": "assistant", "content": [thought, made]}, {"role": "user", "content": [answer]}]


@pytest.mark.parametrize("text", ["No such city", "0 errors were fixed", ""])
def test_the_model_sees_that_a_result_is_an_error(server, text):
    for more in ({"is_error": False}, {"is_error": True}, {"status": "failed"}):
        message(server, False, messages=ASK + exchange("a", content=text, **more), max_tokens=1)
    assert [f"tool\nError: {text}" in prompt for prompt in server.engine.prompts[-3:]] == [False, True, True]


@streamed_and_not
def test_omitted_thinking_is_not_shown_and_comes_back_in_its_signature(server, is_streamed):
    request = {"tools": [THEIR_TOOL], "thinking": {"type": "adaptive", "display": "omitted"}}
    thought, made = (first := message(server, is_streamed, **request)).content
    assert (thought.type, thought.thinking, made.type) == ("thinking", "", "tool_use") and thought.signature
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": made.id}]}
    message(server, False, messages=[*ASK, {"role": "assistant", "content": first.content}, result], **request)
    assert THOUGHT in server.engine.prompts[-1]


@streamed_and_not
def test_no_tokens_at_all_warm_the_cache(server, is_streamed):
    warm = message(server, is_streamed, system=f"{is_streamed}: be brief.", max_tokens=0)
    assert (warm.content, warm.stop_reason, warm.usage.output_tokens) == ([], "max_tokens", 0)
    real = message(server, False, system=f"{is_streamed}: be brief.", max_tokens=1)
    assert real.usage.input_tokens == 1 < warm.usage.input_tokens


def test_a_reply_that_the_context_ends_says_so(tmp_path):
    with Scripted(write_agent(tmp_path / "a.gguf", context=64)) as engine, serving_in_process(engine) as server:
        engine.turns = ["word " * 30]
        for is_streamed in (False, True):
            full = message(server, is_streamed)
            assert full.stop_reason == "model_context_window_exceeded"
            assert message(server, is_streamed, max_tokens=full.usage.output_tokens).stop_reason == "max_tokens"


def test_a_tool_that_anthropic_would_run_is_left_out(server):
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
    assert message(server, False, tools=[search, THEIR_TOOL]).stop_reason == "tool_use"
    assert "web_search" not in server.engine.prompts[-1]
    assert any("web_search_20250305 is left out" in notice for notice in server.engine.notices)


def test_a_system_message_may_last_for_one_turn(server):
    note = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    for later in ([], [{"role": "assistant", "content": "Rain."}, *ASK]):
        assert post(server, "/v1/messages", messages=[*ASK, note, *later], max_tokens=1).is_success
    assert ["Be brief." in prompt for prompt in server.engine.prompts[-2:]] == [True, False]


def test_a_system_message_may_change_the_effort(server):
    server.engine.turns = [f"<think>\n{'x' * 140}\n</think>\n\nYes."]
    change = {"role": "system", "output_config": {"effort": "minimal"}}
    request = {"messages": [*ASK, change], "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    assert len(message(server, False, **request).content[0].thinking) <= 128


def test_a_result_may_refer_to_a_deferred_tool(server):
    found = exchange("a", content=[{"type": "tool_reference", "tool_name": "weather"}])
    message(server, False, messages=ASK + found, tools=[THEIR_TOOL | {"defer_loading": True}], max_tokens=1)
    assert "A forecast" in server.engine.prompts[-1] and "the tool weather" in server.engine.prompts[-1]


HISTORY = [*ASK, *exchange("a"), *exchange("b", "clock"), *ASK, *exchange("c"), *exchange("d")]
THINKING = {"type": "clear_thinking_20251015"}
USES = {"type": "clear_tool_uses_20250919"}
SOON = USES | {"trigger": {"type": "tool_uses", "value": 3}, "keep": {"type": "tool_uses", "value": 2}}


@pytest.mark.parametrize(
    ("edit", "cleared"),
    [
        (THINKING, ["Thought a", "Thought b"]),
        (THINKING | {"keep": "all"}, []),
        (THINKING | {"keep": {"type": "thinking_turns", "value": 2}}, []),
        (USES, []),
        (USES | {"trigger": {"type": "input_tokens", "value": 100}}, ["Result a"]),
        (SOON, ["Result a", "Result b"]),
        (SOON | {"exclude_tools": ["clock"], "clear_tool_inputs": True}, ["City a", "Result a"]),
        (SOON | {"clear_at_least": {"type": "input_tokens", "value": 5000}}, []),
    ],
)
def test_context_management_clears_what_it_is_told_to_and_reports_that(server, edit, cleared):
    request = {"model": "m", "messages": HISTORY, "context_management": {"edits": [edit]}}
    with server.anthropic.beta.messages.stream(max_tokens=1, **request) as stream:
        applied = stream.get_final_message().context_management.applied_edits
    texts = [f"{kind} {id}" for kind in ("Thought", "City", "Result") for id in "abcd"]
    assert [text for text in texts if text not in server.engine.prompts[-1]] == cleared
    counted = server.anthropic.beta.messages.count_tokens(**request)
    saved = counted.context_management.original_input_tokens - counted.input_tokens
    assert [(one.type, one.cleared_input_tokens) for one in applied] == [(edit["type"], saved)] * bool(cleared)
