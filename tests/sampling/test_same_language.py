"""Grammars mean what they mean in llama.cpp, and ordinary schemas are taken."""

import datetime
import decimal
import itertools
import json
import math
import pathlib
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from helpers import ask
from tiny_models import TOKENS

from edgespec import EdgespecError, Sampling
from edgespec.sampling.grammar import enforceable, grammar_of
from scripts import llama_source
from scripts.check.grammars import cases, difference, takes

FINISHED = {
    "arithmetic": "1+x=2\n",
    "c": "int f(){int x = 1;// done\nreturn x;}",
    "chess": "1. e4 e5\n2. Nf3 Nc6\n",
    "english": "Hello there.",
    "japanese": "こんにちは 世界",
    "json": '{"a": [1, "b\\n", {"c": null}]}',
    "json_arr": '[\n1,\n"a"]',
    "list": "- one\n- two\n",
}


def test_the_grammars_in_llama_cpps_tests_take_the_same_texts():
    found = cases("grammar")
    differing = [case.name for case in found if difference(case, is_schema=False)]
    assert len(found) > 20 and differing == ["token rule alternative after a char rule"]  # as the manual says


@pytest.mark.parametrize("name", [path.stem for path in (llama_source.source_folder() / "grammars").glob("*.gbnf")])
def test_every_grammar_that_llama_cpp_ships_can_finish(name):
    source = (llama_source.source_folder() / "grammars" / f"{name}.gbnf").read_text("utf-8")
    assert takes(Sampling(grammar=source), FINISHED[name])


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= e "b"\ne ::= n | "(" e ")"\nn ::= "a" "b"*', r"ab+|\(ab*\)b|\(\(a\)\)b"),
        ('root ::= (w | "ab") "a" | "(" root\nw ::= "a"+ "b" "a" ")"', r"\(*(a+ba\)|ab)a"),
        ('root ::= w "b" | ")" root\nw ::= "a"*', r"\)*a*b"),
        ('root ::= "a"{2}+ "b"?*', "(aa)+b*"),
    ],
)
def test_no_rule_swallows_what_follows_it(grammar, pattern):
    for text in map("".join, itertools.chain(*(itertools.product("ab()", repeat=n) for n in range(5)))):
        assert takes(Sampling(grammar=grammar), text) == bool(re.fullmatch(pattern, text)), text


def test_a_json_string_stays_one_lexeme_since_that_is_far_faster():
    source = (llama_source.source_folder() / "grammars/json.gbnf").read_text("utf-8")
    rules = [
        line
        for line in grammar_of(Sampling(grammar=source)).replace("\\n", "\n").splitlines()
        if re.match(r"r\d", line)
    ]
    assert rules and not any("[^" in rule for rule in rules)


def test_rules_for_tokens(tiny, engine):
    opened, token = engine(tiny()), TOKENS.index("b")
    reply = ask(opened, "hi", grammar=f'root ::= "<a>" <[{token}]> <|im_start|> !<[0-{token}]> # <no>')
    assert reply.tokens[-3:-1] == [token, 3] and reply.tokens[-1] > token and reply.text.startswith("<a>")
    with pytest.raises(EdgespecError, match="<no> is not one token"):
        ask(opened, "hi", grammar="root ::= <no>")


def test_a_rule_for_any_other_token_does_not_let_the_reply_end_early(tiny, engine):
    opened, token = engine(tiny()), TOKENS.index("b")
    eager = dict.fromkeys(opened.vocabulary.ends, 100) | {token: -100}
    reply = ask(opened, "hi", grammar=f"root ::= !<[{token}]>{{3}} <[{token}]>", logit_bias=eager)
    assert (reply.tokens[3:], reply.finish_reason) == ([token], "stop")


