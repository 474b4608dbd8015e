"""Drafts of another vocabulary, on real tokenizers. The fake draft knows the text, so every miss is the bridge's."""

import functools
import random

import numpy as np
import pytest
from fakes import FakeModel
from helpers import AUTO, EIGHT, PLAIN, ask
from tiny_models import TOKENS

from edgespec import EdgespecError, Message, Sampling, Speculation
from edgespec.chat.prompt import Prompt
from edgespec.decoding.round import Drafting
from edgespec.drafters.base import Question
from edgespec.drafters.bridge import Bridge
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.retokenizer import Retokenizer
from edgespec.drafters.translation import Vocabularies
from edgespec.engine.caching.prefix_cache import PrefixCache
from edgespec.engine.output import TokenList
from edgespec.engine.request import Request
from edgespec.engine.scheduler import Scheduler
from edgespec.evaluation.frequencies import RememberedDrafter
from edgespec.evaluation.function_model import FunctionModel
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.tokens.token_table import TokenTable
from edgespec.planner.experience import Experience
from edgespec.planner.planner import Planner
from edgespec.sampling.sampler import Sampler
from scripts import llama_source

KINDS = ["llama-bpe", "starcoder", "llama-spm", "gemma-4"]  # two with byte-level BPE, and two with byte fallback
PAIRS = [("llama-bpe", "starcoder"), ("starcoder", "llama-bpe"), ("llama-spm", "starcoder"), ("llama-bpe", "llama-spm")]
PROSE = " The harbour master wrote down every ship that came in, and she never once misjudged the tide."
PARTS = [
    *PROSE.replace(" ", "| ").split("|")[1:],
    *(
        "🦙",
        " 👩‍👩‍👧",
        "日本語の文章",
        "汉字",
        " Привет",
        " é",
        "1234567",
        " 3.14159",
        "  ",
        "     ",
        "\n",
        ".\n\n",
        "\t",
    ),
    *("<|end_of_text|>", "</s>", "<|endoftext|>", "<s>", "\n    return x"),
]
FOREIGN = [*TOKENS[:-50], *reversed(TOKENS[-50:]), "▁the", "ab", "abc"]


@functools.cache
def table(kind):
    file = ModelFile(llama_source.source_folder() / "models" / f"ggml-vocab-{kind}.gguf")
    return TokenTable(file.vocabulary)


def mixed_text(seed, parts=40):
    return "".join(random.Random(seed).choices(PARTS, k=parts)).encode()


