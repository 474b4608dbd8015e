"""A reply under a schema: its grammar bars only what is invalid, and what no grammar can hold is checked at the end."""

import json
import re
import tracemalloc

import numpy as np
import openai
import pytest
from scripted import chat

from edgespec import EdgespecError, Sampling
from edgespec.sampling.escapes import without_stray_escapes
from edgespec.sampling.grammar import enforceable
from scripts.check.grammars import takes

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
INT64 = INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}
ODD = 2**53 + 1  # no double holds it


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def check(schema, good, bad):
    texts = [text if isinstance(text, str) else json.dumps(text) for text in (*good, *bad)]
    assert [text for text in texts if takes(Sampling(json_schema=schema), text)] == texts[: len(good)]


@pytest.fixture
def reply_to(scripted_server):
    def reply(text, schema, **sampling):
        scripted_server.engine.turns = [text]
        return scripted_server.engine.chat("Hi", Sampling(temperature=0, json_schema=schema, **sampling))

    return reply


def test_a_model_may_copy_escapes_and_large_numbers(reply_to):
    text = rf'{{"city": "M\u00fcnchen \ud83d\ude00 a\/b", "id": {ODD}}}'
    assert reply_to(text, having(city=STRING, id={"const": ODD})).content == text


def test_an_escape_that_is_a_likely_second_choice_stays_allowed():
    allowed = np.array([False, True, True, False, False])
    masks = (without_stray_escapes(allowed, np.array([0, logit, -9, -9, -9]), [1]) for logit in (-1, -5))
    assert [mask[1] for mask in masks] == [True, False]


def test_a_model_that_wanted_other_words_does_not_fall_into_escapes(scripted_server, reply_to):
    schema = having(["größe", "code"], größe={"const": 'a/"'}, code=STRING | {"pattern": "^[A-C]{2}$"})
    eager = dict.fromkeys(scripted_server.engine.vocabulary.breakers(("\\",)), 20)
    assert re.fullmatch(r'{"größe": "a/\\.*", "code": "[A-C]{2}"}', reply_to("No.", schema, logit_bias=eager).content)
    meant = r'{"gr\u00f6\u00dfe": "a\/\"", "code": "\u0041B"}'
    assert reply_to(meant, schema).content == meant


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING, [r'"\u0041\/\b\uD83D\uDE00"', '"\x7f"'], [r'"\ud83d"', r'"\ude00"', r'"\x41"', '"\n"']),
        (STRING | {"minLength": 2, "maxLength": 2}, [r'"\u00fc\ud83d\ude00"'], [r'"\ud83d\ude00"', r'"\u00fcab"']),
        (STRING | {"pattern": r"^\p{Lu}ü/$"}, [r'"\u00c4\u00FC\/"', r'"\u0041ü/"'], [r'"\u00e4ü/"', r'"A\u00fd/"']),
        (STRING | {"format": "uri"}, [r'"http:\/\/a\/b?c\u0026d"'], [r'"http:\/\/a\u0020b"']),
        ({"enum": ["München", "a/😀"]}, [r'"M\u00fcnchen"', r'"a\/\ud83d\ude00"'], [r'"M\u00fdnchen"']),
        (having(größe=INTEGER), [r'{"gr\u00f6\u00DFe": 1}'], [r'{"gr\u00f6e": 1}']),
        (having(a=INTEGER) | {"additionalProperties": STRING}, [r'{"\u0062": "x"}'], [r'{"\u0061": "x"}']),
    ],
)
def test_a_string_may_have_every_escape(schema, good, bad):
    check(schema, good, bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"const": ODD}, [ODD], [ODD - 1]),
        ({"enum": [ODD, 10**30, 1e-7]}, [ODD, 10**30, "1e-07", "0.0000001"], [ODD - 1, ODD + 1, 10**30 + 1]),
        (INTEGER | {"minimum": ODD, "exclusiveMaximum": ODD + 2}, [ODD, ODD + 1], [ODD - 1, ODD + 2]),
        (INT64, [-(2**63), 2**63 - 1], [-(2**63) - 1, 2**63, 10**19]),
        (INTEGER, [10**80 - 1, 1 - 10**80], [10**80, "01"]),
        ({"type": "number"}, [f"0.{'0' * 40}", "1.5E+308", "12e3"], [f"0.{'0' * 41}", 10**80, "1e309", "1e0000"]),
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["1e-05", 5e-324, 0.999], [0, "1e0", f"0.{'9' * 20}"]),
        ({"minimum": -2.5, "maximum": 1500}, [-2.5, "-2.50", "1.5e3", "9e-9"], [-2.51, "1.51e3", 1500.01, "-3e0"]),
        ({"multipleOf": 0.15}, [0.3, 1.5, "1.500", -3], [0.1, 1, 0.151]),
        (INT64 | {"multipleOf": 86400}, [86400 * 10**14], [86400 * 10**14 + 100, 86400 * 10**15]),
        (INTEGER | {"multipleOf": 997, "minimum": 1}, [997 * 12345], [0, 998]),
    ],
    ids=str,
)
def test_a_number_is_exact_and_has_an_end(schema, good, bad):
    check(schema, good, bad)


