"""On drawn schemas: a grammar takes every valid value, allows no other, and its parser returns what was written."""

import json
import os
import random

import jsonschema
import numpy as np
import pytest
from drawn_schemas import Drawer, Speller
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from edgespec import Sampling
from edgespec.chat.calls.argument_grammar import object_rule, pairs_rule
from edgespec.chat.calls.argument_parser import ArgumentParser
from edgespec.chat.calls.notation import JSON, TYPE, Notation, Pairs
from edgespec.chat.scanner import Scanner
from edgespec.chat.tools import Tool
from edgespec.sampling.grammar import grammar_of, lark_grammar, parser_limits
from edgespec.sampling.json_schema.shapes import parse_exactly
from edgespec.sampling.lark import Lark

END = 256
N = int(os.environ.get("N", 4))
QWEN = Pairs("\n<parameter=", ">\n", "\n</parameter>", "", ">\n", "\n</parameter>")
GLM = Pairs("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "", "</arg_key>\n<arg_value>", "</arg_value>")
NOTATIONS = {
    "json": (JSON, None),
    "gemma": (Notation(",", ":", delimiter='<|"|>'), None),
    "elements": (Notation(element_prefix="]<]minimax[>["), None),
    "python": (Notation(is_python=True), Pairs(", ", "=", "", "")),
    "qwen": (JSON, QWEN),
    "glm": (JSON, GLM),
    "cdata": (JSON, Pairs('<param name="', '">', "</param>", "", '">', "</param>", has_cdata=True)),
    "flagged": (JSON, Pairs('\n<p name="', '" string="false">', "</p>", "", '" string="true">', "</p>")),
    "typed": (JSON, Pairs('<p key="', f'" type="{TYPE}"<|sep|>', "</p>", "", '" type="string"<|sep|>', "</p>")),
}
MARKS = ['<|"|>', "]<]minimax[>[", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|sep|>"]


class Bytes:
    def __init__(self, marks):
        self.marks = {mark: 257 + at for at, mark in enumerate(marks)}
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<eos>", *map(str.encode, marks)]
        self.eos_token_id, self.bos_token_id, self.special_token_ids = 256, None, [256, *self.marks.values()]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())

    def encode(self, text):
        parts = enumerate(Lark(self.marks).split(text))
        return [token for at, part in parts for token in ([self.marks[part]] if at % 2 else part.encode())]

    def decode(self, tokens, errors="strict"):
        return b"".join(self.tokens[token] for token in tokens).decode(errors=errors)


VOCABULARIES = Bytes([]), Bytes(MARKS)


def grammar_for(tool, notation, pairs, words):
    lark = Lark(words.marks)
    end = lark.literal(f"{notation.element_prefix}</end>")
    start = (
        pairs_rule(lark, tool, notation, pairs, '"("', end, '"-"')
        if pairs
        else f"{object_rule(lark, tool, notation)} {end}"
    )
    return lark_grammar(lark.text(start), "x")


def parsed(text, tool, notation, pairs, size):
    if text == "-":
        return "{}"
    scanner, pieces = Scanner(), []
    parser = ArgumentParser(scanner, tool, notation, pieces.append)
    reading = parser.read_pairs(pairs, "</end>") if pairs else parser.read_object()
    text = text[bool(pairs) :]
    for at in range(0, len(text), size):
        scanner.text += text[at : at + size]
        if next(reading, "done") == "done":
            return "".join(pieces) + "}"
    raise AssertionError((text, pieces))


def check_taken(matcher, words, text, schema):
    matcher, tokens = matcher.deep_copy(), [*words.encode(text), END]
    for at, token in enumerate(tokens):
        assert matcher.compute_logit_bias()[token], (
            words.decode(tokens[: at + 1], "replace"),
            text,
            json.dumps(schema),
            matcher.get_error(),
        )
        matcher.consume_token(token)


def strays(matcher, words, texts, rng):
    """Texts that the grammar allows: the start of a valid one, any few tokens, and an end of another that fits."""
    for _ in range(12):
        start, end = (words.encode(rng.choice(texts)) for _ in range(2))
        tokens, walker = start[: rng.randrange(len(start))], matcher.deep_copy()
        walker.consume_tokens(tokens)
        for _ in range(rng.choice([0, 1, 2, 8])):
            allowed = np.flatnonzero(np.frombuffer(walker.compute_logit_bias(), np.uint8))
            assert not walker.is_error(), (words.decode(tokens, "replace"), walker.get_error())
            if (token := int(rng.choice(allowed))) != END:
                tokens.append(token)
                walker.consume_token(token)
        fitting = [at for at in range(len(end) + 1) if walker.validate_tokens([*end[at:], END]) > len(end) - at]
        yield from (words.decode(tokens + end[at:]) for at in rng.sample(fitting, min(2, len(fitting))))


def check_valid(text, schema, written=None):
    errors = list(jsonschema.Draft202012Validator(parse_exactly(json.dumps(schema))).iter_errors(parse_exactly(text)))
    assert not errors, (written, text, errors[0].message[:200], json.dumps(schema))


def test_reply():
    for seed in range(N):
        rng, words = random.Random(seed), VOCABULARIES[0]
        schema, value = Drawer(rng).arguments()
        matcher = LLMatcher(words.tokenizer, grammar_of(Sampling(json_schema=schema)), limits=parser_limits())
        texts = [Speller(rng).value(value()) for _ in range(3)]
        for text in texts:
            check_taken(matcher, words, text, schema)
        for text in [*texts, *strays(matcher, words, texts, rng)]:
            check_valid(text, schema)


@pytest.mark.parametrize("name", NOTATIONS)
def test_call(name):
    notation, pairs = NOTATIONS[name]
    for seed in range(N):
        rng, words = random.Random(f"{name}{seed}"), VOCABULARIES[seed % 2]
        schema, value = Drawer(rng).arguments()
        tool, speller, texts = Tool("f", "", schema), Speller(rng, notation), []
        matcher = LLMatcher(words.tokenizer, grammar_for(tool, notation, pairs, words), limits=parser_limits())
        end = f"{notation.element_prefix}</end>"
        for _ in range(3):
            given = value()
            text = (f"({speller.pairs(given, pairs)}{end}" if given else "-") if pairs else speller.value(given) + end
            texts.append(text)
            check_taken(matcher, words, text, schema)
            back = parsed(text, tool, notation, pairs, rng.choice([1, 3, 1000]))
            assert json.dumps(json.loads(back), sort_keys=True) == json.dumps(given, sort_keys=True), (
                text,
                json.dumps(schema),
            )
        for text in strays(matcher, words, texts, rng):
            check_valid(parsed(text, tool, notation, pairs, rng.choice([7, 1000])), schema, text)
