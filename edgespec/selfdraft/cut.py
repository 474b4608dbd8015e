"""Writes a GGUF file without some of its layers."""

import re
from collections.abc import Collection
from pathlib import Path

import gguf

from edgespec.errors import EdgespecError
from edgespec.llama.files.model_file import ModelFile
from edgespec.store.gguf_files import read_metadata, write_gguf

# In other architectures llama.cpp may derive what a layer does from its number, which no metadata can correct.
ARCHITECTURES = ("llama", "qwen2", "qwen3", "phi3", "gemma2", "gemma3")
WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6}  # each last layer of a period sees all; the others, a sliding window
SCALED_BY_DEPTH = {"gemma2": 46, "gemma3": 62}  # llama.cpp knows the 27B models, and their attention's scale, by this


def count_layers(file: ModelFile) -> int:
    """Refuses a model that cannot be cut."""
    architecture, layers = file.metadata("general.architecture"), int(file.setting("block_count") or 0)
    if architecture not in ARCHITECTURES or layers == SCALED_BY_DEPTH.get(architecture):
        raise EdgespecError(
            f"Layers cannot be cut from {file.path} ({architecture}, {layers} layers): llama.cpp may treat them by "
            f"their number. make-draft takes {', '.join(ARCHITECTURES)}, except the 27B Gemma models."
        )
    if int(file.metadata("split.count") or 0) > 1:
        raise EdgespecError(f"{file.path} is split into parts. Merge them with llama-gguf-split first.")
    return layers


def write_without(source: Path, target: Path, dropped: Collection[int]) -> None:
    reader = gguf.GGUFReader(source)
    metadata = read_metadata(reader)
    architecture = metadata["general.architecture"][0]
    layers, count_types = metadata[f"{architecture}.block_count"]
    kept = [layer for layer in range(layers) if layer not in dropped]

    pattern = f"{architecture}.attention.sliding_window_pattern"
    if architecture in WINDOW_PERIODS:
        period = metadata[pattern][0] if pattern in metadata else WINDOW_PERIODS[architecture]
        if isinstance(period, int):
            windows = [period == 0 or layer % period < period - 1 for layer in range(layers)]
            metadata[pattern] = windows, [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.BOOL]
    for key, (value, types) in metadata.items():
        if key.startswith(f"{architecture}.") and isinstance(value, list) and len(value) == layers:
            metadata[key] = [value[layer] for layer in kept], types
    metadata[f"{architecture}.block_count"] = len(kept), count_types

    tensors = {}
    for tensor in reader.tensors:
        if not (match := re.fullmatch(r"blk\.(\d+)(\..*)", tensor.name)):
            tensors[tensor.name] = tensor.data, tensor.tensor_type
        elif int(match[1]) in kept:
            tensors[f"blk.{kept.index(int(match[1]))}{match[2]}"] = tensor.data, tensor.tensor_type
    write_gguf(target, metadata, tensors)
