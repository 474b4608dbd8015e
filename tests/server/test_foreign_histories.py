"""Conversations that other models, servers and programs have had a hand in."""

import numpy as np
import pytest
from scripted import ASK, TOOL, post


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
