"""Writes GGUF files that are made from others."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from edgespec.llama.files.header import Header

Metadata = dict[str, tuple[Any, list[gguf.GGUFValueType]]]
Tensors = dict[str, tuple[NDArray[Any], gguf.GGMLQuantizationType]]
TYPES = {
    str: gguf.GGUFValueType.STRING,
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
}


def typed(values: Mapping[str, object]) -> Metadata:
    """A list must be of whole numbers."""
    numbers = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32]
    return {key: (value, numbers if isinstance(value, list) else [TYPES[type(value)]]) for key, value in values.items()}


def copy_metadata(path: Path) -> Metadata:
    """For a file that is not split."""
    return {key: value for key, value in read_metadata(gguf.GGUFReader(path)).items() if not key.startswith("split.")}


def copy_tensors(model: Header, names: Sequence[str]) -> Tensors:
    tensors: Tensors = {}
    for name in names:
        tensor, kind = model.tensors[name], gguf.GGMLQuantizationType(model.tensors[name].number)
        tensors[name] = model.values(name) if tensor.kind == "f32" else model.data(name), kind
    return tensors


def read_metadata(reader: gguf.GGUFReader) -> Metadata:
    return {key: (field.contents(), field.types) for key, field in reader.fields.items() if not key.startswith("GGUF.")}


def write_gguf(path: Path, metadata: Metadata, tensors: Tensors) -> None:
    writer = gguf.GGUFWriter(path, metadata["general.architecture"][0])
    try:
        for key, (value, types) in metadata.items():
            if key not in ("general.architecture", "general.alignment") and value != []:
                writer.add_key_value(key, value, types[0], types[-1] if len(types) > 1 else None)
        for name, (data, kind) in tensors.items():
            writer.add_tensor(name, np.asarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
