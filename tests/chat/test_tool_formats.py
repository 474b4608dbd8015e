"""The round trip: a template writes calls, and the grammar and the parser must take them, on llama.cpp's templates."""

import itertools
import random

import jsonschema
import numpy as np
import pytest
from shipped import ALL, QUESTION, Said, loop_of, model_for, read

from edgespec import ChatOptions, Message, Sampling
from edgespec.chat.constraint import constraint_of
from edgespec.chat.spelling import usual

# These have no word of tools, and get the generic format.
WITHOUT_TOOLS = ["google-gemma-2-2b-it", "llama-cpp-rwkv-world", "microsoft-Phi-3.5-mini-instruct"]
# These cannot show a call, so their samples are written in the format that edgespec gives the model.
SHOW_NO_CALL = {
    **dict.fromkeys(WITHOUT_TOOLS, "it has no tools"),
    "HuggingFaceTB-SmolLM3-3B": "it asks for calls in its system prompt, and ignores tool_calls",
    "ibm-granite-granite-3.3-2B-Instruct": "it asks for calls in its system prompt, and ignores tool_calls",
    "LFM2-8B-A1B": "it lists tools and ignores tool_calls. Only the vocabulary has the marks",
    "LFM2.5-Instruct": "it lists tools and ignores tool_calls. Only the vocabulary has the marks",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "it lists no tools, and never closes a lone call",
}
EDIT = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 0, "maximum": 99, "description": "How many"},
        "flags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 3, "description": "Which"},
        "force": {"type": "boolean", "description": "Whether"},
        "place": {"$ref": "#/$defs/Place", "description": "Where"},
        "text": {"type": "string", "description": "What"},
    },
    "required": ["count", "text"],
    "$defs": {"Place": {"type": "object", "properties": {"line": {"type": "number"}}, "required": ["line"]}},
}
SCHEMAS = {"edit": EDIT, "edit_all": {"type": "object", "properties": {}}}
TOOLS = [{"name": name, "description": "A tool", "parameters": schema} for name, schema in SCHEMAS.items()]
AWKWARD = "if a < b: print(\"é語\", 'x', {1: [2]}) \\ 3"
CALLS = [
    ("edit", {"count": 3, "flags": ["a", "b"], "force": True, "place": {"line": 1.5}, "text": AWKWARD}),
    ("edit_all", {}),
    ("edit", {"count": 0, "text": "12"}),
]
THOUGHT = "I must edit."


def drawn_calls(rng, form):
    """With any of the optional arguments, and all in any order."""

    def drawn():
        arguments = CALLS[0][1] | {"count": rng.randrange(100), "text": rng.choice([AWKWARD, "12", "a\n`b", "true"])}
        keys = [key for key in arguments if key in EDIT["required"] or rng.random() < 0.7]
        return (
            ("edit", {key: arguments[key] for key in rng.sample(keys, len(keys))}) if rng.random() < 0.8 else CALLS[1]
        )

    return [drawn() for _ in range(rng.randint(1, 3) if form.formats[0].between else 1)]


def as_the_template_writes(calls, model):
    """From the calls' first mark to the end of their turn."""
    text = model.template.render(loop_of(calls), ChatOptions(tools=TOOLS)).text
    text = text.rpartition(QUESTION.content)[2].partition("Result 0")[0]
    format = model.template.tool_support.formats[0]
    own = format.write([(calls[0][0], {})]).lstrip()
    start = text.index(own[: own.index(calls[0][0])].partition("a" * 9)[0] or calls[0][0])
    written, closing = model.up_to_the_end(text[start:]), usual(format.closing or format.call_end).strip()
    # A template may go on to the result with no token that ends the turn.
    return usual(format.opening).removesuffix(usual(format.opening).lstrip()) + (
        written[: written.rindex(closing) + len(closing)] if closing else written
    )


def in_pieces(text, rng):
    data, size = text.encode(), rng.choice([1, 2, 3, 8, 30, 1000])
    cuts = [
        0,
        *itertools.takewhile(lambda at: at < len(data), itertools.accumulate(iter(lambda: rng.randint(1, size), 0))),
    ]
    return [data[start:end] for start, end in itertools.pairwise([*cuts, len(data)])]


