"""The official clients against a scripted model: tool loops and reasoning on all three APIs."""

import json

import anthropic
import openai
import pytest
from scripted import (
    ASK,
    FLAT_TOOL,
    THEIR_TOOL,
    THOUGHT,
    TOOL,
    WEATHER,
    call,
    chat,
    message,
    post,
    respond,
    serving_in_process,
    streamed_and_not,
)
from servers import check_error

from edgespec import ChatOptions

OSLO, BERGEN = {"city": "Oslo", "days": 2}, {"city": "Bergen"}
TWO_CALLS = f"{THOUGHT}Let me look.\n{call()}\n{call(json.dumps(BERGEN))}"


@pytest.fixture
def server(scripted_server):
    scripted_server.engine.turns = [TWO_CALLS, "It rains."]
    return scripted_server


def check_second_prompt(server):
    assert (
        f"{TWO_CALLS}<|im_end|>\n<|im_start|>tool\nWet<|im_end|>\n<|im_start|>tool\nWetter" in server.engine.prompts[-1]
    )


@streamed_and_not
def test_a_loop_through_chat_completions(server, is_streamed):
    first = chat(server, is_streamed, tools=[TOOL])
    said = first.choices[0].message
    assert (first.choices[0].finish_reason, said.content) == ("tool_calls", "Let me look.")
    assert said.reasoning_content == "I need a tool." and first.usage.completion_tokens_details.reasoning_tokens > 10
    assert [json.loads(made.function.arguments) for made in said.tool_calls] == [OSLO, BERGEN]
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": text}
        for c, text in zip(said.tool_calls, ["Wet", "Wetter"], strict=True)
    ]
    second = chat(server, is_streamed, tools=[TOOL], messages=[*ASK, said.model_dump(), *reversed(results)])
    assert (second.choices[0].finish_reason, second.choices[0].message.content) == ("stop", "It rains.")
    check_second_prompt(server)


@streamed_and_not
@pytest.mark.parametrize("by_id", [False, True])
def test_a_loop_through_responses(server, is_streamed, by_id):
    first = respond(server, is_streamed, input="Weather?", tools=[FLAT_TOOL], instructions="Be brief.")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert [json.loads(item.arguments) for item in first.output[2:]] == [OSLO, BERGEN]
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": text}
        for item, text in zip(first.output[2:], ["Wet", [{"type": "input_text", "text": "Wetter"}]], strict=True)
    ]
    earlier = {"previous_response_id": first.id} if by_id else {}
    second = respond(
        server, is_streamed, input=results if by_id else ASK + first.output + results, tools=[FLAT_TOOL], **earlier
    )
    assert (second.status, second.output_text) == ("completed", "It rains.")
    assert "Be brief." in server.engine.prompts[-2] and "Be brief." not in server.engine.prompts[-1]
    check_second_prompt(server)


@streamed_and_not
def test_a_loop_through_messages(server, is_streamed):
    request = {"tools": [THEIR_TOOL], "thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = message(server, is_streamed, **request)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (first.stop_reason, [block.input for block in first.content[2:]]) == ("tool_use", [OSLO, BERGEN])
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": text}
        for block, text in zip(first.content[2:], ["Wet", [{"type": "text", "text": "Wetter"}]], strict=True)
    ]
    loop = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = message(server, is_streamed, messages=loop, **request)
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "It rains.")
    check_second_prompt(server)
    counted = server.anthropic.messages.count_tokens(model="m", messages=loop, **request).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


@streamed_and_not
def test_a_call_that_the_limit_cuts_off_is_no_call(server, is_streamed):
    server.engine.turns, limit = [call()], 42
    choice = chat(server, is_streamed, tools=[TOOL], max_tokens=limit, reasoning_effort="none").choices[0]
    assert choice.finish_reason == "length"
    assert [made.function.arguments for made in choice.message.tool_calls or ()] == ['{"city"'] * is_streamed
    response = respond(server, is_streamed, input="?", tools=[FLAT_TOOL], max_output_tokens=limit)
    assert response.status == "incomplete" and all(item.type != "function_call" for item in response.output)
    assert message(server, is_streamed, tools=[THEIR_TOOL], max_tokens=limit).stop_reason == "max_tokens"


