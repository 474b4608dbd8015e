"""llama.cpp's collection of chat templates, with its real vocabularies."""

import ctypes
from contextlib import ExitStack, closing

import llama_cpp
import pytest
from shipped import ALL, model_for

from edgespec.chat.template import Rendered
from edgespec.llama.files.model_file import ModelFile
from edgespec.message import Message
from scripts import llama_source

MODELS = llama_source.source_folder() / "models"
CHAT = [
    Message("system", "Be brief."),
    Message("user", "Héllo,\n\n世界!"),
    Message("assistant", "Hi."),
    Message("user", "And now?"),
]


@pytest.fixture(scope="module")
def vocabularies():
    with ExitStack() as stack:
        names = "llama-bpe", "qwen2", "phi-3", "llama-spm", "gemma-4", "qwen35", "command-r"
        yield {n: stack.enter_context(closing(ModelFile(MODELS / f"ggml-vocab-{n}.gguf"))).vocabulary for n in names}


def template(name, vocabulary):
    return vocabulary.template((MODELS / "templates" / f"{name}.jinja").read_text("utf-8"))


def built_in(name, messages):
    """llama.cpp's own C++ version of a template."""
    chat = (llama_cpp.llama_chat_message * len(messages))(*((m.role.encode(), m.content.encode()) for m in messages))
    text = ctypes.create_string_buffer(1000)
    size = llama_cpp.llama_chat_apply_template(name.encode(), chat, len(chat), True, text, len(text))
    return text.raw[:size].decode()


@pytest.mark.parametrize(
    ("name", "vocabulary", "their_name", "messages"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "qwen2", "chatml", CHAT),
        ("Qwen-Qwen3-0.6B", "qwen2", "chatml", CHAT),
        ("microsoft-Phi-3.5-mini-instruct", "phi-3", "phi3", CHAT),
        ("google-gemma-2-2b-it", "gemma-4", "gemma", CHAT[1:]),
    ],
)
def test_a_conversation_gets_the_tokens_of_llama_cpps_built_in_template(
    vocabularies, name, vocabulary, their_name, messages
):
    vocabulary = vocabularies[vocabulary]
    theirs = vocabulary.encode(Rendered(built_in(their_name, messages), None))
    assert vocabulary.encode(template(name, vocabulary).render(messages)) == theirs


def test_every_template_shows_every_message():
    assert len(ALL) > 70
    for name in ALL:
        text = model_for(name).template.render(CHAT).text
        assert all(message.content in text for message in CHAT), name


@pytest.mark.parametrize(
    ("name", "vocabulary"),
    [
        *(("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe"), ("Qwen-Qwen2.5-7B-Instruct", "qwen2")),
        *(("microsoft-Phi-3.5-mini-instruct", "phi-3"), ("mistralai-Mistral-Nemo-Instruct-2407", "llama-spm")),
        *(("google-gemma-4-31B-it", "gemma-4"), ("Qwen3.5-4B", "qwen35")),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "command-r"),
    ],
)
def test_typed_control_tokens_stay_text_in_every_role(vocabularies, name, vocabulary):
    vocabulary = vocabularies[vocabulary]
    typed = [Message(message.role, f"a{' '.join(vocabulary.controls)}z") for message in CHAT]
    controls = set(vocabulary.controls.values())
    clean, noisy = (vocabulary.encode(template(name, vocabulary).render(messages)) for messages in (CHAT, typed))
    assert [token for token in noisy if token in controls] == [token for token in clean if token in controls] != []
    assert clean.count(vocabulary.bos) <= 1
