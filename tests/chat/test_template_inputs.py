"""What templates are given: tools whose schemas they would hide, and conversations that are left unfinished."""

import json

import pytest
from shipped import ALL, QUESTION, model_for

from edgespec import ChatOptions, Message, ToolCall
from edgespec.chat.messages import parse_messages
from edgespec.chat.unfinished import arguments_in, is_finished

PLACE = {"type": "object", "properties": {"postcode": {"type": "string", "description": "Five digits"}}}
# Each with the words that the model must see.
HARD_TO_SHOW = [
    ({"properties": {"place": {"$ref": "#/$defs/Place"}}, "$defs": {"Place": PLACE}}, ["postcode", "Five digits"]),
    ({"properties": {"place": {"anyOf": [PLACE, {"type": "null"}]}}}, ["postcode"]),
    ({"properties": {"unit": {"anyOf": [{"enum": ["kelvin"]}, {"type": "integer"}]}}}, ["kelvin"]),
    ({"properties": {"unit": {"const": "kelvin"}, "level": {"type": "integer", "enum": [404]}}}, ["kelvin", "404"]),
    ({"properties": {"type": {"type": "string", "description": "Which sort"}}}, ["Which sort"]),
    ({"properties": {"a": {"type": "object", "properties": {"required": {"enum": ["surely"]}}}}}, ["surely"]),
    ({"properties": {"all": {"type": "array", "items": {"$ref": "#/$defs/P"}}}, "$defs": {"P": PLACE}}, ["postcode"]),
    ({"oneOf": [PLACE, {"properties": {"latitude": {"type": "number"}}}]}, ["postcode", "latitude"]),
    ({"$ref": "#/$defs/Place", "$defs": {"Place": PLACE}}, ["postcode"]),
    (
        {"properties": {"n": {"$ref": "#/$defs/N"}}, "$defs": {"N": {"properties": {"kid": {"$ref": "#/$defs/N"}}}}},
        ["kid"],
    ),
]
SLOPPY = [
    {"properties": []},
    {
        "properties": {"a": "string", "b": {"type": "int", "anyOf": 3, "enum": "x"}, "c": {"$ref": "#/no"}},
        "required": True,
    },
    {"properties": {"a": {"$ref": ["x"], "items": [1], "type": [], "properties": 1, "description": 2}}},
]


def tool(schema):
    return {"name": "find", "description": "A search", "parameters": {"type": "object"} | schema}


@pytest.mark.parametrize("name", ALL)
def test_every_template_shows_every_parameter(name):
    template = model_for(name).template
    for schema, words in HARD_TO_SHOW + [(schema, ["A search"]) for schema in SLOPPY]:
        rendered = template.render([QUESTION], ChatOptions(tools=[tool(schema)]))
        assert all(word in rendered.text for word in words), schema
        assert not any("hides" in notice for notice in rendered.form.notices)


@pytest.mark.parametrize("name", ["google-gemma-4-31B-it", "openai-gpt-oss-120b", "Qwen3-Coder"])
def test_a_schema_that_is_shown_stays_as_it_is(name):
    properties = {
        "unit": {"type": "string", "enum": ["a", "b"]},
        "n": {"type": "integer", "minimum": 1},
        "place": PLACE,
    }
    text = model_for(name).template.render([QUESTION], ChatOptions(tools=[tool({"properties": properties})])).text
    assert "JSON Schema" not in text and "Parameters:" not in text


def test_a_template_that_shows_only_names_gets_a_notice():
    source = "{% for t in tools %}{{ t.function.name }}{% endfor %}<tool_call></tool_call>{{ messages[-1].content }}"
    template = model_for("Qwen3-Coder").vocabulary.template(source)
    [notice] = template.render([QUESTION], ChatOptions(tools=[tool(PLACE)])).form.notices
    assert "hides a part of the parameters of find" in notice


def test_references_that_double_at_each_level_are_not_all_copied():
    levels = {f"L{n}": {"properties": dict.fromkeys("abcdefgh", {"$ref": f"#/$defs/L{n + 1}"})} for n in range(30)}  # noqa: RUF024
    options = ChatOptions(tools=[tool({"properties": {"top": {"$ref": "#/$defs/L0"}}, "$defs": levels})])
    assert len(model_for("google-gemma-4-31B-it").template.render([QUESTION], options).text) < 200_000


def test_arguments_that_are_cut_off_anywhere_are_closed():
    whole = json.dumps({"text": 'Buy "mi\\lk" 🎉', "all": [True, None, -1.5e-7, {"a": []}], "n": False}, indent=1)
    for length in range(1, len(whole) + 1):
        assert "arguments" not in arguments_in(whole[:length]), whole[:length]
    assert arguments_in('{"text": "Buy mi') == {"text": "Buy mi"}
    assert arguments_in("{'a': NaN}") == {"arguments": "{'a': NaN}"}


@pytest.mark.parametrize("name", ALL)
def test_a_conversation_goes_on_after_a_call_that_was_cut_off(name):
    cut = Message("assistant", "", tool_calls=(ToolCall("call0abcd", "find", '{"postcode": "Buy mi'),))
    for rest in ([], [Message("tool", "Bad JSON", tool_call_id="call0abcd")]):
        messages = parse_messages([QUESTION, cut, *rest, Message("user", "Go on")])
        text = model_for(name).template.render(messages, ChatOptions(tools=[tool(PLACE)])).text
        assert "Buy mi" in text and "Go on" in text
    assert "Go on" in model_for(name).template.render([QUESTION, Message("assistant", ""), messages[-1]]).text


def test_half_an_emoji_becomes_a_replacement_character_and_a_null_result_is_empty():
    call = {"id": "a", "function": {"name": "find", "arguments": '{"postcode": "1\\ud83c"}'}}
    results = [{"role": "tool", "tool_call_id": "a", "content": content} for content in ("Done \ud83c", None)]
    items = [{"role": "user", "content": "\udf89 \ud83c\udf89"}, {"role": "assistant", "tool_calls": [call]}, *results]
    assert [message.content for message in parse_messages(items)] == ["\ufffd 🎉", "", "Done \ufffd", ""]
    assert "1\ufffd" in model_for("Qwen3-Coder").template.render(parse_messages(items)).text


@pytest.mark.parametrize(
    ("verdict", "texts"),
    [
        (True, ["Done.", "Why?\n", 'He said "no."', "**Yes!**", "好。", "Enjoy 🎉", "```py\nx\n```", '{"a": 1}']),
        (False, ["```json\n", "```\nprint(1).", "{", '{"a": "b.', '[{"a": 1}']),
        (
            None,
            [
                "The answer is",
                "Sure: ",
                "Sure. ",
                "1. Mango, 2.",
                "As in e.g.",
                "Well...",
                "- milk\n- eggs",
                "42",
                "<answer>",
            ],
        ),
    ],
)
def test_whether_a_message_is_finished(verdict, texts):
    assert [is_finished(text) for text in texts] == [verdict] * len(texts)


@pytest.mark.parametrize("name", ALL)
def test_a_finished_message_gets_a_new_turn_with_every_template(name):
    template, essay = model_for(name).template, [QUESTION, Message("assistant", "An essay.")]
    new, first = template.render(essay), template.render(essay[:1])
    assert "An essay." in new.text and new.form == first.form and new.text[-7:] == first.text[-7:]
    assert template.render(essay, ChatOptions(continue_final_message=True)).text.endswith("An essay.")
    assert template.render([QUESTION, Message("assistant", "An")]).text.endswith("An")
