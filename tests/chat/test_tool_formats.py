"""The round trip: a template writes calls, and the grammar and the parser must take them, on llama.cpp's templates."""

import functools
import json
import random
import re
from contextlib import ExitStack, closing

import jsonschema
import llama_source
import numpy as np
import pytest
from tiny_models import CONTROLS, TOKENS, write_model

from edgespec import ChatOptions, Message, Sampling, ToolCall
from edgespec.chat.constraint import constraint_of
from edgespec.chat.reply_parser import ReplyParser
from edgespec.llama.files.model_file import ModelFile

TEMPLATES = llama_source.source_folder() / "models" / "templates"
NOT_FOR_CHAT = ("-tts", "-ASR", "translategemma")
# Those whose own format must be found, and not the generic one.
TRAINED = [
    *("Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3-Coder", "Qwen3.5-4B"),
    *("meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.2-3B-Instruct", "meta-llama-Llama-3.3-70B-Instruct"),
    *("mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"),
    *("mistralai-Ministral-3-14B-Reasoning-2512", "google-gemma-4-31B-it", "HuggingFaceTB-SmolLM3-3B"),
    *("ibm-granite-granite-3.3-2B-Instruct", "ibm-granite-granite-4.0", "deepseek-ai-DeepSeek-V3.1"),
    *("deepseek-ai-DeepSeek-V3.2", "GLM-4.6", "GLM-4.7-Flash", "LFM2-8B-A1B", "LFM2.5-Instruct", "openai-gpt-oss-120b"),
]
ALL = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not any(word in path.stem for word in NOT_FOR_CHAT))
# ruff: noqa: RUF001 - DeepSeek's marks have wide bars
SPECIAL = r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_key|arg_value)>"
ENDS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|call|>", "<turn|>", "<|tool_response>", "<|end_of_text|>"),
    "<｜end▁of▁sentence｜>",
)
# Some templates never name the marks that their models' vocabularies have.
UNNAMED = {"LFM": "<|tool_call_start|><|tool_call_end|>", "SmolLM3": "<tool_call></tool_call>"}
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
QUESTION = Message("user", "The question")


@pytest.fixture(scope="module")
def model_for(tmp_path_factory):
    """A template, with a tiny vocabulary in which its marks are control tokens."""
    with ExitStack() as stack:

        @functools.cache
        def make(name):
            source = (TEMPLATES / f"{name}.jinja").read_text("utf-8")
            unnamed = "".join(marks for family, marks in UNNAMED.items() if family in name)
            marks = sorted(set(re.findall(SPECIAL, source + unnamed)) - set(CONTROLS))
            path = tmp_path_factory.mktemp("template") / "model.gguf"
            write_model(path, tokens=[*TOKENS, *marks], controls=[*CONTROLS, *marks], layers=1)
            vocabulary = stack.enter_context(closing(ModelFile(path))).vocabulary
            return vocabulary, vocabulary.template(source)

        yield make


def loop_of(calls):
    made = tuple(ToolCall(f"call{i}abcd", name, json.dumps(given)) for i, (name, given) in enumerate(calls))
    results = [Message("tool", f"Result {i}", tool_call_id=call.id, name=call.name) for i, call in enumerate(made)]
    return [QUESTION, Message("assistant", "", tool_calls=made), *results]


def as_the_template_writes(calls, template, options, form):
    """From the calls' first mark to the end of their turn."""
    text = template.render(loop_of(calls), options).text.rpartition(QUESTION.content)[2].partition("Result 0")[0]
    text = text[min(at for trigger in form.triggers if (at := text.find(trigger)) >= 0) :]
    return text[: min((at for end in ENDS if (at := text.find(end)) >= 0), default=None)]


def parsed(text, form, size, is_cut=False):
    parser = ReplyParser(form)
    parts = [parser.push(text[at : at + size]) for at in range(0, len(text), size)] + [parser.finish("", is_cut)]
    streamed = {}
    for piece in (piece for part in parts for piece in part.calls):
        streamed[piece.id] = streamed.get(piece.id, "") + piece.arguments
    assert all(streamed[call.id] == call.arguments for call in parser.finished_calls)
    calls = [(call.name, json.loads(call.arguments)) for call in parser.finished_calls]
    return "".join(part.content for part in parts), calls, list(streamed.values())[len(calls) :]


