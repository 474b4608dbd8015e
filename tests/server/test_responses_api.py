"""What only OpenAI's Responses has: stored responses, namespaces, custom tools and warming."""

import json

import openai
import pytest
from scripted import ASK, FLAT_TOOL, THOUGHT, TOOL, call, chat, post, respond, streamed_and_not
from servers import check_error

from edgespec.server import stored_responses

PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
NAMESPACE = {
    "type": "namespace",
    "name": "mcp__sky__",
    "description": "All about the sky.",
    "tools": [FLAT_TOOL, PATCH],
}
# As Codex sends them.
CODEX = {
    "tool_choice": "auto",
    "reasoning": {"summary": "auto", "context": "all_turns"},
    "text": {"verbosity": "low"},
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "prompt_cache_key": "a",
    "extra_body": {"client_metadata": {"turn": "1"}},
}


@pytest.fixture
def server(scripted_server):
    scripted_server.engine.turns = [f"{THOUGHT}Let me look.\n{call()}", "It rains."]
    return scripted_server


def result_of(item, kind="function_call_output"):
    return {"type": kind, "call_id": item.call_id, "output": "Wet"}


@streamed_and_not
def test_items_of_a_stored_response_can_be_named_in_place_of_being_sent(server, is_streamed):
    first = respond(server, is_streamed, input=ASK, tools=[FLAT_TOOL])
    references = [{"type": "item_reference", "id": item.id} for item in first.output[:2]] + [{"id": first.output[2].id}]
    for earlier in (first.output, references):
        second = respond(server, False, input=[*ASK, *earlier, result_of(first.output[2])], tools=[FLAT_TOOL])
    assert second.output_text == "It rains." and server.engine.prompts[-1] == server.engine.prompts[-2]


def test_a_stored_response_can_be_read_and_deleted(server):
    responses = server.openai.responses
    first = responses.create(model="m", input="One", metadata={"job": "7"})
    second = responses.create(model="m", input="Two", previous_response_id=first.id)
    assert responses.retrieve(first.id) == first and first.metadata == {"job": "7"}
    listed = list(responses.input_items.list(second.id, order="asc", limit=2))
    assert [item.type for item in listed] == ["message", "reasoning", "message", "message"]
    assert listed[-1].content[0].text == "Two"
    responses.delete(first.id)
    unstored = responses.create(model="m", input="Three", store=False)
    for gone in (first, unstored):
        for use in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                use(gone.id)
        check_error(post(server, "/v1/responses", input=[{"id": gone.output[0].id}]), 404, "input[0].id")


def test_what_a_response_could_not_repeat_is_refused(server):
    check_error(server.http.post("/v1/responses", content='{"input": "?", "metadata": {"a": 1e999}}'), 400, "metadata")


def test_the_longest_unused_response_goes_first(server, monkeypatch):
    monkeypatch.setattr(stored_responses, "MAX_KEPT_BYTES", 30_000)
    ids = []
    for _ in range(3):
        ids.append(respond(server, False, input="?", max_output_tokens=1, metadata={"a": "b" * 10_000}).id)
        server.openai.responses.retrieve(ids[0])
    assert [server.http.get(f"/v1/responses/{id}").status_code for id in ids] == [200, 404, 200]


@streamed_and_not
def test_a_namespaces_functions_are_offered_and_a_providers_tool_is_left_out(server, is_streamed):
    server.engine.turns = [call(name="mcp__sky__weather"), "It rains."]
    request = CODEX | {"tools": [FLAT_TOOL, NAMESPACE, {"type": "web_search", "external_web_access": False}]}
    (made,) = respond(server, is_streamed, input=ASK, **request).output
    assert (made.namespace, made.name, json.loads(made.arguments)["city"]) == ("mcp__sky__", "weather", "Oslo")
    assert "All about the sky." in server.engine.prompts[-1] and "web_search" not in server.engine.prompts[-1]
    assert any("web_search is left out" in notice for notice in server.engine.notices)
    assert respond(server, is_streamed, input=[*ASK, made, result_of(made)], **request).output_text == "It rains."
    assert server.engine.turns[0] in server.engine.prompts[-1]


@streamed_and_not
def test_a_custom_tool_gets_free_text_also_when_an_item_adds_it(server, is_streamed):
    server.engine.turns = [call(json.dumps({"input": 'a "b"\nc'}), "mcp__sky__patch"), "It rains."]
    items = [{"type": "additional_tools", "role": "developer", "tools": [NAMESPACE]}, *ASK]
    (made,) = respond(server, is_streamed, input=items, **CODEX).output
    assert (made.type, made.namespace, made.name, made.input) == ("custom_tool_call", "mcp__sky__", "patch", 'a "b"\nc')
    assert "start: /.+/" in server.engine.prompts[-1]
    items += [made, result_of(made, "custom_tool_call_output")]
    assert respond(server, is_streamed, input=items, **CODEX).output_text == "It rains."
    assert server.engine.turns[0] in server.engine.prompts[-1]


def test_tool_choice_can_name_a_function_in_a_namespace_or_allow_a_few(server):
    clock, named = {"type": "function", "name": "clock"}, {"type": "function", "function": {"name": "clock"}}
    server.engine.turns = [call()]
    for choice in (clock, {"type": "allowed_tools", "mode": "required", "tools": [clock]}):
        tools = [FLAT_TOOL, NAMESPACE | {"tools": [clock]}]
        made = respond(server, False, input="?", tools=tools, tool_choice=choice).output[0]
        assert (made.namespace, made.name) == ("mcp__sky__", "clock")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    made = chat(server, False, tools=[TOOL, named], tool_choice=choice).choices[0].message.tool_calls[0]
    assert made.function.name == "clock"


@streamed_and_not
@pytest.mark.parametrize("warming", [{"prompt_cache_options": {"prewarm": True}}, {"generate": False}])
def test_a_request_may_only_warm_the_cache(server, is_streamed, warming):
    instructions = f"{is_streamed} {warming}"
    warm = respond(server, is_streamed, instructions=instructions, input=[], extra_body=warming)
    assert (warm.status, warm.output, warm.usage.output_tokens) == ("completed", [], 0)
    real = respond(
        server, False, instructions=instructions, input="?", previous_response_id=warm.id, max_output_tokens=1
    )
    assert real.usage.input_tokens_details.cached_tokens > len(instructions)
    assert server.engine.prompts[-1].count("<|im_start|>") == 3


@streamed_and_not
def test_the_item_that_the_limit_cuts_is_incomplete(server, is_streamed):
    server.engine.turns = [f"{THOUGHT}It rains, and it will go on raining."]
    for limit, statuses in ((8, ["incomplete"]), (30, ["completed", "incomplete"]), (99, ["completed"] * 2)):
        response = respond(server, is_streamed, input="?", max_output_tokens=limit)
        assert [item.status for item in response.output] == statuses and response.status == statuses[-1]


def test_reasoning_of_earlier_turns_can_be_left_out(server):
    first = respond(server, False, input="?", max_output_tokens=30)
    for context, is_shown in (("all_turns", True), ("current_turn", False)):
        respond(server, False, input="?", previous_response_id=first.id, reasoning={"context": context})
        assert ("I need a tool." in server.engine.prompts[-1]) == is_shown


@streamed_and_not
def test_a_text_is_complete_when_the_limit_cuts_the_call_after_it(server, is_streamed):
    server.engine.turns = [f"Hi.\n{call()}"]
    response = respond(server, is_streamed, input="?", tools=[FLAT_TOOL], max_output_tokens=45)
    assert (response.status, [item.status for item in response.output]) == ("incomplete", ["completed"])
