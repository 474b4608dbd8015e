"""Ollama's models whose prompts are made by code inside Ollama."""

import json

import pytest

import edgespec
from edgespec import EdgespecError, Loading, Message
from edgespec.engine.loading.spec import ModelSpec

HELLO = [Message("user", "hello")]
BUILT_IN = [{"renderer": "qwen3-coder", "parser": "qwen3-coder"}, {"renderer": "glm-4.7"}, {"parser": "harmony"}]
TEMPLATES = [None, "{{ .Prompt }}", "Q: {{ .Prompt }} A:"]


@pytest.fixture
def create(user_home):
    """As `ollama create mine` does."""

    def create_model(model, template, **config):
        models = user_home / ".ollama/models"
        (models / "blobs").mkdir(parents=True)

        def layer(kind, content):
            (models / "blobs" / f"sha256-{kind}").write_bytes(content)
            return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{kind}"}

        layers = [layer("model", model.read_bytes()), *([layer("template", template.encode())] if template else [])]
        (manifest := models / "manifests/registry.ollama.ai/library/mine/latest").parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"config": layer("config", json.dumps(config).encode()), "layers": layers}))

    return create_model


def prompt_of(model, prompt=HELLO, **loading):
    with edgespec.load(model, None, Loading(**loading)) as engine:
        return list(engine.encode(prompt))


@pytest.mark.parametrize("config", BUILT_IN)
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_files_own_template_stands_in_for_a_renderer_or_parser(create, tiny, config, template):
    create(model := tiny(layers=1), template, **config)
    assert prompt_of("mine") == prompt_of(model)
    left_out = ModelSpec.find("mine", "none", Loading()).defaults.left_out
    assert [next(iter(config.values())) in words for words in left_out] == [True] * (template == TEMPLATES[-1])


@pytest.mark.parametrize("config", BUILT_IN)
@pytest.mark.parametrize("template", TEMPLATES)
def test_without_one_a_conversation_is_refused_with_the_cause(create, tiny, config, template):
    create(tiny(layers=1, template=None), template, **config)
    key, name = next(iter(config.items()))
    with pytest.raises(EdgespecError, match=f"mine:latest .* {key.upper()} {name}.*chat.template"):
        prompt_of("mine")


def test_such_a_model_still_takes_raw_text_and_a_template_of_the_users(create, tiny):
    create(tiny(layers=1, template=None), "{{ .Prompt }}", **BUILT_IN[0])
    assert prompt_of("mine", "Q: hello") == prompt_of("mine", chat_template="Q: {{ messages[0].content }}")


def test_a_config_that_names_neither_leaves_the_template_in_force(create, tiny):
    create(model := tiny(layers=1), TEMPLATES[-1], model_format="gguf", renderer="")
    assert prompt_of("mine") == prompt_of(model, "Q: hello A:")
