"""A prompt foresees where later ones will part from it, whatever its template."""

from dataclasses import replace

import pytest
from shipped import ALL, model_for, source_of
from tiny_models import TOKENS

from edgespec import ChatOptions, Message, Prompt, ToolCall
from edgespec.engine.caching.checkpoints import MARGIN, NEAR
from edgespec.engine.prompt_encoder import PromptEncoder
from edgespec.model import shared_length

# The first drops a loop's reasoning at the next question, and the second moves the system prompt and the tools there.
QUICK = ["Qwen3.5-4B", "mistralai-Mistral-Nemo-Instruct-2407", "google-gemma-2-2b-it", "LFM2.5-8B-A1B"]
CLOCK = {"name": "clock", "description": "The time", "parameters": {"type": "object", "properties": {}}}


def said(role, topic, **fields):
    return Message(role, f"{topic} and so on." * 8, **fields)


def step(number):
    call = ToolCall(f"call{number}abcd", "clock", "{}")
    thoughts = f"Thought {number}. " * 8
    result = said("tool", f"Result {number}", tool_call_id=call.id, name="clock")
    return [Message("assistant", "", reasoning_content=thoughts, tool_calls=(call,)), result]


def encoder_for(name, source=None):
    return PromptEncoder(model_for(name)._file, source or source_of(name), 100_000, has_state=True, has_window=False)


def is_foreseen(prompt, later):
    shared = min(shared_length(list(prompt.tokens), list(later.tokens)), len(prompt.tokens) - 1)
    return shared <= 2 * NEAR or any(shared - NEAR - MARGIN <= place <= shared for place in prompt.checkpoints)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.extended) for name in ALL]
)
def test_the_next_turn_a_retry_an_edit_and_a_new_conversation_each_have_a_place(name):
    encoder, system, question = encoder_for(name), said("system", "Rules"), said("user", "Next")
    answer = said("assistant", "Answer", reasoning_content="Hm. " * 30)
    chat = [system, said("user", "First"), answer, said("user", "Second")]
    for messages, options in ((chat, ChatOptions()), ([*chat, *step(1), *step(2)], ChatOptions(tools=[CLOCK]))):
        prompt = encoder.encode(messages, options)
        cases = {
            "next turn": [*messages, answer, question],
            "retry": messages,
            "edit": [*messages[:-1], replace(messages[-1], content="Changed")],
            "new conversation": [system, question],
        } | ({"next call": [*messages, *step(3)]} if options.tools else {})
        assert [case for case, later in cases.items() if not is_foreseen(prompt, encoder.encode(later, options))] == []


def test_a_prompt_that_a_client_has_spelled_out_has_them_too():
    encoder = encoder_for("Qwen3.5-4B")
    chat = [said("system", "Rules"), said("user", "First"), said("assistant", "Answer"), said("user", "Second")]
    tokens = encoder.encode(chat).tokens
    later = [*chat, said("assistant", "Yes"), said("user", "Next")], [*chat[:3], said("user", "X")], chat[::3]
    for given in (list(tokens), Prompt(tokens), encoder.render(chat, ChatOptions()).text):
        assert all(is_foreseen(encoder.encode(given), encoder.encode(other)) for other in later)
    assert encoder.encode([TOKENS.index("a")] * 100).checkpoints == (99,)


def test_the_template_runs_as_often_for_a_long_conversation_as_for_a_short_one(monkeypatch):
    encoder, counts = encoder_for("Qwen3.5-4B"), []
    render = encoder.template.render
    monkeypatch.setattr(encoder.template, "render", lambda *given: counts.append(len(given[0])) or render(*given))
    encoder.encode([Message("user", "Hi"), Message("assistant", "Hello")] * 100 + [Message("user", "Bye")])
    assert len(counts) == 4


def test_a_template_that_refuses_a_further_turn_still_takes_this_one():
    source = "{{ raise_exception('One turn') if messages[1] is defined }}{{ messages[0].content }}>"
    assert encoder_for("Qwen3.5-4B", source).encode([said("user", "First")]).checkpoints
