"""A call's arguments: what the grammar lets a model write, and what the parser makes of that."""

import json

import pytest
from scripted import call
from shipped import model_for

from edgespec import ChatOptions, EdgespecError, Message, Sampling, ToolCall

QWEN, GEMMA, JSON, PYTHON = "Qwen3-Coder", "google-gemma-4-31B-it", "Qwen-Qwen3-0.6B", "LFM2.5-Instruct"
FAMILIES = [QWEN, GEMMA, JSON, PYTHON, "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V3.2"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


class Caller:
    def __init__(self, name, schema):
        self.model = model_for(name)
        self.form = self.model.form(
            tools=[{"name": "f", "parameters": schema}], tool_choice="required", reasoning=False
        )

    def text(self, arguments):
        return self.form.formats[0].write([("f", arguments)]).lstrip()

    def reads(self, text):
        """As JSON, in which 1, 1.0 and true differ, and so does the order of keys."""
        [(_, arguments)] = self.model.writes(text, self.form).calls
        return json.dumps(arguments)

    def check(self, good, bad=()):
        assert [self.reads(self.text(arguments)) for arguments in good] == list(map(json.dumps, good))
        assert [arguments for arguments in bad if not self.model.bars(self.text(arguments), self.form)] == []

    def bars_twice(self, key):
        return self.model.bars(self.text({key: 1, "OTHER": 2}).replace("OTHER", key), self.form)


@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_come_in_any_order_each_once_and_the_required_ones_all(name):
    caller = Caller(name, having(["limit"], offset=INTEGER, limit=INTEGER, place=having(x=INTEGER, y=INTEGER)))
    caller.check([{"limit": 1, "place": {"y": 1, "x": 2}, "offset": 2}], [{"offset": 2}, {}, {"limit": 1, "z": 1}])
    assert caller.bars_twice("limit")


@pytest.mark.parametrize("name", [QWEN, JSON])
def test_a_tool_may_have_a_thousand_arguments(name):
    caller = Caller(name, having(["p700"], **{f"p{number}": INTEGER for number in range(1000)}))
    caller.check([{"p999": 1, "p700": 2, "p3": 3, "p520": 4}], [{"p999": 1}])
    assert caller.bars_twice("p700")


def test_more_required_arguments_than_there_are_flags_are_all_present():
    arguments = {f"p{number}": 1 for number in range(70)}
    caller = Caller(JSON, having(arguments, **dict.fromkeys(arguments, INTEGER)))
    caller.check([{"p9": 1} | arguments], [{key: 1 for key in arguments if key != left} for left in ("p0", "p69")])


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        (JSON, r'"M\u00fcnchen\/\ud83d\ude00"', "München/😀"),
        (PYTHON, r"'M\xfcnchen \U0001f600 \u8a9e \' \d+" + "\n'", "München 😀 語 ' \\d+\n"),
    ],
)
def test_an_argument_may_have_every_escape(name, written, meant):
    caller = Caller(name, having(city=STRING))
    assert caller.reads(caller.text({"city": "X"}).replace('"X"', written)) == json.dumps({"city": meant})


@pytest.mark.parametrize("name", [QWEN, "ByteDance-Seed-OSS"])
def test_a_value_has_the_type_of_the_branch_that_was_written(name):
    kinds = {"text": STRING, "count": INTEGER, "list": {"type": "array", "items": STRING}}
    branches = [having(["kind", "value"], kind={"const": kind}, value=schema) for kind, schema in kinds.items()]
    values = [("text", "30"), ("text", "thirty"), ("count", 30), ("list", ["a"])]
    good = [dict(pairs[::step]) for k, v in values for pairs in [[("kind", k), ("value", v)]] for step in (1, -1)]
    good.append({"kind": "text", "value": '["a"]'})
    Caller(name, {"oneOf": branches}).check(good, [{"value": "thirty", "kind": "count"}])


def test_without_a_tag_the_other_keys_tell_the_branch():
    branches = [having(["value", "unit"], value=INTEGER, unit=STRING), having(["value"], value=STRING)]
    Caller(QWEN, {"anyOf": branches}).check([{"value": 30, "unit": "m"}, {"value": "30"}])


