"""A GGUF file's metadata and vocabulary, read and checked without loading its weights."""

import ctypes
import os
import re
from pathlib import Path
from typing import Any

import llama_cpp

from edgespec.errors import EdgespecError
from edgespec.llama import runtime
from edgespec.llama.vocabulary import Vocabulary


def load_model(path: Path, params: Any) -> int:  # noqa: ANN401 - a ctypes structure
    """Returns a llama_model, which the caller frees."""
    runtime.start()
    with runtime.native_call() as call:
        params.progress_callback = llama_cpp.llama_progress_callback(lambda *_: not call.interrupted)
        model: int | None = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if model:
        return model
    reason = call.reason.removeprefix("error loading model: ")
    if "unknown model architecture" in reason or "unknown pre-tokenizer" in reason:
        remedy = "This release of llama.cpp does not know that kind of model."
    elif "allocate" in reason:
        remedy = "Free some memory, or use a smaller model."
    else:
        remedy = "The file is truncated, damaged or not a language model: download it again, or choose another."
    raise EdgespecError(f"Cannot load {path}: {reason}. {remedy}")


def check_is_gguf(path: Path) -> None:
    if path.is_dir():
        raise EdgespecError(f"{path} is a folder. Give the path of a .gguf file.")
    if not path.is_file():
        raise EdgespecError(f"{path} is not a file. Give the path of a .gguf file.")
    with path.open("rb") as file:
        magic = file.read(4)
    if not magic:
        raise EdgespecError(f"{path} is empty. Download it again.")
    if magic != b"GGUF":
        raise EdgespecError(f"{path} is not a GGUF file: it starts with {magic!r}. Give the path of a .gguf model.")


def weight_bytes(path: Path) -> int:
    """The size of a model on disk, with all parts of a split one."""
    if split := re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", path.name):
        parts = [
            part for part in path.parent.iterdir() if part.name.startswith(split[1]) and part.name.endswith(split[2])
        ]
        return sum(part.stat().st_size for part in parts)
    return path.stat().st_size


class ModelFile:
    def __init__(self, path: Path) -> None:
        check_is_gguf(path)
        self.path = path
        self.size = weight_bytes(path)
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        self._model = load_model(path, params)
        try:
            self._check_generates_text()
            self.vocabulary = Vocabulary(llama_cpp.llama_model_get_vocab(self._model))
        except BaseException:
            self.close()
            raise
        context = self.setting("context_length") or ""
        self.trained_context = int(context) if context.isdecimal() else 0  # llama.cpp refuses the weights if it is bad
        template: bytes | None = llama_cpp.llama_model_chat_template(self._model, None)
        self.chat_template = template.decode(errors="replace") if template else None

    def metadata(self, key: str) -> str | None:
        """A short value that is not an array."""
        value = ctypes.create_string_buffer(256)
        found = llama_cpp.llama_model_meta_val_str(self._model, key.encode(), value, len(value)) >= 0
        return value.value.decode(errors="replace") if found else None

    def setting(self, key: str) -> str | None:
        """A value under the architecture's own prefix."""
        return self.metadata(f"{self.metadata('general.architecture')}.{key}")

    def close(self) -> None:
        model, self._model = self._model, 0
        if model:
            llama_cpp.llama_model_free(model)

    def _check_generates_text(self) -> None:
        architecture = self.metadata("general.architecture")
        if self.setting("attention.causal") == "false" or self.setting("pooling_type") not in (None, "0"):
            kind = "an embedding model"
        elif llama_cpp.llama_model_has_encoder(self._model) or llama_cpp.llama_model_is_diffusion(self._model):
            kind = "an encoder or diffusion model"
        elif not llama_cpp.llama_vocab_type(llama_cpp.llama_model_get_vocab(self._model)):
            kind = "a model without a vocabulary"
        else:
            return
        raise EdgespecError(f"{self.path} is {kind} ({architecture}). Choose a chat or text-generation model.")
