"""On drawn schemas: a grammar takes every valid value, allows no other, and the parser returns what was written."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from drawn_schemas import Drawer, Speller
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from shipped import ALL, marks_of, model_for, read

from edgespec import Sampling
from edgespec.chat.calls.grammar import CallGrammar
from edgespec.sampling.grammar import grammar_of, parser_limits
from edgespec.sampling.json_schema.shapes import parse_exactly
from edgespec.sampling.lark import Lark

END = 256
SEEDS = 3  # for each way of writing arguments


class Bytes:
    """A vocabulary of single bytes, an end, and special tokens for these marks."""

    def __init__(self, marks=()):
        self.marks = {mark: END + 1 + at for at, mark in enumerate(marks)}
        self.tokens = [*(bytes([byte]) for byte in range(END)), b"<end>", *map(str.encode, marks)]
        self.eos_token_id, self.bos_token_id, self.special_token_ids = END, None, [END, *self.marks.values()]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())

    def encode(self, text):
        parts = enumerate(Lark(self.marks).split(text))
        return [token for at, part in parts for token in ([self.marks[part]] if at % 2 else part.encode())]

    def decode(self, tokens):
        return b"".join(self.tokens[token] for token in tokens).decode(errors="replace")


class Language:
    def __init__(self, grammar, words):
        self._start, self._words = LLMatcher(words.tokenizer, grammar, log_level=0, limits=parser_limits()), words

    def check_takes(self, text):
        matcher, tokens = self._start.deep_copy(), [*self._words.encode(text), END]
        for at, token in enumerate(tokens):
            assert matcher.compute_logit_bias()[token], f"{self._words.decode(tokens[: at + 1])!r} of {text!r}"
            matcher.consume_token(token)

    def strays(self, texts, rng):
        """Texts that it allows: the start of a valid one, any few tokens, and an end of another that fits there."""
        for _ in range(8):
            start, end = (self._words.encode(rng.choice(texts)) for _ in range(2))
            tokens, matcher = start[: rng.randrange(len(start))], self._start.deep_copy()
            matcher.consume_tokens(tokens)
            for _ in range(rng.choice([0, 1, 2, 8])):
                allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
                assert not matcher.is_error(), f"no way on from {self._words.decode(tokens)!r}"
                if (token := int(rng.choice(allowed))) != END:
                    tokens.append(token)
                    matcher.consume_token(token)
            fitting = [at for at in range(len(end) + 1) if matcher.validate_tokens([*end[at:], END]) > len(end) - at]
            yield from (self._words.decode(tokens + end[at:]) for at in rng.sample(fitting, min(2, len(fitting))))


def check_valid(text, schema):
    """With exact numbers, since 0.07 is no multiple of 0.01 in doubles."""
    jsonschema.Draft202012Validator(parse_exactly(json.dumps(schema))).validate(parse_exactly(text))


def test_a_reply_may_be_any_valid_value_and_no_other():
    words, strays = Bytes(), 0
    for seed in range(10 * SEEDS):
        rng = random.Random(seed)
        schema, value = Drawer(rng).arguments()
        language = Language(grammar_of(Sampling(json_schema=schema)), words)
        texts = [Speller(rng).value(value()) for _ in range(3)]
        for text in texts:
            check_valid(text, schema)
            language.check_takes(text)
        for text in language.strays(texts, rng):
            check_valid(text, schema)
            strays += text not in texts
    assert strays > 100


@pytest.fixture(scope="module")
def ways_of_writing():
    """A template for each notation and each set of tags. The tests of chat/ cover the texts around the arguments."""
    formats = ((name, model_for(name).form(tools=[{"name": "f"}]).formats[0]) for name in ALL)
    return {(format.notation, format.pairs and replace(format.pairs, nothing="")): name for name, format in formats}


def written(format, arguments, rng):
    speller, sample = Speller(rng, format.notation), {"key": 987654}
    if not format.pairs:
        return format.write([("f", sample)]).replace(format.notation.write(sample), speller.value(arguments))
    usual = format.pairs.write(sample, format.notation)
    return format.write([("f", sample if arguments else {})]).replace(usual, speller.pairs(arguments, format.pairs))


def parsed(text, form, rng):
    data, size = text.encode(), rng.choice([1, 5, 10_000])
    said = read([data[at : at + size] for at in range(0, len(data), size)], form)
    assert [name for name, _ in said.calls] == ["f"], text
    return json.dumps(said.calls[0][1], sort_keys=True)


def test_a_call_in_any_format_may_have_any_valid_arguments_and_no_others(ways_of_writing):
    assert len(ways_of_writing) > 15
    for name in ways_of_writing.values():
        vocabularies = Bytes(marks_of(name)[0]), Bytes()  # some vocabularies spell a mark in plain tokens
        for seed in range(SEEDS):
            rng, words = random.Random(f"{name} {seed}"), vocabularies[seed % 2]
            schema, value = Drawer(rng).arguments()
            form = model_for(name).form(tools=[{"name": "f"}], tool_choice="required", reasoning=False)
            form = replace(form, options=replace(form.options, tools=[{"name": "f", "parameters": schema}]))
            language = Language(CallGrammar(words.marks, form.formats[:1]).text(form.options.tools, False), words)
            given = [value() for _ in range(3)]
            texts = [written(form.formats[0], arguments, rng) for arguments in given]
            for arguments, text in zip(given, texts, strict=True):
                language.check_takes(text)
                assert parsed(text, form, rng) == json.dumps(arguments, sort_keys=True), text
            for text in language.strays(texts, rng):
                check_valid(parsed(text, form, rng), schema)