def test_tool_choice_is_enforced_on_a_model_that_wants_otherwise(server):
    def calls(script, **request):
        server.engine.turns = [script]
        made = chat(server, False, tools=[TOOL, clock], **request).choices[0].message.tool_calls
        return [one.function.name for one in made or ()]

    clock = {"type": "function", "function": {"name": "clock"}}
    assert calls("Hello.") == []
    assert calls("Hello.", tool_choice={"type": "function", "function": {"name": "clock"}}) == ["clock"]
    assert calls(TWO_CALLS, tool_choice="none") == []
    assert calls(TWO_CALLS, parallel_tool_calls=False) == ["weather"]
    server.engine.turns = ["Hello."]
    for choice in ({"type": "any"}, {"type": "tool", "name": "clock"}):
        reply = message(
            server,
            False,
            tools=[{"name": "clock", "input_schema": {"type": "object", "properties": {}}}],
            tool_choice=choice,
        )
        assert [block.name for block in reply.content] == ["clock"]


@streamed_and_not
def test_reasoning_comes_apart_unless_it_is_asked_for_in_the_content(server, is_streamed):
    def said(**extra):
        reply = chat(server, is_streamed, extra_body=extra).choices[0].message
        return getattr(reply, "reasoning_content", None), reply.content

    server.engine.turns = [f"{THOUGHT}Yes."]
    for apart in ({}, {"reasoning_format": "deepseek"}, {"include_reasoning": True}, {"thinking": {"type": "enabled"}}):
        assert said(**apart) == ("I need a tool.", "Yes.")
    assert said(reasoning_format="none") == said(separate_reasoning=False) == (None, f"{THOUGHT}Yes.")
    for budget in ({"reasoning_budget_tokens": 5}, {"thinking_budget": 5}, {"thinking": {"budget_tokens": 5}}):
        assert said(**budget) == ("I nee", "Yes.")
    for hidden in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}, {"reasoning_format": "hidden"}):
        assert said(**hidden) == (None, "Yes.") and "</think>" not in server.engine.prompts[-1]
    for switch in (
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
        {"think": False},
        {"enable_thinking": False},
        {"thinking": False},
        {"thinking": {"type": "disabled"}},
    ):
        assert said(**switch) == (None, "Yes.") and "</think>" in server.engine.prompts[-1]
    assert [block.type for block in message(server, is_streamed).content] == ["text"]


def test_reasoning_that_the_prompt_opens_is_marked_and_a_schema_binds_only_the_answer(server):
    server.engine.turns = [THOUGHT + json.dumps(BERGEN)]
    opened = {"chat_template_kwargs": {"opens": True}}
    inline = post(server, reasoning_format="none", **opened)
    assert inline.json()["choices"][0]["message"]["content"] == server.engine.turns[0]
    for request in (opened, {"reasoning_effort": "high"}):
        reply = post(server, json_schema=WEATHER, **request).json()["choices"][0]["message"]
        assert (reply["reasoning_content"], json.loads(reply["content"])) == ("I need a tool.", BERGEN)
    format = {"type": "json_schema", "name": "w", "schema": WEATHER}
    assert (
        json.loads(respond(server, False, input="?", text={"format": format}, reasoning={"effort": "high"}).output_text)
        == BERGEN
    )
    reply = message(server, False, output_config={"format": {"type": "json_schema", "schema": WEATHER}})
    assert json.loads(reply.content[0].text) == BERGEN


def test_a_request_overrules_the_servers_flags_for_reasoning(server):
    server.engine.turns = [f"{THOUGHT}Yes."]
    with serving_in_process(server.engine, options=ChatOptions(reasoning=False)) as other:
        assert "reasoning_content" not in post(other).json()["choices"][0]["message"]
        for request in (
            {"reasoning_effort": "low"},
            {"chat_template_kwargs": {"enable_thinking": True}},
            {"enable_thinking": True},
        ):
            assert post(other, **request).json()["choices"][0]["message"]["reasoning_content"] == "I need a tool."


