"""The texts that a model brings with it, as `inspect` and the chat's /show print them."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

from edgespec.cli import terminal

if TYPE_CHECKING:
    from edgespec.engine.loading.spec import ModelSpec


def as_table(settings: Mapping[str, object]) -> str:
    return terminal.columns(
        (name, json.dumps(value, ensure_ascii=False, default=str)) for name, value in settings.items()
    )


def parameters(spec: "ModelSpec") -> str:
    """Those that differ from edgespec's defaults."""
    loading = {name: value for name, value in spec.defaults.loading.items() if name not in ("chat_template", "lora")}
    return as_table(spec.defaults.sampling | loading)


def system(spec: "ModelSpec") -> str:
    return next((message.content for message in spec.defaults.messages if message.role == "system"), "")


def template(spec: "ModelSpec") -> str:
    """In Jinja, also where Ollama has it in Go's language."""
    from edgespec.store.model_files import read_header

    return spec.loading.chat_template or read_header(spec.target).metadata("tokenizer.chat_template") or ""


def license_of(spec: "ModelSpec") -> str:
    """Ollama keeps its text. A GGUF file has only its name and its address."""
    from edgespec.store import ollama
    from edgespec.store.model_files import read_header

    header = read_header(spec.target)
    named = (header.metadata(f"general.license{key}") for key in ("", ".name", ".link"))
    return "\n".join(ollama.licenses_of(spec.name, spec.target) or filter(None, named))


PARTS = {"license": license_of, "parameters": parameters, "system": system, "template": template}


def show(text: str, model: str, part: str) -> None:
    if text:
        terminal.write(text if text.endswith("\n") else f"{text}\n")
    else:
        terminal.tell(f"{model} has no {'system prompt' if part == 'system' else part} of its own.")
