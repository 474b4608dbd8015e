"""The head of any GGUF file, as ggml reads it: quick, and without judging whether llama.cpp can run the model."""

import ctypes
import functools
import math
import os
import weakref
import zlib
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError
from edgespec.llama import runtime
from edgespec.llama.files.parts import paths_of
from edgespec.llama.runtime import function

# By GGUF's number for each type.
INTEGERS: dict[int, Any] = {0: ctypes.c_uint8, 1: ctypes.c_int8, 2: ctypes.c_uint16, 3: ctypes.c_int16}
INTEGERS |= {4: ctypes.c_uint32, 5: ctypes.c_int32, 7: ctypes.c_bool, 10: ctypes.c_uint64, 11: c_int64}
SCALARS = INTEGERS | {6: ctypes.c_float, 12: ctypes.c_double}
STRING, ARRAY = 8, 9
TOKENS = b"tokenizer.ggml.tokens"
DAMAGED = "The file is truncated, damaged or not a language model: download it again, or choose another."
TOO_NEW = (
    f"It may be too new for edgespec's llama.cpp, which is that of llama-cpp-python {runtime.VERSION}. "
    "Upgrade edgespec, or choose another model."
)


class FlawedFileError(EdgespecError):
    """The file's content is at fault, so it would fail in the same way again."""


class Tensor(NamedTuple):
    kind: str  # such as q4_0
    number: int  # ggml's, for that type
    shape: tuple[int, int]  # rows and columns; further dimensions count as rows
    size: int  # bytes
    path: Path
    offset: int

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", c_void_p))


def check_is_gguf(path: Path) -> None:
    if path.is_dir():
        raise EdgespecError(f"{path} is a folder. Give the path of a .gguf file.")
    if not path.is_file():
        raise EdgespecError(f"{path} is not a file. Give the path of a .gguf file.")
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise EdgespecError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    if not magic:
        raise EdgespecError(f"{path} is empty. Download it again.")
    if magic != b"GGUF":
        raise EdgespecError(f"{path} is not a GGUF file: it starts with {magic!r}. Give the path of a .gguf model.")


class Parsed:
    """ggml's copy of one file's head. With a vocabulary, it takes several megabytes."""

    def __init__(self, path: Path) -> None:
        check_is_gguf(path)
        runtime.start()
        with runtime.native_call() as call:
            read = function("gguf_init_from_file", c_void_p, c_char_p, InitParams)
            self._gguf = read(os.fsencode(path), InitParams(no_alloc=True))
        if not self._gguf:
            if "ggml type" in call.reason:
                raise FlawedFileError(f"Cannot load {path}: {call.reason}. {TOO_NEW}")
            raise EdgespecError(f"Cannot load {path}: {call.reason}. {DAMAGED}")
        weakref.finalize(self, function("gguf_free", None, c_void_p), self._gguf)

        self.tensors: dict[str, Tensor] = {}
        needed, type_name = 0, function("ggml_type_name", c_char_p, c_int)
        for index in range(self._get("n_tensors", c_int64)):
            size, number = self._get("tensor_size", c_size_t, index), self._get("tensor_type", c_int, index)
            columns, *rows = self._get("tensor_ne", POINTER(c_int64), index)[:4]
            offset = self._get("data_offset", c_size_t) + self._get("tensor_offset", c_size_t, index)
            tensor = Tensor(type_name(number).decode().lower(), number, (math.prod(rows), columns), size, path, offset)
            self.tensors[self._get("tensor_name", c_char_p, index).decode(errors="replace")] = tensor
            needed = offset + size
        self.size = path.stat().st_size
        if self.size < needed:
            raise FlawedFileError(f"{path} is truncated: it has {self.size:,} of {needed:,} bytes. Download it again.")

    def metadata(self) -> dict[str, str | list[int]]:
        """Single values as llama.cpp spells them, and arrays of integers. Other arrays are left empty."""
        keys = (self._get("key", c_char_p, i).decode(errors="replace") for i in range(self._get("n_kv", c_int64)))
        return {key: self._value(key, index) for index, key in enumerate(keys)}

    def typed_metadata(self, with_lists: bool) -> dict[str, object]:
        """Each value in its own type. Without `with_lists`, an array is None."""
        keys = (self._get("key", c_char_p, i).decode(errors="replace") for i in range(self._get("n_kv", c_int64)))
        return {key: self._typed_value(index, with_lists) for index, key in enumerate(keys)}

    def count_tokens(self) -> int:
        index = self._find(TOKENS)
        if index < 0 or self._get("kv_type", c_int, index) != ARRAY or self._get("arr_type", c_int, index) != STRING:
            return 0
        return int(self._get("arr_n", c_size_t, index))

    def read_tokens(self) -> list[bytes]:
        index, text = self._find(TOKENS), function("gguf_get_arr_str", c_char_p, c_void_p, c_int64, c_size_t)
        return [text(self._gguf, index, token) for token in range(self.count_tokens())]

    def _value(self, key: str, index: int) -> str | list[int]:
        if (kind := self._get("kv_type", c_int, index)) == STRING:
            return str(self._get("val_str", c_char_p, index).decode(errors="replace"))
        if kind != ARRAY:
            return str(self._get("val_data", POINTER(SCALARS[kind]), index)[0]).lower()
        if key.startswith("tokenizer.") or (kind := self._get("arr_type", c_int, index)) not in INTEGERS:
            return []
        values = self._get("arr_data", POINTER(INTEGERS[kind]), index)
        return list(map(int, values[: self._get("arr_n", c_size_t, index)]))

    def _typed_value(self, index: int, with_lists: bool) -> object:
        if (kind := self._get("kv_type", c_int, index)) == STRING:
            return self._get("val_str", c_char_p, index).decode(errors="replace")
        if kind != ARRAY:
            return self._get("val_data", POINTER(SCALARS[kind]), index)[0]
        if not with_lists:
            return None
        count = self._get("arr_n", c_size_t, index)
        if (kind := self._get("arr_type", c_int, index)) == STRING:
            return [self._get("arr_str", c_char_p, index, at).decode(errors="replace") for at in range(count)]
        return self._get("arr_data", POINTER(SCALARS[kind]), index)[:count] if count else []

    def _find(self, key: bytes) -> int:
        return int(function("gguf_find_key", c_int64, c_void_p, c_char_p)(self._gguf, key))

    def _get(self, what: str, result: object, *indices: int) -> Any:  # noqa: ANN401 - whatever `result` says
        return function(f"gguf_get_{what}", result, c_void_p, *[c_int64] * len(indices))(self._gguf, *indices)


