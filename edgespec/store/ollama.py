"""What Ollama keeps beside a model's weights: the parts of its Modelfile."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgespec.errors import EdgespecError, SetupError
from edgespec.llama.header import DAMAGED, TOO_NEW
from edgespec.store import catalog, local
from edgespec.store.local import UNREADABLE

ACTION = re.compile(r"(\s*){{(-\s)?\s*(.*?)\s*(\s-)?}}(\s*)", re.DOTALL)
VARIABLES = {".System": "system", ".Prompt": "prompt", ".Response": "response"}
# Ollama fills such a template once for each turn, and ends the last where its response would be.
EACH_TURN = (
    "{% set turn = namespace(system='', prompt='') %}{% for message in messages %}"
    "{% if message.role == 'system' %}{% set turn.system = message.content %}"
    "{% elif message.role == 'assistant' %}{{ filled(turn.system, turn.prompt, message.content) }}"
    "{% set turn.system = '' %}{% set turn.prompt = '' %}"
    "{% else %}{% set turn.prompt = turn.prompt ~ ('\\n\\n' if turn.prompt else '') ~ message.content %}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ opening(turn.system, turn.prompt, '') }}{% endif %}"
)


@dataclass
class Modelfile:
    system: str | None = None
    template: str | None = None  # in Go's language
    parameters: dict[str, Any] = field(default_factory=dict)
    messages: list[Any] = field(default_factory=list)
    adapters: list[Path] = field(default_factory=list)


def modelfile_of(name: str, path: Path) -> Modelfile:
    """Empty unless `name` is one of Ollama's, and was found at `path`."""
    names = name.lower(), f"{name.lower()}:latest"
    manifest = next((m.manifest for m in local.in_ollama() if m.path == path and m.name.lower() in names), None)
    found = Modelfile()
    try:
        for layer in json.loads(manifest.read_bytes())["layers"] if manifest else ():
            blob = path.with_name(str(layer["digest"]).replace(":", "-"))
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
    except (*UNREADABLE, AttributeError) as error:
        raise SetupError(f"Cannot read a part of Ollama's {name}: {error}. Pull or create it again there.") from error
    return found


def to_jinja(template: str) -> str | None:
    """For a template that has only .System, .Prompt and .Response, and conditions on them. None for any other."""
    parts, opening, depth, end = [], None, 0, 0
    for match in ACTION.finditer(template):
        before, after = "" if match[2] else match[1], "" if match[4] else match[5]
        parts.append(as_output(template[end : match.start()] + before))
        keyword, _, variable = match[3].rpartition(" ")
        if match[3] in VARIABLES:
            opening = "".join(parts) + "{% endif %}" * depth if match[3] == ".Response" else opening
            parts.append("{{ " + VARIABLES[match[3]] + " }}")
        elif keyword == "if" and variable in VARIABLES:
            depth += 1
            parts.append("{% if " + VARIABLES[variable] + " %}")
        elif match[3] in ("else", "end") and depth:
            depth -= match[3] == "end"
            parts.append("{% else %}" if match[3] == "else" else "{% endif %}")
        else:
            return None
        parts.append(as_output(after))
        end = match.end()
    if depth or ".Prompt" not in template:
        return None
    whole = "".join(parts) + as_output(template[end:])
    macros = {"filled": whole if opening else whole + "{{ response }}", "opening": opening or whole}
    written = (f"{{% macro {name}(system, prompt, response) %}}{body}{{% endmacro %}}" for name, body in macros.items())
    return "".join(written) + EACH_TURN


def as_output(text: str) -> str:
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Ollama checks what it downloads. So a whole file of its that does not load is in a form of its own."""
    try:
        yield
    except EdgespecError as error:
        names = [model.name for model in local.in_ollama() if model.path == path]
        if not names or not str(error).endswith((DAMAGED, TOO_NEW)):
            raise
        source = "hf.co/OWNER/REPO"
        with suppress(EdgespecError):
            source = next((name for name in names if catalog.look_up(name)), source)
        cause = str(error).removesuffix(DAMAGED).removesuffix(TOO_NEW).partition(f"{path}: ")[2].rstrip(". ")
        raise SetupError(
            f"Ollama keeps {names[0]} in a form that only it loads ({cause}). "
            f"`edgespec pull {source}` fetches a GGUF file of the model from the hub."
        ) from error