BESIDE = having(x=INTEGER) | {"anyOf": [having(["a"], a=INTEGER), having(["b"], b=INTEGER)]}
TAGGED = having(["kind"], kind=STRING) | {"anyOf": [having(kind={"const": k}, **{k: INTEGER}) for k in "ab"]}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (having(a=having()), [{"a": {"any": [1], "key": None}}], [{"a": {}, "b": 1}]),
        (STRING | {"nullable": True, "enum": ["a"]}, ["null", '"a"'], ['"null"']),
        (BESIDE, [{"x": 1, "a": 1}, {"b": 1}, {"x": 1, "a": 1, "b": 1}], [{"x": 1}, {"x": 1, "a": 1, "z": 1}]),
        (TAGGED, [{"kind": "a", "a": 1}], [{"kind": "a", "b": 1}, {"kind": "a", "z": 1}]),
        (having(a=INTEGER, b=INTEGER), [{"a": 1, "b": 1}], [{"b": 1, "a": 1}, '{"a": 1, "a": 1}', '{"a":1}']),
        (having(a={}, b={}, c={}) | {"minProperties": 2}, [{"b": 1, "c": 1}], [{"c": 1}, {}]),
        (having(["c"], a={}, b={}, c={}) | {"maxProperties": 2}, [{"b": 1, "c": 1}], [{"a": 1, "b": 1, "c": 1}]),
        ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER}, [{"b": 1}], [{"c": 1}]),
        (having(a={}) | {"if": having(a={"const": 1}), "then": having(["b"], b={})}, [{"a": 1, "b": 1}], [{"z": 1}]),
        ({"patternProperties": {"a": INTEGER, "b": {"minimum": 5}}}, [{"ab": 5, "a": 1}], [{"ab": 4}, {"ab": 5.5}]),
        (having(a=INTEGER, b=False, c=STRING | {"pattern": "^a$", "minLength": 2}), [{"a": 1}], ['{"b"', '{"c"']),
        ({"items": [INTEGER], "additionalItems": False}, [[1]], [[1, 2]]),
        ({"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        ({"$id": "http://a.invalid/s", "$defs": {"x": {"$anchor": "n"} | INTEGER}, "$ref": "s#n"}, [1], [1.5]),
        ({"pattern": r"(?i)^ab$|(^|,)c(/|$)"}, ['"aB"', '"x,c"', '"C/x"'], ['"abx"', '"xc"']),
        ({"pattern": "^a{,3}$"}, ['""', '"aaa"'], ['"aaaa"', '"a{,3}"']),
        (having(a=STRING | {"required": True}), [{"a": "x"}], [{"a": 1}]),
        ({"format": "date"}, ['"2000-02-29"'], ['"1900-02-29"', '"2001-04-31"']),
        ({"format": "ipv6"}, ['"::"', '"1::8"', '"::ffff:1.2.3.4"'], ['"1::2::3"', '"1:2:3:4:5:6:7:8:9"']),
        ({"format": "duration"}, ['"P1Y2MT3S"', '"P2W"'], ['"P"', '"P1S"']),
    ],
)
def test_what_a_schema_allows(schema, good, bad):
    check(schema, good, bad)


def test_a_thousand_optional_properties_are_taken(reply_to):
    text = '{"p3": "a", "p520": "b", "p999": "c"}'
    assert reply_to(text, having(**{f"p{number}": STRING for number in range(1000)})).content == text