@functools.lru_cache(64)
def interned(data: bytes) -> bytes:
    return data


class Header:
    """A model's, with all parts of a split one."""

    def __init__(self, path: Path) -> None:
        paths = paths_of(path)
        if missing := [part for part in paths if len(paths) > 1 and not part.exists()]:
            raise EdgespecError(f"{missing[0]} is missing. A split model needs all {len(paths)} parts in one folder.")
        self.path = paths[0]
        parts = [Parsed(part) for part in paths]
        self._parsed: Parsed | None = parts[0]
        self._metadata = parts[0].metadata()
        self.size = sum(part.size for part in parts)
        self.tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
        self.parameters = sum(tensor.values for tensor in self.tensors.values())
        self.architecture = self.metadata("general.architecture")
        self.vocab_size = parts[0].count_tokens()
        self.trained_context = self.count("context_length")
        self.layers = self.count("block_count") + 1  # as offloading counts them, with the output matrix
        self._data: dict[str, NDArray[np.uint8]] = {}

    def close(self) -> None:
        """Frees all that is large. It is read again if it is needed."""
        self._data.clear()
        self._parsed = None
        vars(self).pop("tokens", None)

    def data(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes, row by row, mapped from the file."""
        if name not in self._data:
            tensor = self.tensors[name]
            self._data[name] = np.asarray(np.memmap(tensor.path, np.uint8, "r", tensor.offset, tensor.size))
        return self._data[name].reshape(self.tensors[name].shape[0], -1)

    def values(self, name: str, rows: int | NDArray[np.integer] | None = None) -> NDArray[np.float32]:
        """A tensor, or some of its rows. One that has a single row is a vector."""
        import gguf  # slow to import

        data, kind = self.data(name), gguf.GGMLQuantizationType(self.tensors[name].number)
        data = data[rows] if rows is not None else data[0] if len(data) == 1 else data
        try:
            return gguf.dequantize(data, kind)
        except NotImplementedError:
            raise EdgespecError(
                f"The {kind.name} weights of {self.path} cannot be read here. Use another quantisation."
            ) from None

    def integers(self, key: str) -> list[int]:
        """A setting that is an array."""
        return list(value) if isinstance(value := self._metadata.get(f"{self.architecture}.{key}"), list) else []

    def has(self, key: str) -> bool:
        return key in self._metadata

    def metadata(self, key: str) -> str | None:
        return value if isinstance(value := self._metadata.get(key), str) else None

    def typed_metadata(self, with_lists: bool) -> dict[str, object]:
        return (self._parsed or Parsed(self.path)).typed_metadata(with_lists)

    def setting(self, key: str) -> str | None:
        """A value under the architecture's own prefix."""
        return self.metadata(f"{self.architecture}.{key}")

    def count(self, key: str) -> int:
        """A setting that is a whole number; 0 if there is none. llama.cpp refuses the weights where that matters."""
        text = self.setting(key) or ""
        return int(text) if text.isdecimal() else 0

    def size_read(self, tokens: int = 1) -> float:
        """The bytes of weights that a pass reads: all of a dense model's, and those of the experts that it wakes.

        Each token is taken to pick its experts at random.
        """
        count, used = self.count("expert_count"), self.count("expert_used_count")
        if not 0 < used < count:
            return self.size
        experts = sum(tensor.size for name, tensor in self.tensors.items() if "exps." in name)
        return self.size - experts * (1 - used / count) ** tokens

    @functools.cached_property
    def tokens(self) -> list[bytes]:
        """Each token as the file spells it."""
        return (self._parsed or Parsed(self.path)).read_tokens()

    @functools.cached_property
    def token_hashes(self) -> bytes:
        """An int64 for each token. Models of one vocabulary share one copy."""
        return interned(np.fromiter(map(zlib.crc32, self.tokens), np.int64).tobytes())

    @functools.cached_property
    def weight_types(self) -> dict[str, int]:
        """Bytes of each type, most first."""
        sizes: dict[str, int] = {}
        for tensor in self.tensors.values():
            sizes[tensor.kind] = sizes.get(tensor.kind, 0) + tensor.size
        return dict(sorted(sizes.items(), key=lambda item: -item[1]))
