"""Which projectors go with a model, as far as the files' names tell. As in llama.cpp, theirs have `mmproj` in them."""

import functools
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from edgespec.llama.files.parts import parts_of, without_part
from edgespec.store.hub_names import QUANT, is_model, is_projector, quantisation_of

# Words that converters and publishers add to any model's name.
FILLERS = frozenset(("mmproj", "model", "text", "ggml", "gguf", "hf", "i1", "imat", "fp16", "fp32"))
# Of a projector, best first. Many CPUs and GPUs compute BF16 slowly.
TYPES_FOR_QUANTISED, TYPES_FOR_FLOATS = ("Q8_0", "F16", "BF16", "F32"), ("F16", "BF16", "F32", "Q8_0")


def as_published(file: str) -> str:
    """Without the number that a browser gives a second download of one name."""
    return re.sub(r" ?\(\d+\)(?=\.gguf\Z)", "", file)


def type_of(file: str) -> str:
    return quantisation_of(as_published(file))


@functools.lru_cache(4096)
def bare(name: str) -> str:
    """The letters and digits that tell one model from another, in a file's name or a header's. There may be none."""
    name = without_part(as_published(PurePosixPath(name).name)).lower().removesuffix(".gguf")
    words = re.findall(r"[^\W_]+", QUANT.sub("", f"{name.replace(' ', '-')}."))
    return "".join(word for word in words if word not in FILLERS)


def rank_of_type(model: str, projector: str) -> int:
    order = TYPES_FOR_FLOATS if type_of(model) in ("F16", "BF16", "F32") else TYPES_FOR_QUANTISED
    return (*order, kind := type_of(projector)).index(kind)


@functools.lru_cache(16)  # a listing asks about one folder for each of its models
def sorted_out(files: tuple[str, ...]) -> tuple[list[str], set[str]]:
    """The projectors, and the bare names of the models."""
    whole = [file for file in files if file.lower().endswith(".gguf") and parts_of(file)[0] == file]
    return list(filter(is_projector, whole)), {bare(file) for file in whole if is_model(file)}


def projectors_for(model: str, files: Collection[str]) -> list[str]:
    """Those of `files` in the model's folder or above it, best first. One that bears another model's name is left out.

    The model's own name counts most, then the nearest folder, and then the type.
    """
    folders, own = PurePosixPath(model).parents, bare(model)
    projectors, models = sorted_out(tuple(files))
    found = [file for file in projectors if PurePosixPath(file).parent in folders]

    def rank(file: str) -> tuple[object, ...]:
        return bare(file) != own, folders.index(PurePosixPath(file).parent), rank_of_type(model, file), file

    return sorted((file for file in found if bare(file) in (own, "") or bare(file) not in models), key=rank)
