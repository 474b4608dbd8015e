"""The names of a model that is split over several files, as llama-gguf-split writes them."""

import re
from pathlib import Path


def parts_of(name: str) -> list[str]:
    """All the files of the model that `name` belongs to, in order. A model is known by the first."""
    if not (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)) or not int(split[2]):
        return [name]
    return [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in range(1, int(split[2]) + 1)]


def paths_of(model: Path) -> list[Path]:
    return [model if name == model.name else model.with_name(name) for name in parts_of(model.name)]


def without_part(name: str) -> str:
    """The name that the model would have if it were not split."""
    return re.sub(r"-\d{5}-of-\d{5}(?=\.gguf\Z)", "", name)
