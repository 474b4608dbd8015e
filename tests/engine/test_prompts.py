"""A prompt keeps its conversation, or says that it has lost it."""

import copy
import json
import logging
import pickle

import pytest
from scripted import Scripted, write_agent

import edgespec
from edgespec import ChatOptions, Message, Sampling, SettingsError

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
MUST_CALL = ChatOptions(tools=[{"name": "weather", "parameters": CITY}], tool_choice="required")
QUESTION, GREEDY = [Message("user", "Rain?")], Sampling(temperature=0, max_tokens=120)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with Scripted(write_agent(tmp_path_factory.mktemp("model") / "agent.gguf")) as engine:
        yield engine


def calls_in(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls][:1]


@pytest.mark.parametrize("make", ["prepare", "encode"])
@pytest.mark.parametrize("kept", [lambda same: same, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_prompt_keeps_its_tools(agent, make, kept):
    prompt = kept(getattr(agent, make)(QUESTION, options=MUST_CALL))
    replies = [agent.generate(prompt, GREEDY), *agent.generate([prompt, prompt], GREEDY)]
    assert list(map(calls_in, replies)) == [[("weather", {"city": "Oslo"})]] * 3


@pytest.mark.parametrize("strip", [list, tuple, lambda ids: [*ids, 9, 9], lambda ids: json.loads(json.dumps(ids))])
def test_a_copy_that_has_lost_the_tools_is_refused(agent, strip):
    tokens = strip(agent.encode(QUESTION, options=MUST_CALL))
    for use in (agent.generate, agent.stream):
        with pytest.raises(SettingsError, match=r"encoded with tools.*`prepare`"):
            use(tokens, GREEDY)
    assert not agent.generate(edgespec.Prompt(tokens), GREEDY).tool_calls


def test_a_prompt_is_not_a_sequence_and_is_checked_like_one(agent):
    prompt = agent.prepare(QUESTION, options=MUST_CALL)
    assert list(prompt.tokens) == agent.encode(QUESTION, options=MUST_CALL)
    with pytest.raises(TypeError):
        list(prompt)
    with pytest.raises(SettingsError, match="`options` differ"):
        agent.stream(prompt, options=ChatOptions(reasoning=False))
    for tokens in ([10**9], ["a"], 7):
        with pytest.raises(SettingsError, match="token id"):
            agent.generate(edgespec.Prompt(tokens))


def test_the_end_token_waits_for_min_tokens(agent):
    short = agent.chat(QUESTION, GREEDY)
    longer = agent.chat(QUESTION, Sampling(temperature=0, max_tokens=120, min_tokens=len(short.tokens) + 5))
    assert short.text == "Hello." and longer.tokens[: len(short.tokens)] == short.tokens
    assert len(longer.tokens) == len(short.tokens) + 5 and longer.finish_reason == "stop"
    with pytest.raises(SettingsError, match="`min_tokens` must be from 0 to 4"):
        Sampling(max_tokens=4, min_tokens=5)


def test_without_on_notice_a_notice_is_logged_as_a_warning(tiny, caplog):
    with edgespec.load(tiny(context=64), None, edgespec.Loading(context_size=128)):
        (record,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert record.name == "edgespec" and "was trained for 64 tokens" in record.getMessage()