def test_the_servers_flag_keeps_reasoning_in_the_content(server):
    server.engine.turns = [f"{THOUGHT}Yes."]
    with serving_in_process(server.engine, reasoning_format="none") as other:
        assert post(other).json()["choices"][0]["message"]["content"] == f"{THOUGHT}Yes."
        assert post(other, reasoning_format="auto").json()["choices"][0]["message"]["content"] == "Yes."


def test_a_stop_sequence_is_named(server):
    server.engine.turns = ["One. Two. Three."]
    reply = message(server, True, stop_sequences=[" Two"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("One.", "stop_sequence", " Two")


def test_a_header_that_changes_with_every_request_stays_out_of_the_prompt(server):
    message(
        server,
        False,
        system=[{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be brief.")],
    )
    assert "system\nBe brief.<" in server.engine.prompts[-1]


def with_schema(schema, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": schema, **more}}]


CALLED = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": 5}}]}
IMAGE = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (
            "chat/completions",
            {"tools": with_schema({"properties": {"a": {"type": "word"}}}, strict=True)},
            "tools[0].function.parameters",
        ),
        ("chat/completions", {"tools": with_schema(UNIQUE, strict=True)}, "uniqueItems"),
        ("chat/completions", {"tools": [TOOL] * 257}, "limit is 256"),
        ("chat/completions", {"tools": with_schema({}, description="a" * (1 << 20))}, "limit is 1,048,576"),
        ("chat/completions", {"tools": [TOOL], "tool_choice": {"function": {"name": "absent"}}}, "tool_choice"),
        ("chat/completions", {"tools": [TOOL], "grammar": 'root ::= "a"'}, "grammar"),
        (
            "chat/completions",
            {"messages": [*ASK, {"role": "tool", "tool_call_id": "a", "content": ""}]},
            "[1].tool_call_id",
        ),
        ("chat/completions", {"messages": [*ASK, CALLED]}, "messages[1].tool_calls[0].function.arguments"),
        ("chat/completions", {"messages": IMAGE}, "messages[0].content[0]"),
        ("chat/completions", {"reasoning_effort": "huge"}, "reasoning_effort"),
        ("responses", {"input": IMAGE}, "input[0].content[0]"),
        ("responses", {"input": "?", "tools": [{"type": "local_shell"}]}, "tools[0].type"),
        ("responses", {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input[0].call_id"),
        (
            "responses",
            {"input": [{"type": "function_call", "call_id": "a", "name": "f", "arguments": 5}]},
            "[0].arguments",
        ),
        ("responses", {"input": "?", "previous_response_id": "resp_0"}, "previous_response_id"),
        ("responses", {"input": "?", "background": True}, "background"),
        ("messages", {"messages": IMAGE}, "messages[0].content[0]"),
        ("messages", {"tools": [{"name": "f", "input_schema": "string"}]}, "tools[0].input_schema"),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}]},
            "tool_use_id",
        ),
        ("messages/count_tokens", {"messages": []}, "messages"),
    ],
)
def test_bad_input_is_refused_in_its_apis_shape_and_names_the_field(server, route, body, field):
    response = post(server, f"/v1/{route}", **body)
    if not route.startswith("messages"):
        return check_error(response, 400, field)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error" and field in response.json()["error"]["message"]


def test_a_keyword_that_cannot_be_enforced_is_named_once(server):
    server.engine.notices.clear()
    assert all(post(server, tools=with_schema(UNIQUE), max_tokens=1).is_success for _ in range(2))
    assert ["uniqueItems" in notice for notice in server.engine.notices] == [True]


def test_each_client_knows_a_prompt_that_is_too_long(server):
    long = [{"role": "user", "content": "word " * 2000}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens") as raised:
        chat(server, False, messages=long)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4095 maximum"):
        message(server, True, messages=long)
    assert server.anthropic.messages.count_tokens(model="m", messages=long).input_tokens > 4096


def test_each_api_takes_its_own_key_header(server):
    with serving_in_process(server.engine, "secret") as locked:
        assert message(locked, False).content and chat(locked, False).choices
        with pytest.raises(anthropic.AuthenticationError) as raised:
            locked.anthropic.with_options(api_key="wrong").messages.create(model="m", max_tokens=1, messages=ASK)
        assert raised.value.body["error"]["type"] == "authentication_error"
        check_error(locked.http.post("/tokenize", json={}), 401)
