"""The settings that a model brings with it: in its GGUF file, in Ollama's Modelfile, or in models.toml."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from edgespec.chat import ollama_template
from edgespec.chat.go_template import UntranslatableError
from edgespec.chat.messages import parse_messages
from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.message import Message
from edgespec.settings import SAMPLERS, Loading, Sampling
from edgespec.store import ollama
from edgespec.store.model_files import read_header
from edgespec.store.model_settings import ModelSettings

SAME_NAMES = "top_k", "top_p", "min_p"
# Fields of Sampling, by their names under general.sampling and in a Modelfile.
IN_GGUF = {name: name for name in (*SAME_NAMES, "xtc_probability", "xtc_threshold")}
IN_GGUF |= {"temp": "temperature", "penalty_last_n": "repeat_last_n", "penalty_repeat": "repeat_penalty"}
IN_OLLAMA = {name: name for name in (*SAME_NAMES, "temperature", "typical_p", "seed", "stop", "repeat_last_n")}
IN_OLLAMA |= {f"{kind}_penalty": f"{kind}_penalty" for kind in ("repeat", "presence", "frequency")}
IN_OLLAMA |= {"num_predict": "max_tokens"}
# About Ollama's use of the machine, or without effect while Mirostat is off.
OLLAMAS_OWN = "num_gpu", "num_thread", "num_batch", "num_keep", "main_gpu", "use_mmap", "mirostat_tau", "mirostat_eta"
USUAL_ORDER = [name for name in SAMPLERS if name != "infill"]


@dataclass
class Defaults:
    sampling: dict[str, Any] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)  # that begin a conversation
    loading: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # what cannot be honoured

    def filled(self, loading: Loading) -> Loading:
        """What `loading` sets stays, and its adapters are added to the model's own."""
        own = {name: value for name, value in self.loading.items() if getattr(loading, name) == getattr(Loading, name)}
        own["lora"] = {**self.loading.get("lora", {}), **(loading.lora or {})} or None
        return replace(loading, **own)

    def offer(self, name: str, value: object, source: str) -> None:
        if value in (-1, -2):  # which say that there is no such number
            value = {"seed": None, "max_tokens": None, "top_k": 0}.get(name, value)
        try:
            Sampling(**{name: value})  # type: ignore[arg-type]
            self.sampling[name] = value
        except EdgespecError:
            self.left_out.append(f"{source} {value}")


def defaults_of(own: ModelSettings, path: Path) -> Defaults:
    """Those of models.toml come first. They also name the model, since one file may have several Modelfiles."""
    defaults = Defaults()
    read_file(defaults, header := read_header(path))
    read_modelfile(defaults, ollama.modelfile_of(own.runs, path), header)
    defaults.sampling |= own.sampling
    defaults.loading |= own.loading
    if own.system is not None:
        others = [message for message in defaults.messages if message.role != "system"]
        defaults.messages = [Message("system", own.system)] * bool(own.system) + others
    return defaults


def read_file(defaults: Defaults, header: Header) -> None:
    for key, name in IN_GGUF.items():
        if (text := header.metadata(f"general.sampling.{key}")) is not None:
            try:
                value: object = int(text) if text.lstrip("-").isdecimal() else round(float(text), 6)
            except ValueError:
                value = text
            defaults.offer(name, value, f"general.sampling.{key}")
    if header.metadata("general.sampling.mirostat") not in (None, "0"):
        defaults.left_out.append("Mirostat")
    if (sequence := header.metadata("general.sampling.sequence")) and sequence.split(";") != USUAL_ORDER:
        defaults.left_out.append(f"the sequence of samplers {sequence}")


def read_modelfile(defaults: Defaults, modelfile: ollama.Modelfile, header: Header) -> None:
    for key, value in modelfile.parameters.items():
        if key in IN_OLLAMA:
            defaults.offer(IN_OLLAMA[key], value, f"PARAMETER {key}")
        elif key == "num_ctx" and type(value) is int and value > 1:
            defaults.loading["context_size"] = value
        elif key not in OLLAMAS_OWN and value:
            defaults.left_out.append(f"PARAMETER {key} {value}")
    system = [Message("system", modelfile.system)] if modelfile.system else []
    defaults.messages = system + parse_messages(modelfile.messages)
    defaults.loading["lora"] = dict.fromkeys(modelfile.adapters, 1.0)
    read_template(defaults, modelfile, has_own=bool(header.metadata("tokenizer.chat_template")))


def read_template(defaults: Defaults, modelfile: ollama.Modelfile, has_own: bool) -> None:
    """Where it sets no template, the file's own is used. A file without one is refused at its first conversation."""
    source = modelfile.template or ""
    is_placeholder = "".join(source.split()) == "{{.Prompt}}"  # which Ollama writes for a model that was given none
    if not source or (is_placeholder and (has_own or modelfile.built_in)):
        return
    if modelfile.built_in:
        reason = f"it comes with the {modelfile.built_in}"
    else:
        try:
            defaults.loading["chat_template"] = ollama_template.to_jinja(source)
            return
        except UntranslatableError as error:
            reason = str(error)
    defaults.left_out.append(f"its TEMPLATE ({reason})" + ", in whose place the file's own is used" * has_own)
