"""What real conversations hold, on all three APIs: cut-off calls, half emoji, and keys that clients add."""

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
    streamed_and_not,
)

ROUTES = ["chat/completions", "responses", "messages"]


@pytest.fixture
def server(scripted_server):
    scripted_server.engine.turns = [call(), "It rains."]
    return scripted_server


def with_result(route, result="Wet", arguments='{"city": "Oslo"}'):
    if route == "responses":
        made = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": arguments}
        answered = {"type": "function_call_output", "call_id": "a", "output": result}
        return {"input": [*ASK, made, answered], "tools": [FLAT_TOOL]}
    if route == "messages":
        made = {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": arguments}],
        }
        answered = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}]}
        return {"messages": [*ASK, made, answered], "tools": [THEIR_TOOL]}
    made = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "weather", "arguments": arguments}}]}
    return {"messages": [*ASK, made, {"role": "tool", "tool_call_id": "a", "content": result}], "tools": [TOOL]}


def prompt_for(server, route, body):
    """The body is sent with escapes, as half a character must be."""
    response = server.http.post(f"/v1/{route}", content=json.dumps(body | {"max_tokens": 1}))
    assert response.is_success, response.text
    return server.engine.prompts[-1]


@pytest.mark.parametrize("route", ROUTES)
def test_a_call_that_was_cut_off_does_not_end_the_conversation(server, route):
    assert "Buy mi" in prompt_for(server, route, with_result(route, arguments='{"city": "Buy mi'))


def test_a_client_can_send_back_what_a_cut_off_stream_gave_it(server):
    cut = chat(server, True, tools=[TOOL], max_tokens=46, reasoning_effort="none").choices[0].message
    result = {"role": "tool", "tool_call_id": cut.tool_calls[0].id, "content": "Not JSON"}
    again = chat(server, False, tools=[TOOL], messages=[*ASK, cut.model_dump(), result])
    assert again.choices[0].message.content == "It rains."

    cut = message(server, True, tools=[THEIR_TOOL], max_tokens=46)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": cut.content[0].id}]}
    again = message(
        server, False, tools=[THEIR_TOOL], messages=[*ASK, {"role": "assistant", "content": cut.content}, result]
    )
    assert again.content[0].text == "It rains."

    events = list(
        server.openai.responses.create(model="m", input="?", tools=[FLAT_TOOL], max_output_tokens=46, stream=True)
    )
    result = {"type": "function_call_output", "call_id": events[-2].item.call_id, "output": "Not JSON"}
    again = respond(server, False, input=[result], tools=[FLAT_TOOL], previous_response_id=events[-1].response.id)
    assert again.output_text == "It rains."


@pytest.mark.parametrize("route", ROUTES)
def test_half_an_emoji_becomes_a_replacement_character(server, route):
    body = with_result(route, "Done \ud83c, \udf89 \U0001f389 \\ud83c \\\ud83c") | {"user": "\ud83c"}
    assert "Done \ufffd, \ufffd \U0001f389 \\ud83c \\\ufffd<" in prompt_for(server, route, body)


def test_half_an_emoji_is_taken_by_the_routes_for_plain_text_too(server):
    assert prompt_for(server, "completions", {"prompt": "a\ud83c", "stop": "\udf89"}).endswith("a\ufffd")
    tokens = server.http.post("/tokenize", content=rb'{"content": "\uD83C"}').json()
    assert server.http.post("/detokenize", json=tokens).json()["content"].strip() == "\ufffd"


@pytest.mark.parametrize("route", ROUTES)
def test_a_result_may_be_null(server, route):
    assert "<|im_start|>tool\n<|im_end|>" in prompt_for(server, route, with_result(route, None))


def objects_in(value):
    """Every object of a request's messages and tools, but for schemas."""
    if isinstance(value, dict):
        yield value
        value = [part for key, part in value.items() if key not in ("parameters", "input_schema")]
    for part in value if isinstance(value, list) else ():
        yield from objects_in(part)