@pytest.mark.parametrize(
    ("members", "taken"), [("a&&|", "&a|"), ("~~a", "a~"), ("+--", "+,-"), ("a-", "-a"), ("^+-~", "&")]
)
def test_a_class_of_characters_has_no_operations_on_sets(members, taken):
    sampling = Sampling(grammar=f"root ::= [{members}]")
    assert "".join(text for text in "&+,-a|~" if takes(sampling, text)) == taken


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (int, 1, "1"),
        (pathlib.Path, "a/b", 1),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {"kind": "cow"}),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "cat"}, {}),
        (Annotated[float, pydantic.Field(gt=0, le=0.5)], 0.001, 0),
        (Annotated[float, pydantic.Field(ge=-1.5, lt=-1)], -1.001, -1),
        (Annotated[float, pydantic.Field(ge=0, le=math.inf, default=math.inf)], 0.5, -1),
        (Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)], -5, 0.5),
        (Annotated[float, pydantic.Field(ge=-1.7976931348623157e308)], 0.5, "a"),
        (set[int], [1, 2], ["a"]),
        (dict[Literal["a", "b"], int], {"a": 1}, {"a": "b"}),
        (tuple[int, str], [1, "a"], [1]),
        (decimal.Decimal, "1.5", [1]),
        (datetime.date, "2020-01-31", "soon"),
        (uuid.UUID, str(uuid.UUID(int=1)), "1"),
        (pydantic.HttpUrl, "http://localhost/", 1),
    ],
    ids=str,
)
def test_what_pydantic_writes_is_taken_and_gets_no_other_keys(kind, good, bad):
    sampling = Sampling(
        json_schema=pydantic.create_model("Reply", total=Annotated[kind, pydantic.Field()]).model_json_schema()
    )
    texts = map(json.dumps, ({"total": good}, {"total": bad}, {"total": good, "more": 1}))
    assert [takes(sampling, text) for text in texts] == [True, False, False]


def having(name):
    return {"type": "object", "properties": {name: {"type": "integer"}}, "required": [name]}


A = {"$ref": "#/$defs/A"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        pytest.param({"allOf": [A], "description": "x"}, {"a": 1}, {"a": 1, "z": 1}, id="a described reference"),
        pytest.param({"allOf": [A, having("b")]}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "z": 1}, id="an intersection"),
        pytest.param(A | having("b"), {"a": 1, "b": 1}, {"a": 1, "b": 1, "z": 1}, id="an extension"),
        pytest.param({"allOf": [having("b"), {"anyOf": [A, having("c")]}]}, {"b": 1, "a": 1}, {"b": 1}, id="a choice"),
        pytest.param({"anyOf": [{"not": {}}, A]}, {"a": 1}, 1, id="Zod 3's optional"),
    ],
)
def test_schemas_that_are_made_of_others(schema, good, bad):
    sampling = Sampling(json_schema=schema | {"$defs": {"A": having("a")}})
    assert [takes(sampling, json.dumps(value)) for value in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("pattern", "good", "bad", "is_exact"),
    [
        (r'^[^"]+$', "a\\\n", 'a"', True),
        (r"^[^/\\\d]+$", 'a"', "a\\", True),
        (r"^\<\é\>", "<é>a", "é", True),
        (r"^[^[\]]+$", "a", "[", True),
        (r"^[[:alpha:]][a-z&&[^e]]$", "Ab", "Ae", True),
        (r"^C:\\bin[(?=]$", "C:\\bin=", "C:", True),
        (r"^(?!(if|else)$)[a-z]+$", "a", "1", False),
        (r"\bfoo\b", "a foo", "a", False),
        (r"^(a|b)-\1$", "a-a", "c-c", False),
    ],
)
def test_a_pattern_holds_as_far_as_it_is_regular(pattern, good, bad, is_exact):
    schema = {"type": "string", "pattern": pattern}
    texts = (json.dumps(text, ensure_ascii=False) for text in (good, bad))
    assert [takes(Sampling(json_schema=schema), text) for text in texts] == [True, False]
    assert bool(enforceable(schema, "schema").left_out) != is_exact


@pytest.mark.parametrize(
    ("schema", "named", "is_binding"),
    [
        ({"type": "string", "format": "starts_with", "pattern": "^a.*"}, "starts_with", False),
        ({"type": "array", "uniqueItems": True}, "uniqueItems", True),
        ({"type": "integer", "multipleOf": 0.123456789}, "multipleOf", True),
        ({"type": "string", "pattern": "^(?!ab)a.*$"}, "looks ahead", True),
    ],
)
def test_what_cannot_be_enforced_is_named_and_the_rest_holds(tiny, engine, notices, schema, named, is_binding):
    ask(engine(tiny()), "hi", json_schema=schema, max_tokens=1)
    assert [named in notice for notice in notices] == [True] and not takes(Sampling(json_schema=schema), '"b"')
    try:
        enforceable(schema, "schema", is_strict=True)
    except EdgespecError as error:
        assert is_binding and named in str(error)
    else:
        assert not is_binding


@pytest.mark.parametrize(
    ("pattern", "reason"), [("(a", "unclosed group"), ("(?=a", "unclosed group"), ("[b-a]", "out of order")]
)
def test_a_bad_pattern_gets_its_reason(pattern, reason):
    with pytest.raises(EdgespecError, match=reason):
        grammar_of(Sampling(json_schema={"type": "string", "pattern": pattern}))
