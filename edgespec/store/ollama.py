"""What Ollama keeps beside a model's weights: the parts of its Modelfile."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgespec.errors import SetupError
from edgespec.store import local, names
from edgespec.store.local import UNREADABLE


@dataclass
class Modelfile:
    system: str | None = None
    template: str | None = None  # in Go's language
    built_in: str = ""  # its RENDERER and PARSER, in words. They name code of Ollama's for the prompt and the reply
    parameters: dict[str, Any] = field(default_factory=dict)
    messages: list[Any] = field(default_factory=list)
    adapters: list[Path] = field(default_factory=list)
    projector: Path | None = None
    licenses: list[Path] = field(default_factory=list)


def modelfile_of(name: str, path: Path) -> Modelfile:
    """Empty unless `name` is one of Ollama's, and was found at `path`."""
    tag = names.find_named(name, [model for model in local.in_ollama() if model.path == path])
    manifest = tag and tag.manifest
    found = Modelfile()
    try:
        parts = json.loads(manifest.read_bytes()) if manifest else {}
        if (config := parts.get("config")) and config.get("digest"):
            settings = json.loads(local.blob_of(config, path.parent).read_bytes())
            named = (f"{key.upper()} {settings[key]}" for key in ("renderer", "parser") if settings.get(key))
            found.built_in = " and ".join(named)
        for layer in parts.get("layers", ()):
            blob = local.blob_of(layer, path.parent)
            match layer["mediaType"].rpartition(".")[2]:
                case "system":
                    found.system = blob.read_text("utf-8")
                case "template" | "prompt":
                    found.template = blob.read_text("utf-8")
                case "params":
                    found.parameters = dict(json.loads(blob.read_bytes()))
                case "messages":
                    found.messages = list(json.loads(blob.read_bytes()))
                case "adapter":
                    found.adapters.append(blob)
                case "projector":
                    found.projector = blob
                case "license":
                    found.licenses.append(blob)
    except (*UNREADABLE, AttributeError) as error:
        raise SetupError(f"Cannot read a part of Ollama's {name}: {error}. Pull or create it again there.") from error
    return found


def licenses_of(name: str, path: Path) -> list[str]:
    return [blob.read_text("utf-8", "replace") for blob in modelfile_of(name, path).licenses if blob.is_file()]


def projector_of(path: Path, name: str) -> Path | None:
    """That of the tag `name`. For any other name, the one that the tags with these weights agree on."""
    tags = [model for model in local.in_ollama() if model.path == path]
    named = names.find_named(name, tags)
    found = set()
    for tag in [named] if named else tags:
        with suppress(SetupError):
            found.add(modelfile_of(tag.name, path).projector)
    found.discard(None)
    return found.pop() if len(found) == 1 else None


def why_no_template(path: Path) -> str | None:
    """For a file without a chat template: the reason, if it is that Ollama has code in the template's place."""
    for model in local.in_ollama():
        if model.path == path and (built_in := modelfile_of(model.name, path).built_in):
            return (
                f"Ollama's {model.name} has no chat template, only the {built_in}, which is code inside Ollama. Give a "
                "template with `Loading.chat_template`, or pull a GGUF file of the model from the hub, or use "
                "`Engine.generate`."
            )
    return None