@pytest.mark.parametrize("route", ROUTES)
def test_an_unknown_key_is_refused_wherever_it_lies_unless_it_is_empty_or_only_a_marking(server, route):
    body = json.loads(json.dumps(with_result(route, [{"type": "text", "text": "Wet"}])))
    plain, objects = prompt_for(server, route, body), list(objects_in(list(body.values())))
    assert len(objects) >= 5
    for one in objects:
        one["tone"] = "rude"
        response = post(server, f"/v1/{route}", **body)
        assert response.status_code == 400 and ".tone is not supported" in response.text, one
        one |= {"tone": None, "cache_control": {"type": "ephemeral"}}
    assert prompt_for(server, route, body) == plain


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("chat/completions", {"temperture": 0}, "Did you mean temperature?"),
        ("chat/completions", {"maxTokens": 5}, "Did you mean max_tokens?"),
        ("chat/completions", {"messages": [ASK[0] | {"tool_call": "a"}]}, "Did you mean tool_calls?"),
        ("chat/completions", {"messages": [ASK[0] | {"images": ["abc"]}]}, "messages[0].images"),
        ("chat/completions", {"reasoning": {"efort": "low"}}, "reasoning.efort is not supported. Did you mean effort?"),
        ("chat/completions", {"thinking": {"type": "deep"}}, "thinking.type"),
        ("chat/completions", {"repetition_penalty": 1.2, "repeat_penalty": 1.3}, "values differ"),
        ("chat/completions", {"context_management": [{"type": "compaction"}]}, "context_management"),
        ("responses", {"input": "?", "context_management": [{"type": "compaction"}]}, "context_management"),
        ("responses", {"input": "?", "reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ("messages", {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
    ],
)
def test_a_refusal_names_the_key_and_the_nearest_field(server, route, body, words):
    response = post(server, f"/v1/{route}", **body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_what_other_servers_put_into_messages_and_tools_reaches_the_model(server):
    for thoughts in ({"thinking": "Hm"}, {"reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]}):
        messages = [*ASK, {"role": "assistant", "refusal": "No."} | thoughts, *ASK]
        assert "<think>\nHm\n</think>\n\nNo." in prompt_for(server, "chat/completions", {"messages": messages})
    sloppy = {"name": "weather", "inputSchema": {"properties": WEATHER["properties"]}, "required": ["city"]}
    prompt = prompt_for(server, "chat/completions", {"messages": ASK, "tools": [{"function": sloppy}]})
    assert '"days"' in prompt and '"required": ["city"]' in prompt
    shown = THEIR_TOOL | {"input_examples": [{"city": "Lima"}]}
    assert "Lima" in prompt_for(server, "messages", {"messages": ASK, "tools": [shown]})


def test_a_finished_last_message_gets_a_new_turn_unless_the_request_or_its_api_says_otherwise(server):
    def is_continued(route, last, **more):
        body = {"input" if route == "responses" else "messages": [*ASK, {"role": "assistant"} | last]}
        return prompt_for(server, route, body | more).endswith(last["content"])

    finished, unfinished = {"content": "It rains."}, {"content": "The weather is"}
    server.engine.turns = ["It rains."]
    assert [is_continued(route, finished) for route in ROUTES] == [False, False, True]
    assert [is_continued(route, unfinished) for route in ROUTES] == [True, False, True]
    for route in ROUTES:
        assert is_continued(route, finished, continue_final_message=True)
        assert not is_continued(route, unfinished, continue_final_message=False)
        assert not is_continued(route, finished, json_schema=WEATHER)
    assert is_continued("chat/completions", finished | {"prefix": True})
    assert not is_continued("chat/completions", unfinished, add_generation_prompt=True)
    assert not is_continued("messages", finished, tools=[THEIR_TOOL], tool_choice={"type": "any"})


@streamed_and_not
@pytest.mark.parametrize("format", [None, "none"])
def test_logprobs_are_those_of_the_content(server, is_streamed, format):
    server.engine.turns = [f"{THOUGHT}Yes."]
    choice = chat(server, is_streamed, logprobs=True, extra_body={"reasoning_format": format}).choices[0]
    spelled = "".join(entry.token for entry in choice.logprobs.content)
    assert spelled == choice.message.content == (THOUGHT if format else "") + "Yes."


@pytest.mark.parametrize("route", [*ROUTES, "completions"])
def test_a_request_can_keep_out_of_the_shared_cache(server, route):
    def cached(**more):
        usage = post(server, f"/v1/{route}", **asked | {"max_tokens": 1} | more).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    asked = {"responses": {"input": "Weather?"}, "completions": {"prompt": "Weather?", "messages": None}}.get(route, {})
    cached()
    assert cached() > 5 and cached(cache_prompt=False) == 0
    assert cached(cache_salt=route) == 0 and cached(cache_salt=route) > 5 and cached(cache_salt=f"{route}2") == 0


def test_tokens_are_counted_past_the_context(server):
    long = [{"role": "user", "content": "word " * 30_000}]
    counted = server.anthropic.messages.count_tokens(model="m", messages=long).input_tokens
    assert 30_000 < server.openai.responses.input_tokens.count(input=long).input_tokens <= counted


@streamed_and_not
def test_a_reply_that_fails_its_schema_is_an_error_that_names_the_keyword(server, is_streamed):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    server.engine.turns = ["[1, 1]"]
    with pytest.raises(openai.APIError, match="uniqueItems") as raised:
        chat(
            server, is_streamed, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        )
    assert raised.value.type == "invalid_request_error"
    with pytest.raises(anthropic.APIStatusError, match="uniqueItems"):
        message(server, is_streamed, output_config={"format": {"type": "json_schema", "schema": schema}})
    response = post(server, "/v1/responses", input="?", json_schema=schema, stream=is_streamed)
    last = response.text.strip().split("\n\n")[-1]
    assert "uniqueItems" in last and (last.startswith("event: response.failed") if is_streamed else response.is_error)