def test_a_text_that_may_be_of_several_types_is_a_string_unless_it_is_valid_as_another():
    schema = having(a={"anyOf": [STRING, INTEGER | {"minimum": 5}, having(["x"], x=INTEGER)]})
    Caller(QWEN, schema).check([{"a": value} for value in (7, "3", "7.0", "07", " 7", "null", {"x": 1}, '{"y": 1}')])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_key_may_be_any_text(name):
    keys = ["First Name", "a/b", "größe", "og:title", "http://a/b", "12:30", "a, b"]
    schema = having(map={"type": "object", "additionalProperties": STRING}) | {"additionalProperties": INTEGER}
    Caller(name, schema).check([{"map": dict.fromkeys(keys, "x")} | dict.fromkeys(keys, 1)])


@pytest.mark.parametrize("name", [QWEN, PYTHON])
def test_a_named_key_may_hold_what_ends_a_key(name):
    Caller(name, having(**{"a=b": INTEGER, "a>\nb": INTEGER})).check([{"a=b": 1, "a>\nb": 2}])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        pytest.param(having(a=having()), {"a": {"any": [1], "key": "x"}}, id="an object without properties"),
        pytest.param(having(a=STRING) | {"additionalProperties": True}, {"b": 1, "a": "1", "c": "x"}, id="extra ones"),
        pytest.param(having(a=STRING | {"nullable": True}), {"a": None}, id="nullable"),
    ],
)
def test_what_a_schema_leaves_open_stays_open(name, schema, arguments):
    Caller(name, schema).check([arguments])


def test_a_tool_without_properties_has_no_arguments():
    Caller(JSON, having()).check([{}], [{"a": 1}])


@pytest.mark.parametrize(
    ("sloppy", "named"),
    [
        ({"$ref": "#/$defs/A", "$defs": {"A": STRING}}, "#/$defs/A"),
        ({"type": "object", "properties": []}, "properties"),
        ({"type": "int"}, "int"),
        ({"type": "object", "required": True}, "required"),
        ({"type": "array", "enum": ["a"]}, "enum"),
        ({"pattern": "(a"}, "unclosed"),
        ("string", "no schema"),
    ],
)
def test_a_sloppy_part_is_left_free_with_a_notice_unless_the_tool_is_strict(scripted_server, sloppy, named):
    engine, tool = scripted_server.engine, {"name": "f", "parameters": having(["a"], a=sloppy, b=INTEGER)}
    engine.turns = [call('{"a": {"x": 1}, "b": "no integer"}', "f")]
    options = ChatOptions(tools=[{"name": "other"}, tool], tool_choice="required")
    stream = engine.stream([Message("user", "Hi")], Sampling(temperature=0, max_tokens=70), options=options)
    written = "".join(piece.arguments for chunk in stream for piece in chunk.tool_calls)
    assert written.startswith('{"a": {"x": 1}, "b": ') and '"b": "' not in written and named in engine.notices[-1]
    with pytest.raises(EdgespecError, match=r"tools\[0\]"):
        engine.chat("Hi", options=ChatOptions(tools=[tool | {"strict": True}]))


def test_a_long_call_of_a_tool_whose_schema_is_its_own_choice_is_shown_and_continued():
    choices = [*(having(**{f"k{number}": INTEGER}) for number in range(40)), {"$ref": "#/$defs/A"}]
    schema = having(a={"type": "array", "items": {"$ref": "#/$defs/A"}}) | {"$defs": {"A": {"anyOf": choices}}}
    earlier = Message("assistant", "", tool_calls=(ToolCall("id", "f", json.dumps({"a": [{"k7": 1}] * 1000})),))
    messages = [Message("user", "Hi"), earlier, Message("tool", "Done", tool_call_id="id")]
    text = model_for(JSON).template.render(messages, ChatOptions(tools=[{"name": "f", "parameters": schema}])).text
    assert text.count('{"k7": 1}') == 1000
    Caller(JSON, schema).check([{"a": [{"k7": 1}, {"k39": 2}]}], [{"a": [{"k40": 1}]}])