@pytest.mark.parametrize("name", ALL)
def test_calls_come_back_in_any_order_from_anywhere_and_from_pieces_of_any_size(name):
    model, rng = model_for(name), random.Random(name)
    support, form, required = (
        model.template.tool_support,
        *(model.form(tools=TOOLS, tool_choice=c) for c in ("auto", "required")),
    )
    assert support.shows_calls == (name not in SHOW_NO_CALL)
    assert support.is_generic == (name in WITHOUT_TOOLS or "Distill-Llama" in name)
    marks = form.marks
    opening = "" if form.is_thinking else marks.opening + marks.padding
    leads = [(opening + THOUGHT + marks.padding + marks.closing + marks.after, THOUGHT)] * (
        form.is_thinking or form.may_think
    )
    # A call that is a message of its own begins after the head of one.
    inside = marks.after if marks.after.strip() else rng.choice(["", "\n", "\n\n"])
    leads += [(opening + THOUGHT + inside, THOUGHT)] if leads else []
    leads += [] if form.is_thinking else [("", "")]
    bound = rng.randrange(len(leads))
    for turn, (lead, reasoning) in enumerate(leads * 2):
        calls = drawn_calls(rng, form)
        text = lead + as_the_template_writes(calls, model)
        assert read(in_pieces(text, rng), form) == Said("", reasoning, calls), text
        if turn == bound:
            assert model.writes(text, rng.choice([form, required])) == Said("", reasoning, calls), text


@pytest.mark.parametrize("name", ALL)
def test_a_call_that_is_cut_off_is_never_valid(name):
    model = model_for(name)
    form = model.form(tools=TOOLS, reasoning=False)
    text = form.formats[0].write(CALLS[:1])
    for length in random.Random(name).sample(range(text.index("3", text.index("print")) + 1), 6):
        assert not read([text[:length].encode()], form, is_cut=True).calls


def one_of_each_format():
    """Without loading any template, since this runs while the tests are collected."""
    return [
        *("Apertus-8B-Instruct", "ByteDance-Seed-OSS", "Cohere2MoE", "CohereForAI-c4ai-command-r-plus-tool_use"),
        *("GLM-4.7-Flash", "Kimi-K2-Thinking", "Kimi-K3", "LFM2.5-8B-A1B", "MiniMax-M2", "MiniMax-M3"),
        *("Mistral-Small-3.2-24B-Instruct-2506", "Qwen-Qwen3-0.6B", "Qwen3-Coder", "deepseek-ai-DeepSeek-V3.2"),
        *("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "google-gemma-4-31B-it", "ibm-granite-granite-3.3-2B-Instruct"),
        *("llm-jp-llm-jp-4.1-8b-thinking", "meetkai-functionary-medium-v3.2", "meta-llama-Llama-3.1-8B-Instruct"),
        *("mistralai-Mistral-Nemo-Instruct-2407", "muse-spark", "openai-gpt-oss-120b", "openbmb-MiniCPM5-1B"),
        *("thinkingmachines-Inkling", "upstage-Solar-Open-100B"),
    ]


@pytest.mark.parametrize("name", one_of_each_format())
def test_whatever_the_grammar_allows_is_a_valid_call(name):
    model, rng = model_for(name), random.Random(0)
    vocabulary, form = model.vocabulary, model.form(tools=TOOLS, reasoning=False, tool_choice={"name": "edit"})
    spelled, constraint = vocabulary.controls_in(form.texts), constraint_of(Sampling(), form, vocabulary)
    for _ in range(2):
        tokens = []
        while not (mask := constraint.allowed(tokens.copy()))[vocabulary.eos]:
            # A text that ends a value is tried now and then, since chance would never spell it.
            endings = [text for text in ('"', "'", "]]>", *map(usual, form.texts)) if text and rng.random() < 0.05]
            ending = vocabulary.encode_following(rng.choice(endings)) if endings else [rng.choice(np.flatnonzero(mask))]
            for token in map(int, ending):
                tokens += [token] * bool(constraint.allowed(tokens.copy())[token] and not vocabulary.is_end(token))
            assert len(tokens) < 5000
        [(called, arguments)] = read([spelled.get(token) or vocabulary.piece(token) for token in tokens], form).calls
        assert called == "edit"
        jsonschema.validate(arguments, EDIT)


@pytest.mark.parametrize("name", ALL)
def test_every_template_shows_the_tools_the_calls_and_the_results(name):
    vocabulary, template = model_for(name).vocabulary, model_for(name).template
    messages = [*loop_of(CALLS), Message("assistant", "The answer"), Message("user", "And now?")]
    text = template.render(messages, ChatOptions(tools=TOOLS)).text
    assert all(word in text for word in ("How many", "print(", "Result 0", "Result 2", "The answer", "And now?"))

    def controls_with(result):
        loop = [*loop_of(CALLS[:1])[:2], Message("tool", result, tool_call_id="call0abcd", name="edit")]
        tokens = vocabulary.encode(template.render(loop, ChatOptions(tools=TOOLS)))
        return [token for token in tokens if token in vocabulary.controls.values()]

    assert controls_with("".join(vocabulary.controls)) == controls_with("plain")
