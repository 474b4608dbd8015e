"""What other models, servers and programs put in a request."""

import anthropic
import numpy as np
import pytest
from scripted import ASK, TOOL, call, post, streamed_and_not


@pytest.mark.parametrize("record", [{"type": "message"}, {"time": 5, "uuid": "a"}, {"response_metadata": {"a": 1}}])
def test_what_a_client_records_in_a_message_is_taken(scripted_server, record):
    assert post(scripted_server, messages=[ASK[0] | record], max_tokens=1).status_code == 200


def test_an_assistants_parts_may_be_thoughts_or_a_refusal(scripted_server):
    parts = [{"type": "thinking", "thinking": "Hm.", "signature": "a"}, {"type": "refusal", "refusal": "No."}]
    post(scripted_server, messages=[*ASK, {"role": "assistant", "content": parts}, *ASK], max_tokens=1)
    assert "<think>\nHm.\n</think>\n\nNo.<|im_end|>" in scripted_server.engine.prompts[-1]


def test_a_call_with_a_number_beyond_a_double_does_not_end_the_conversation(scripted_server):
    made = {"id": "a", "function": {"name": "weather", "arguments": '{"days": 1e999}'}}
    messages = [*ASK, {"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "Too many"}]
    post(scripted_server, messages=messages, tools=[TOOL], max_tokens=1)
    assert "1e999" in scripted_server.engine.prompts[-1]


@pytest.mark.parametrize(("share", "reply"), [(0.2, "Too short."), (0.01, " of Cats")])
def test_a_message_is_finished_if_the_model_might_well_have_ended_it(scripted_server, monkeypatch, share, reply):
    engine, run = scripted_server.engine, scripted_server.engine.models.target.run

    def with_a_likely_end(feeds, cancelled=None):
        for rows in (logits := run(feeds, cancelled)):
            ends = rows[:, engine.vocabulary.eos]
            np.maximum(ends, rows.max(axis=1) + np.log(share), out=ends)
        return logits

    monkeypatch.setattr(engine.models.target, "run", with_a_likely_end)
    monkeypatch.setattr(engine, "turns", ["The Life of Cats", "Too short."])
    response = post(scripted_server, messages=[*ASK, {"role": "assistant", "content": "The Life"}])
    assert response.json()["choices"][0]["message"]["content"] == reply


@streamed_and_not
def test_anthropics_tool_runner_does_without_a_thread(scripted_server, monkeypatch, is_streamed):
    @anthropic.beta_tool
    def weather(city: str, days: int) -> str:
        """A forecast."""
        return f"{days} wet days in {city}"

    monkeypatch.setattr(scripted_server.engine, "turns", [call(), "It rains."])
    runner = scripted_server.anthropic.beta.messages.tool_runner(
        model="m", max_tokens=200, messages=ASK, tools=[weather], stream=is_streamed
    )
    assert runner.until_done().content[0].text == "It rains."
    assert "2 wet days in Oslo" in scripted_server.engine.prompts[-1]


def test_a_tool_whose_parameters_are_no_object_takes_any_unless_it_is_strict(scripted_server, monkeypatch):
    monkeypatch.setattr(scripted_server.engine, "turns", [call('{"a": 1}', "odd")])
    odd = {"name": "odd", "parameters": {"type": "array"}}
    message = post(scripted_server, tools=[TOOL, odd]).json()["choices"][0]["message"]
    assert message["tool_calls"][0]["function"]["arguments"] == '{"a": 1}'
    assert "odd" in scripted_server.engine.notices[-1]
    assert post(scripted_server, tools=[TOOL, odd | {"strict": True}]).status_code == 400