def test_a_long_chain_of_references_is_taken():
    chain = {str(at): {"type": "array", "items": {"$ref": f"#/$defs/{(at + 1) % 1200}"}} for at in range(1200)}
    check({"$ref": "#/$defs/0", "$defs": chain}, [[[[]], []]], [])


BROKEN = {
    "uniqueItems": ({"type": "array", "uniqueItems": True}, "[1, true, 2]", "[1, 2, 1.0]"),
    "oneOf": ({"oneOf": [INTEGER, {"minimum": 5}]}, "1", "7"),
    "not": ({"not": STRING}, "1", '"a"'),
    "contains": ({"type": "array", "contains": {"multipleOf": 0.01, "type": "number"}}, "[0.07]", '["a"]'),
    "if": ({"if": INTEGER, "then": {"minimum": 5}}, "7", "1"),
    "dependentRequired": (having(a={}, b={}) | {"dependencies": {"a": ["b"]}}, '{"b": 1}', '{"a": 1}'),
    "unevaluatedProperties": (
        {"patternProperties": {"^a": {}}, "unevaluatedProperties": False},
        '{"a": 1}',
        '{"b": 1}',
    ),
    "pattern": (STRING | {"pattern": "^(?!ab)a"}, '"ac"', '"ab"'),
}


@pytest.mark.parametrize("keyword", BROKEN)
def test_a_reply_that_breaks_its_schema_is_an_error_that_names_the_keyword(reply_to, keyword):
    inner, good, bad = BROKEN[keyword]
    schema = having(x={"anyOf": [{"$ref": "#/$defs/x"}, {"const": None}]}) | {"$defs": {"x": inner}}
    assert reply_to(f'{{"x": {good}}}', schema).finish_reason == "stop"
    with pytest.raises(EdgespecError, match=rf"`{keyword}`.* \$\.x"):
        reply_to(f'{{"x": {bad}}}', schema)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_server_gives_that_error(scripted_server, is_streamed):
    schema, _, bad = BROKEN["uniqueItems"]
    scripted_server.engine.turns = [bad]
    with pytest.raises(openai.APIError, match="uniqueItems"):
        chat(
            scripted_server,
            is_streamed,
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        )


def test_a_reply_that_is_cut_short_is_not_checked(reply_to):
    schema, _, bad = BROKEN["uniqueItems"]
    replies = reply_to(bad, schema, max_tokens=3), reply_to(bad, schema, stop=["2"])
    assert [reply.finish_reason for reply in replies] == ["length", "stop"]


def test_a_check_that_would_take_for_ever_is_an_error(reply_to, monkeypatch):
    monkeypatch.setattr("edgespec.sampling.json_schema.validation.MAX_SECONDS", 0.05)
    with pytest.raises(EdgespecError, match="could not be checked"):
        reply_to(f'"{"a" * 50}b"', {"not": {"pattern": "^(a|a|aa)+$"}})


def test_strict_takes_a_one_of_only_if_its_branches_exclude_each_other():
    tagged = [having(["kind"], kind={"const": kind}) for kind in "ab"]
    for branches in (tagged, [STRING, INTEGER], [having([key], **{key: STRING}) for key in "ab"]):
        assert not enforceable({"oneOf": branches}, "schema", is_strict=True).left_out
    with pytest.raises(EdgespecError, match="oneOf"):
        enforceable({"oneOf": [having(a=STRING), having(b=STRING)]}, "schema", is_strict=True)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"$ref": "http://a.invalid/other"}, "no part of this schema"),
        (having(["a"], a={"$ref": "#"}), "no value can follow"),
        ({"allOf": [{"anyOf": [having(**{f"{k}{at}": {}}) for k in "ab"]} for at in range(30)]}, "steps"),
        ({"pattern": "(a{1000}){1000}"}, "repeats"),
        (having(**{f"p{number}": True for number in range(1001)}), "1,000 properties"),
    ],
)
def test_a_schema_that_cannot_be_used_gets_its_reason(schema, reason):
    with pytest.raises(EdgespecError, match=reason):
        enforceable(schema, "schema")


def test_large_schemas_are_kept_only_up_to_a_size():
    tracemalloc.start()
    try:
        for number in range(200):
            enforceable({"const": f"{number}{'a' * 250_000}"}, "schema")
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 64 << 20
