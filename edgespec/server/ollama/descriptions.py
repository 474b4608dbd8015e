"""How /api/tags, /api/ps and /api/show describe models. None of it loads one, or names a file."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from edgespec import Sampling
from edgespec.chat import go_template
from edgespec.engine.loading.defaults import IN_OLLAMA, Defaults, defaults_of
from edgespec.llama.files.header import Header, Tensor
from edgespec.server.apis.shape import Json
from edgespec.server.model_facts import Described, FileFacts, described
from edgespec.server.offered import Offered, Running
from edgespec.server.ollama import capabilities
from edgespec.server.ollama.shapes import stated, timestamp
from edgespec.store import ollama
from edgespec.store.model_files import read_header

FOR_EVER = 100 * 365 * 86_400  # seconds. Ollama's command line says "Forever" from 20 years on
# Editors look in a template for this word, and send a suffix only if it is there.
FILLS_IN = "{# It takes a .Suffix, and fills in the middle. #}"


def tagged(name: str) -> str:
    """Every name of Ollama's has a tag, and apps compare them whole."""
    return name if ":" in name else f"{name}:latest"


def details(file: FileFacts) -> Json:
    return {
        "parent_model": "",
        "format": "gguf",
        "family": file.architecture,
        "families": [file.architecture],
        "parameter_size": in_short(file.parameters),
        "quantization_level": file.quantisation or "unknown",
    }


def in_short(count: int) -> str:
    for unit, size, digits in (("B", 10**9, 1), ("M", 10**6, 2), ("K", 10**3, 0)):
        if count >= size:
            return f"{count / size:.{digits if count % size else 0}f}{unit}"
    return str(count)


def entry(model: Described) -> Json:
    name, file = tagged(model.offered.name), model.file
    return {"name": name, "model": name, "size": file.size, "digest": file.digest, "details": details(file)}


def tags(models: Sequence[Offered]) -> Json:
    newest_first = sorted(described(models), key=lambda model: -model.modified)
    return {"models": [entry(model) | {"modified_at": timestamp(model.modified)} for model in newest_first]}


def loaded(running: Sequence[Running]) -> Json:
    """`size` is the memory that is set aside for each."""
    states = {one.offered.name: one for one in running if one.state != "waiting"}

    def with_state(model: Described) -> Json:
        state = states[model.offered.name]
        expiry = timestamp(time.time() + min(state.seconds_left, FOR_EVER))
        return entry(model) | {
            "size": state.memory,
            "expires_at": expiry,
            "size_vram": 0,
            "context_length": state.context_size,
        }

    return {"models": list(map(with_state, described(state.offered for state in states.values())))}


def shown(offered: Offered, running: Sequence[Running], is_verbose: bool) -> Json:
    """`is_verbose` adds the vocabulary and other long lists."""
    with closing(read_header(offered.path)) as file:
        (model,), defaults = described([offered]), defaults_of(offered.settings, offered.path)
        template = defaults.loading.get("chat_template") or file.metadata("tokenizer.chat_template") or ""
        abilities: list[str] = [model.file.purpose or ""]
        if model.file.purpose == "generation":
            abilities = capabilities.of_generating(file, template, bool(model.projector))
        info = model_info(file, is_verbose)
        tensors = [tensor_of(name, tensor) for name, tensor in file.tensors.items()]
    sizes = (one.context_size for one in running if one.offered.settings.name == offered.settings.name)
    parameters = list(parameters_of(defaults, next(sizes, 0)))
    system = "\n\n".join(message.content for message in defaults.messages if message.role == "system")
    modelfile = [f"FROM {tagged(offered.name)}", *[f'SYSTEM """{system}"""'] * bool(system)]
    return {
        "modelfile": "\n".join([*modelfile, *(f"PARAMETER {name} {value}" for name, value in parameters), ""]),
        "template": as_written(template, offered, "insert" in abilities),
        **stated(
            license=file.metadata("general.license"),
            parameters="\n".join(f"{name:30} {value}" for name, value in parameters),
            system=system,
            messages=[{"role": one.role, "content": one.content} for one in defaults.messages if one.role != "system"],
            projector_info=model.projector and model_info(Header(model.projector), is_verbose),
        ),
        "details": details(model.file),
        "model_info": info,
        "tensors": tensors,
        "capabilities": abilities,
        "modified_at": timestamp(model.modified),
    }


def as_written(template: str, offered: Offered, fills_in: bool) -> str:
    """A template that was translated from a Modelfile is shown in Go's language."""
    if template.startswith(go_template.PRELUDE):
        source = ollama.modelfile_of(offered.settings.runs, offered.path).template
        if source and (".Suffix" in source) == fills_in:
            return source
    return FILLS_IN * fills_in + (template or "{{ .Prompt }}")


def tensor_of(name: str, tensor: Tensor) -> Json:
    rows, columns = tensor.shape
    return {"name": name, "type": tensor.kind.upper(), "shape": [columns, rows] if rows > 1 else [columns]}


def model_info(file: Header, is_verbose: bool) -> Json:
    metadata = file.typed_metadata(with_lists=is_verbose) | {"general.parameter_count": file.parameters}
    return {key: finite(metadata[key]) for key in sorted(metadata) if key != "tokenizer.chat_template"}


def finite(value: object) -> object:
    """JSON has no other numbers."""
    if isinstance(value, list):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def parameters_of(defaults: Defaults, context_size: int) -> Iterator[tuple[str, str]]:
    """Those that the model's settings change, under Ollama's names. `context_size` is 0 unless it is loaded."""
    if context_size := context_size or defaults.loading.get("context_size", 0):
        yield "num_ctx", str(context_size)
    for name, field in IN_OLLAMA.items():
        if (value := defaults.sampling.get(field)) not in (None, getattr(Sampling, field)):
            values = value if isinstance(value, list | tuple) else [value]
            yield from ((name, json.dumps(one, ensure_ascii=False)) for one in values)
