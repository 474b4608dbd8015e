"""Replies that follow a JSON schema or a grammar."""

import json
import re

import jsonschema
import pytest
from helpers import AUTO, EIGHT, PLAIN, OpenEngine, ask, check_refusal
from tiny_models import TOKENS

from edgespec.sampling.grammar import GrammarError, grammar_of
from edgespec.sampling.matcher import GrammarConstraint
from edgespec.settings import Sampling, Speculation
from scripts import llama_source
from scripts.measure.constraints import CASES


@pytest.fixture(scope="module")
def pair(real):
    with OpenEngine(real("360m"), real("135m"), context_size=512) as engine:
        yield engine


@pytest.mark.parametrize("name", CASES)
def test_sampled_replies_are_valid_json_and_the_same_as_without_speculation(pair, kernels, name):
    prompt, schema = CASES[name]
    texts, accepted, drafted, forced = set(), 0, 0, 0
    for seed in range(2):
        ways = PLAIN, Speculation(draft_length=3) if seed % 2 else AUTO
        plain, reply = (ask(pair, prompt, way, 1.0, seed=seed, json_schema=schema) for way in ways)
        jsonschema.validate(json.loads(reply.text), schema)
        assert (reply.tokens, reply.finish_reason, plain.stats.drafted) == (plain.tokens, "stop", 0)
        texts.add(reply.text)
        accepted, drafted = accepted + reply.stats.accepted, drafted + reply.stats.drafted
        forced += reply.stats.sources["forced"]
    assert len(texts) > 1 and 0 < forced <= accepted < drafted


@pytest.mark.parametrize("way", [Speculation(verify="rejection"), EIGHT, Speculation(methods=("lookahead", "recycle"))])
def test_a_model_that_would_write_anything_is_held_to_the_grammar(tiny, engine, way):
    models = engine(tiny(padding=64), tiny(seed=1))
    for _ in range(5):
        reply = ask(models, "hi", way, 1.0, grammar='root ::= item{3,6}\nitem ::= ("ab" | "é" | [0-9]{2}) ";"')
        assert re.fullmatch("((ab|é|[0-9]{2});){3,6}", reply.text) and reply.finish_reason == "stop"


def test_forced_tokens_are_drafted_without_any_model_and_always_stand(pair):
    sentence = "Quixotic zebras juggle vermilion kumquats, obviously."
    reply = ask(pair, "hi", Speculation(methods=("lookup",), draft_length=32), grammar=f'root ::= "{sentence}"')
    assert (reply.text, reply.stats.rounds) == (sentence, 2) and reply.stats.accepted == reply.stats.drafted > 10


def test_a_token_outside_the_drafts_shortlist_can_be_forced(pair):
    rare = next(t for t in range(45_000, 49_000) if pair.vocabulary.piece(t).isalpha())
    word = pair.vocabulary.piece(rare).decode()
    assert ask(pair, "hi", EIGHT, grammar=f'root ::= "1\\n{word}"').text == f"1\n{word}"


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= text "."\ntext ::= [^\\n]+', "Hi. There."),
        ("root ::= .*", "a\nb"),
        ('root ::= "(" root? ")"', "(())"),
        (r'root ::= [\u0061-\u0063]+ [\u00e0abc] "\[\u0022\]\U000000e9" [a\-z] "\\u0041"', 'abc["]é-\\u0041'),
        ('root ::= start Start 1st\nstart ::= "a" start?\nStart ::= "b"\n1st ::= "c"', "aabc"),
    ],
)
def test_a_grammar_takes_what_it_takes_in_llama_cpp(pair, grammar, text):
    vocabulary = pair.vocabulary
    constraint = GrammarConstraint(grammar_of(Sampling(grammar=grammar)), vocabulary.for_grammars, vocabulary.ends)
    assert constraint.allowed([vocabulary.encode_text(letter)[0] for letter in text])[vocabulary.eos]


def test_a_grammar_that_fails_after_a_rejected_guess_only_loses_that_guess(tiny, engine, kernels):
    opened, grammar = engine(tiny()), 'root ::= "a" "b" ([ab]{6} | "c" ("d" | "e") endless)\nendless ::= endless "x"'
    prompt, into_the_trap = opened.encode("hi"), [TOKENS.index(letter) for letter in "abcdxxxx"]
    words = opened.vocabulary
    constraint = GrammarConstraint(grammar_of(Sampling(grammar=grammar)), words.for_grammars, words.ends)
    with pytest.raises(GrammarError, match="no way to go on"):
        constraint.allowed(into_the_trap[:4])
    way = Speculation(methods=(), draft_length=4, drafter=lambda tokens: into_the_trap[len(tokens) - len(prompt) :])
    settings = {"grammar": grammar, "logit_bias": {into_the_trap[2]: -100}}
    plain, drafted = (ask(opened, prompt, how, **settings) for how in (PLAIN, way))
    assert drafted.tokens == plain.tokens and drafted.stats.drafted > drafted.stats.accepted > 0


def test_llama_cpps_own_grammars_are_taken():
    files = list((llama_source.source_folder() / "grammars").glob("*.gbnf"))
    assert len(files) >= 8 and all(grammar_of(Sampling(grammar=file.read_text("utf-8"))) for file in files)


def test_the_flags_take_files_as_people_save_them(cli, tiny, tmp_path):
    model, file = tiny(), tmp_path / "mon schéma"
    ways = {
        "--json-schema-file": ('{\r\n"enum": [["é"]],\r\n"type": "array"}', json.loads, ["é"]),
        "--grammar-file": ('# a comment\r\n\r\nroot ::= "o" [ù] rest\r\nrest ::= "!"\r\n', str.strip, "où!"),
    }
    for flag, (content, read, expected) in ways.items():
        file.write_bytes(content.encode("utf-8-sig"))
        assert read(cli("run", model, "-p", "hi", flag, file).stdout) == expected


@pytest.mark.parametrize(
    ("flag", "content", "words"),
    [
        ("--json-schema-file", "{oops", "not a JSON schema"),
        ("--json-schema-file", "[]", "not an object"),
        ("--json-schema-file", '{"type": "colour"}', "colour"),
        ("--json-schema-file", '{"$ref": "other.json"}', "other.json"),
        ("--json-schema-file", '{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
        ("--grammar-file", "root ::= missing", "missing"),
        ("--grammar-file", 'root ::= "open', "grammar cannot be used"),
        ("--grammar-file", "", "grammar cannot be used"),
        pytest.param("--grammar-file", "".join(f"r{n} ::= r{n + 1}\n" for n in range(4000)), "limit", id="rules"),
        pytest.param("--json-schema-file", json.dumps({"anyOf": [{}] * 4000}), "limit", id="objects"),
    ],
)
def test_a_bad_schema_or_grammar_is_refused_before_any_model_is_looked_at(cli, tmp_path, flag, content, words):
    (file := tmp_path / "bad").write_text(content)
    check_refusal(cli("run", "absent.gguf", "-p", "hi", flag, file), 1, words)
