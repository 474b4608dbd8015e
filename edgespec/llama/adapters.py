"""LoRA adapters. The weights stay as they are, and each pass adds an adapter's own products."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import llama_cpp

from edgespec.errors import SetupError
from edgespec.llama import runtime
from edgespec.llama.files.header import Header

Adapters = Sequence[tuple[Path, float]]  # each file with its scale


def check(path: Path, target: Header) -> Header:
    """Before any weights load."""
    adapter = Header(path)
    if adapter.metadata("adapter.type") != "lora":
        raise SetupError(f"{path} is not a LoRA adapter. Give a file that llama.cpp's convert_lora_to_gguf.py wrote.")
    if adapter.architecture != target.architecture:
        raise SetupError(
            f"{path} is for a model of the kind {adapter.architecture}, and {target.path.name} is "
            f"{target.architecture}. Use the model that it was trained on."
        )
    if adapter.has("adapter.alora.invocation_tokens"):
        raise SetupError(f"{path} is an activated LoRA, which is not supported. Use an ordinary adapter.")
    return adapter


def load(adapters: Adapters, model: int) -> list[object]:
    """They are freed with the model. Its context must be made afterwards, to have room for their products."""
    loaded = []
    for path, _ in adapters:
        with runtime.native_call() as call:
            loaded.append(llama_cpp.llama_adapter_lora_init(model, os.fsencode(path)))
        if not loaded[-1]:
            raise SetupError(f"Cannot apply {path}: {call.reason}. Use the model that it was trained on.")
    return loaded


def apply(adapters: Adapters, loaded: list[object], context: int) -> None:
    handles = (llama_cpp.llama_adapter_lora_p_ctypes * len(loaded))(*loaded)
    scales = (ctypes.c_float * len(loaded))(*(scale for _, scale in adapters))
    with runtime.native_call():
        llama_cpp.llama_set_adapters_lora(context, handles, len(loaded), scales)