def prompt_of(template, **options):
    options = ChatOptions(tools=TOOLS, reasoning=False, **options)
    form = template.render([QUESTION], options).form
    return options, form, CALLS if form.formats[0].between else CALLS[:1]


@pytest.mark.parametrize("name", TRAINED)
def test_calls_come_back_from_pieces_of_every_size(model_for, name):
    _, template = model_for(name)
    options, form, calls = prompt_of(template)
    assert not template.tool_support.is_generic
    text = as_the_template_writes(calls, template, options, form)
    for size in range(1, len(text) + 1):
        assert parsed(text, form, size) == ("", calls, []), text


@pytest.mark.parametrize("name", TRAINED)
def test_a_call_that_is_cut_off_is_never_valid(model_for, name):
    _, template = model_for(name)
    _, form, calls = prompt_of(template)
    text = form.formats[0].write(calls[:1])
    for length in range(text.index("3", text.index("print")) + 1):
        _, finished, unfinished = parsed(text[:length], form, 7, is_cut=True)
        assert not finished
        for arguments in unfinished:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", TRAINED)
def test_the_grammar_takes_calls_in_the_templates_format(model_for, name, choice):
    vocabulary, template = model_for(name)
    _, form, calls = prompt_of(template, tool_choice=choice)
    written = form.formats[0].write(calls).lstrip()
    constraint, tokens = constraint_of(Sampling(), form, vocabulary), vocabulary.encode_following(written)
    for at, token in enumerate([*tokens, vocabulary.ends[-1]]):
        mask = constraint.allowed(tokens[:at])
        assert mask is None or mask[token], written[:at]
    assert mask is not None and not mask.all()


@pytest.mark.parametrize("name", ALL)
def test_whatever_the_grammar_allows_is_a_valid_call(model_for, name):
    vocabulary, template = model_for(name)
    _, form, _ = prompt_of(template, tool_choice={"name": "edit"})
    rng, spelled = random.Random(0), vocabulary.controls_in(form.texts)
    for _ in range(3):
        constraint, tokens = constraint_of(Sampling(), form, vocabulary), []
        while not (mask := constraint.allowed(tokens.copy()))[vocabulary.ends[-1]]:
            # A text that ends a value is tried now and then, since chance would never spell it.
            endings = [text for text in ('"', "'", *form.texts) if text and rng.random() < 0.05]
            ending = vocabulary.encode_following(rng.choice(endings)) if endings else [rng.choice(np.flatnonzero(mask))]
            for token in map(int, ending):
                tokens += [token] * bool(constraint.allowed(tokens.copy())[token] and not vocabulary.is_end(token))
            assert len(tokens) < 5000
        text = b"".join(spelled.get(token) or vocabulary.piece(token) for token in tokens).decode()
        _, [(called, arguments)], _ = parsed(text, form, 5)
        assert called == "edit"
        jsonschema.validate(arguments, EDIT)


@pytest.mark.parametrize("name", ALL)
def test_every_template_shows_the_tools_the_calls_and_the_results(model_for, name):
    vocabulary, template = model_for(name)
    messages = [*loop_of(CALLS), Message("assistant", "The answer"), Message("user", "And now?")]
    text = template.render(messages, ChatOptions(tools=TOOLS)).text
    assert all(word in text for word in ("How many", "print(", "Result 0", "Result 2", "The answer", "And now?"))

    def controls_with(result):
        loop = [*loop_of(CALLS[:1])[:2], Message("tool", result, tool_call_id="call0abcd", name="edit")]
        tokens = vocabulary.encode(template.render(loop, ChatOptions(tools=TOOLS)))
        return [token for token in tokens if token in vocabulary.controls.values()]

    assert controls_with("".join(vocabulary.controls)) == controls_with("plain")