def spelled(table, tokens):
    return b"".join(table.pieces[token] for token in tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_keeps_its_bytes_and_gets_no_control_token_wherever_it_is_cut(kind):
    own, rng = table(kind), random.Random(0)
    for seed in range(10):
        text, retokenizer, start = mixed_text(seed), Retokenizer(own, []), 0
        while start < len(text):
            retokenizer.extend(text[start : (start := start + rng.randint(1, 7))])
            tokens = retokenizer.settled + retokenizer.rest(text[start : start + 2])
            assert spelled(own, tokens) == text[: start + 2]
        assert not set(tokens) & set(own.vocabulary.controls.values())


@pytest.mark.parametrize("kind", KINDS)
def test_prose_gets_the_tokenizers_own_tokens(kind):
    own, retokenizer = table(kind), Retokenizer(table(kind), [])
    for byte in PROSE.encode():
        retokenizer.extend(bytes([byte]))
    expected = own.vocabulary.encode_text(f"x{PROSE}")[1:]
    assert retokenizer.settled + retokenizer.rest(b"") == expected


@pytest.mark.parametrize("part", [" word,", "汉字", " "])
def test_the_text_that_is_tokenised_again_does_not_grow(part, monkeypatch):
    own, lengths = table("starcoder"), []
    retokenizer, encode = Retokenizer(own, []), own.encode
    monkeypatch.setattr(own, "encode", lambda data: lengths.append(len(data)) or encode(data))
    for _ in range(3000):
        retokenizer.extend(part.encode())
    assert max(lengths[-500:]) <= max(lengths[: len(lengths) // 2]) < 1500


def knowing(own, text, is_right=lambda _: True):
    """A model that goes on with the text in its tokenizer's way, from wherever its tokens end."""
    usual, ends = own.encode(text), {}
    for index, token in enumerate(usual):
        ends[len(spelled(own, usual[:index]))] = token
    generator = np.random.default_rng(0)

    def logits_after(tokens):
        logits, said = np.full(len(own.pieces), -30, np.float32), spelled(own, tokens)
        if not text.startswith(said) or not is_right(len(said)):
            logits[generator.integers(len(logits), size=20)] = generator.normal(0, 3, 20)
        elif said == text:
            logits[own.vocabulary.eos] = 0
        else:
            logits[ends.get(len(said)) or own.longest_prefix(text[len(said) :])] = 0
        return logits

    return FunctionModel(logits_after, len(own.pieces), 4096)


def run(kinds, text, is_right=lambda _: True):
    target, draft = map(table, kinds)
    return share_guessed(target, draft, knowing(draft, text, is_right), text)


def share_guessed(target, draft, draft_model, text):
    """Of the positions that had a guess, or should have had one. The text's first token is the prompt."""
    bridge = Bridge(PrefixCache(draft_model), Vocabularies(draft, target), None, size=0.01)
    tokens, sources = list(target.encode(text)), []

    class Output(TokenList):
        def push(self, token):
            sources.append(token.source)
            return super().push(token)

    sampler = Sampler(Sampling(temperature=0, max_tokens=len(tokens) - 1), coupled=True)
    request = Request(Prompt(tuple(tokens[:1])), sampler, Drafting([bridge], 4), Output())
    Scheduler(PrefixCache(knowing(target, text)), Planner(Experience())).run(request)
    assert request.text == tokens
    return sources.count("draft") / (sources.count("draft") + sources.count("recovered") + sources.count("plain") - 1)


@pytest.mark.parametrize("kinds", PAIRS, ids="+".join)
def test_a_draft_that_knows_the_text_is_accepted_and_one_that_does_not_changes_nothing(kinds):
    assert run(kinds, PROSE.encode()) > 0.9
    assert np.mean([run(kinds, mixed_text(seed)) for seed in range(4)]) > 0.85
    for seed in range(2):
        assert run(kinds, mixed_text(seed, 20), is_right=lambda length: length % 3 == 0) < 0.7


def test_check_may_ask_about_texts_that_do_not_continue_each_other():
    target, draft = table("llama-bpe"), table("starcoder")
    bridge = Bridge(PrefixCache(knowing(draft, PROSE.encode())), Vocabularies(draft, target), None, size=0.01)
    drafter = RememberedDrafter(bridge, knowing(target, PROSE.encode()).slots[0], Prompt((0,)))
    tokens, sampler = list(target.encode(PROSE.encode())), Sampler(Sampling(), coupled=False)
    drafter.guess([*tokens[:4], tokens[0]], (), sampler)
    assert drafter.guess(tokens[:5], (), sampler).tokens[0] == tokens[5]


def test_digits_are_grouped_and_split_as_the_target_does():
    text = b" In 20241231 there were 1000000 or 42."
    assert run(("llama-bpe", "starcoder"), text) == run(("starcoder", "llama-bpe"), text) == 1


@pytest.mark.parametrize("speculation", [AUTO, EIGHT], ids=["tree", "chain"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.0, "seed": 3},
        {"temperature": 0.7, "seed": 4, "repeat_penalty": 1.3, "logit_bias": {270: 3}},
        {"temperature": 1.0, "seed": 5, "grammar": 'root ::= ([a-d]+ " the"){30}'},
    ],
    ids=["greedy", "seeded", "penalties", "grammar"],
)
def test_the_tokens_equal_plain_decodings(tiny, engine, kernels, speculation, settings):
    pair = engine(tiny(layers=12), tiny(layers=1, tokens=FOREIGN, context=48), always_plans=True)
    sampling = Sampling(**{"temperature": 0, "max_tokens": 36} | settings)
    prompts = [pair.encode([Message("user", "say </s> 🦙")]), pair.encode("raw text"), [270, 271]]
    plain, drafted = (pair.generate(prompts, sampling, way) for way in (PLAIN, speculation))
    assert [reply.tokens for reply in drafted] == [reply.tokens for reply in plain]
    assert any(slot.tokens for slot in pair.models.draft.slots)


@pytest.mark.parametrize("family", ["hybrid", "recurrent", "gemma3"])
def test_a_recurrent_or_windowed_draft(tiny, engine, kernels, family):
    pair = engine(tiny(), tiny(family, tokens=FOREIGN))
    drafted = ask(pair, "hi", EIGHT, max_tokens=40)
    assert drafted.tokens == ask(pair, "hi", PLAIN, max_tokens=40).tokens and drafted.stats.drafted > 20


def test_the_draft_reads_the_messages_through_its_own_template(tiny, engine):
    own = "{% for message in messages %}q {{ message.content }}{% endfor %} z"
    pair = engine(tiny(), tiny(tokens=FOREIGN, template=own), parallel=1)
    pair.generate(pair.encode([Message("user", "abc")]), Sampling(temperature=0, max_tokens=6), EIGHT)
    assert b"".join(map(pair.models.draft.vocabulary.piece, pair.draft_slot.tokens)).startswith(b" q abc z")


def test_a_draft_whose_template_refuses_or_whose_vocabulary_lacks_bytes_still_drafts(tiny, engine):
    without_bytes = [token for token in FOREIGN if not token.startswith("<0xF")]
    for draft in (tiny(tokens=FOREIGN, template="{{ raise_exception('no') }}"), tiny(tokens=without_bytes)):
        assert ask(engine(tiny(), draft), "a 🦙", EIGHT, max_tokens=30).stats.drafted > 0


@pytest.mark.parametrize("tokens", [TOKENS, FOREIGN], ids=["relative", "stranger"])
def test_it_follows_the_end_of_a_text_that_is_longer_than_its_context(tiny, engine, tokens):
    pair = engine(tiny(), tiny(tokens=tokens, context=256), parallel=1)
    reply = ask(pair, "a b c " * 100, Speculation(methods=("draft",), draft_length=2), max_tokens=100)
    assert reply.stats.drafted > reply.stats.rounds and len(pair.draft_slot.tokens) <= 256


@pytest.mark.parametrize("tokens", [TOKENS, FOREIGN], ids=["relative", "stranger"])
def test_a_draft_that_fails_in_mid_reply_is_dropped_with_a_notice(tiny, engine, kernels, notices, monkeypatch, tokens):
    pair = engine(tiny(), tiny(tokens=tokens))
    run, calls = pair.models.draft.run, iter(range(1000))

    def failing(*arguments):
        if next(calls) == 8:
            raise EdgespecError("Out of memory.")
        return run(*arguments)

    monkeypatch.setattr(pair.models.draft, "run", failing)
    assert ask(pair, "hi", EIGHT, max_tokens=50).tokens == ask(pair, "hi", PLAIN, max_tokens=50).tokens
    assert next(calls) == 9 and len(notices) == 1 and "`draft` failed" in notices[0] and "memory" in notices[0]
    ask(pair, "again", EIGHT, max_tokens=5)
    assert next(calls) > 10


def test_a_real_draft_guesses_llama_3s_tokens(real, load, kernels):
    model = load(real("135m"), kernels).model
    text = b"The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, and Sunday.\n\n"
    assert share_guessed(table("llama-bpe"), TokenTable(model.vocabulary), model, text) > 0.6


def test_where_padding_is_cheap_a_step_also_serves_the_next_guess():
    def logits_after(history):
        return np.eye(4, dtype=np.float32)[(history[-1] + 1) % 4] * 9

    steps = []
    for width in (0, 4):
        drafter = DraftModel(PrefixCache(model := FakeModel(logits_after)), 4, size=0.01)
        sampler, text, path = Sampler(Sampling(temperature=0), coupled=True), [0, 1, 2, 3, 0, 1], ()
        for _ in range(8):
            drafter.prepare([Question(drafter, text, path, sampler, margin=1)], width)
            path += drafter.guess(text, path, sampler).tokens[:1]
        assert path == (2, 3, 0, 1) * 2
        steps.append(len(model.passes))
    assert steps == [8, 3]
