"""llama.cpp's chat templates, each with a tiny vocabulary in which its marks are control tokens."""

# ruff: noqa: RUF001 - some marks have wide bars
import functools
import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import gguf
from tiny_models import CONTROLS, TOKENS, add_vocabulary, finish

from edgespec import ChatOptions, Message, Sampling, ToolCall
from edgespec.chat.constraint import constraint_of
from edgespec.chat.reply_text import ReplyText
from edgespec.llama.files.model_file import ModelFile
from scripts import llama_source

TEMPLATES = llama_source.source_folder() / "models" / "templates"
NOT_FOR_CHAT = ("-tts", "-ASR", "translategemma")
ALL = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not any(word in path.stem for word in NOT_FOR_CHAT))
SPECIAL = (
    r"<\|[\w\":]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_key|arg_value)>|\]<\]minimax\[>\["
)
# The tokens that end a reply in the models' own vocabularies, where llama.cpp does not know them by their spelling.
ENDS = (
    *("<|eot|>", "<|content_model_end_sampling|>", "<|end_of_msg|>", "<|END_OF_TURN_TOKEN|>", "<|role_end|>"),
    *("<seed:eos>", "[e~[", "<SPECIAL_12>", "</assistant>", "<sep>", "<|ifm|im_end|>", "<end_of_sentence>"),
    *("<|assistant_end|>", "<|observation|>", "<turn|>"),
)
# Some templates never spell out the marks that their models' vocabularies have.
UNNAMED = {
    "LFM2": "<|tool_call_start|><|tool_call_end|>",
    "SmolLM3": "<tool_call></tool_call>",
    "Solar": "<|flush|>",
    "gpt-oss": "<|constrain|>",
}
QUESTION = Message("user", "The question")
FREE = Sampling()


def source_of(name):
    return (TEMPLATES / f"{name}.jinja").read_text("utf-8")


def marks_of(name):
    """The control tokens, and the one that ends a turn."""
    source = source_of(name) + "".join(marks for family, marks in UNNAMED.items() if family in name)
    ends = ["<｜hy_eos:opensource｜>"] if "hy_eos" in source else [end for end in ENDS if end in source]
    return sorted({*re.findall(SPECIAL, source), *ends} - set(CONTROLS)), [*ends, "</s>"][0]


class Said(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: list = []  # noqa: RUF012 - never changed


class Model:
    def __init__(self, name):
        marks, end = marks_of(name)
        with tempfile.TemporaryDirectory() as folder:
            writer, tokens = gguf.GGUFWriter(path := Path(folder, "vocabulary.gguf"), "llama"), [*TOKENS, *marks]
            add_vocabulary(writer, tokens, eos=tokens.index(end), controls=[*CONTROLS, *marks])
            finish(writer)
            self._file = ModelFile(path)
            self.vocabulary = self._file.vocabulary
        self.template = self.vocabulary.template(source_of(name))

    def form(self, messages=(QUESTION,), **options):
        return self.template.render(messages, ChatOptions(**options)).form

    def up_to_the_end(self, text):
        ends = map(self.vocabulary.spelling, self.vocabulary.ends)
        return text[: min((at for end in ends if (at := text.find(end)) >= 0), default=None)]

    def writes(self, text, form, sampling=FREE):
        """What comes of a reply, once the constraint has let the model write it and end there."""
        vocabulary, spelled = self.vocabulary, self.vocabulary.controls_in(form.texts)
        constraint, tokens = constraint_of(sampling, form, vocabulary), vocabulary.encode_following(text)
        for at, token in enumerate([*tokens, vocabulary.eos] if constraint else []):
            mask = constraint.allowed(tokens[:at])
            assert mask is None or mask[token], f"barred after {b''.join(map(vocabulary.written, tokens[:at]))}"
        return read([spelled.get(token) or vocabulary.piece(token) for token in tokens], form, sampling)

    def bars(self, text, form, sampling=FREE):
        """Whether the constraint keeps the model from writing that and ending there."""
        constraint, tokens = constraint_of(sampling, form, self.vocabulary), self.vocabulary.encode_following(text)
        masks = ((constraint.allowed(tokens[:at]), token) for at, token in enumerate([*tokens, self.vocabulary.eos]))
        return any(mask is not None and not mask[token] for mask, token in masks)


model_for = functools.cache(Model)


def read(pieces, form, sampling=FREE, is_cut=False):
    text = ReplyText(sampling, form)
    parts = [*(text.push(piece, 0) for piece in pieces), text.finish(is_cut)]
    streamed = {}
    for piece in (piece for part in parts for piece in part.calls):
        streamed[piece.id] = streamed.get(piece.id, "") + piece.arguments
    assert [streamed.pop(call.id) for call in text.calls] == [call.arguments for call in text.calls]
    assert is_cut or not streamed
    assert not any(map(is_json, streamed.values()))
    calls = [(call.name, json.loads(call.arguments)) for call in text.calls]
    return Said("".join(part.content for part in parts), "".join(part.reasoning for part in parts), calls)


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def loop_of(calls, **fields):
    made = tuple(ToolCall(f"call{i}abcd", name, json.dumps(given)) for i, (name, given) in enumerate(calls))
    results = [Message("tool", f"Result {i}", tool_call_id=call.id, name=call.name) for i, call in enumerate(made)]
    return [QUESTION, Message("assistant", "", tool_calls=made, **fields), *results]
