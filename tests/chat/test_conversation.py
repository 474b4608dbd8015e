"""The window of a chat that fits the context, and saved chats."""

import os

import pytest

from edgespec.chat.conversation import Conversation
from edgespec.chat.messages import parse_messages
from edgespec.chat.prompt import Prompt
from edgespec.cli.chat import saved
from edgespec.errors import EdgespecError, PromptTooLongError
from edgespec.message import Message

SYSTEM = Message("system", "S" * 10)


def encode(messages):
    if len(tokens := list("".join(message.content for message in messages).encode())) >= 100:
        raise PromptTooLongError
    return Prompt(tuple(tokens))


def talk(*questions):
    turns = [message for text in questions for message in (Message("user", text), Message("assistant", "." * 5))]
    return Conversation([SYSTEM, *turns[:-1]])


def test_the_oldest_turns_go_and_the_system_prompt_stays():
    conversation = talk(*(letter * 5 for letter in "abcdefgh"))
    assert len(conversation.prompt(encode, 100, 15).tokens) == 85 and conversation.start == 0
    assert bytes(conversation.prompt(encode, 100, 16).tokens) == b"SSSSSSSSSSggggg.....hhhhh"
    assert len(conversation.messages) == 16


def test_a_message_that_can_never_fit_costs_no_turn():
    conversation = talk("a", "b", "c" * 95)
    with pytest.raises(PromptTooLongError):
        conversation.prompt(encode, 100, 10)
    assert conversation.start == 0


def test_undoing_a_turn_brings_back_those_that_it_pushed_out():
    conversation = talk("a", "b" * 40, "c" * 60)
    assert len(conversation.prompt(encode, 100, 10).tokens) == 70
    conversation.take_back()
    assert conversation.window(conversation.start) == conversation.messages and len(conversation.turns) == 4


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    saved.save(path := tmp_path / "chat.json", [SYSTEM])

    def disk_is_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(EdgespecError, match="No space"):
        saved.save(path, [])
    assert saved.load(path) == [SYSTEM] and os.listdir(tmp_path) == ["chat.json"]


def test_version_1_opens(tmp_path):
    (path := tmp_path / "chat.json").write_text(
        '{"version": 1, "messages": [{"role": "user", "content": "\\u00e9\\n"}]}'
    )
    assert saved.load(path) == [Message("user", "é\n")]


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ({"role": "user"}, "must be a list"),
        (["hi"], r"messages\[0\]` must be an object"),
        ([{"role": ["user"], "content": "a"}], "has the role"),
        ([{"role": "user", "content": None}], "content` must be a text"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "'input_audio'"),
        ([{"role": "assistant", "content": "", "tool_calls": [{}]}], "tool_calls"),
        ([{"role": "user", "content": "a", "videos": ["aGk="]}], "videos` is not supported"),
        ([{"role": "assistant", "content": "a", "toolCalls": [{}]}], "Did you mean tool_calls"),
    ],
)
def test_messages_that_cannot_be_read(items, words):
    with pytest.raises(EdgespecError, match=words):
        parse_messages(items)


def test_a_messages_other_keys_are_honoured_or_cannot_change_the_answer():
    item = {"role": "assistant", "content": None, "refusal": "No.", "thinking": "Hm", "images": [], "created_at": 1}
    assert parse_messages([item]) == [Message("assistant", "No.", reasoning_content="Hm")]
