"""The models that edgespec knows by name, and where their files are kept."""

import json
import os
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import platformdirs

from edgespec.errors import EdgespecError
from edgespec.settings import WEIGHT_TYPES

DEFAULT_TYPE = "q4_0"


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str  # one of WEIGHT_TYPES
    repository: str  # on the Hugging Face hub, with safetensors weights
    pre_tokenizer: str  # llama.cpp's name for the way its tokenizer splits text

    @property
    def path(self) -> Path:
        return home() / "models" / f"{self.name.replace(':', '-')}-{self.kind}.gguf"


def home() -> Path:
    return Path(os.environ.get("EDGESPEC_HOME") or platformdirs.user_data_dir("edgespec")).expanduser().absolute()


def read_catalog() -> dict[str, dict[str, str]]:
    """models/catalog.json, as the build installed it."""
    catalog: dict[str, dict[str, str]] = json.loads(
        distribution("edgespec").locate_file("edgespec/store/catalog.json").read_text()
    )
    return catalog


def look_up(name: str) -> Entry | None:
    """The entry for NAME or NAME-TYPE."""
    wanted = name.lower()
    for known, fields in read_catalog().items():
        if wanted == known or wanted.startswith(f"{known}-"):
            kind = wanted[len(known) + 1 :] or DEFAULT_TYPE
            if kind not in WEIGHT_TYPES:
                raise EdgespecError(f"{name} asks for the type {kind!r}. Choose one of {', '.join(WEIGHT_TYPES)}.")
            return Entry(known, kind, fields["repository"], fields["pre_tokenizer"])
    return None
