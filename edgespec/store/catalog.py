"""The models that edgespec knows by name, and where their files are kept.

A repository that has not been `tried` is named as in llama.cpp's scripts and docs, or in those of its model's makers.
Those of gemma3:270m, and of the vision, embedding and reranking models, are known from other users' download scripts.
"""

import json
import os
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path

import platformdirs

from edgespec.errors import EdgespecError
from edgespec.settings import WEIGHT_TYPES

ANOTHER_STORE = "set EDGESPEC_HOME to a folder on another disk"


@dataclass(frozen=True)
class Entry:
    name: str
    repository: str  # on the Hugging Face hub
    kind: str  # one of WEIGHT_TYPES
    billions: float  # of parameters
    family: str | None = None  # models of one family share a vocabulary
    use: str | None = None  # vision, embedding or reranking; None for text alone
    # With this, convert_smollm2.py makes the GGUF file. It is llama.cpp's name for the way that the tokenizer splits
    # text. Without it, the name stands for hf.co/REPOSITORY:KIND, which may be GGUF or safetensors.
    pre_tokenizer: str | None = None
    tried: bool = False  # whether edgespec has been run with it

    @property
    def rough_size(self) -> float:
        """In bytes, for the types that the catalog's drafts have."""
        return self.billions * 1e9 * (8.5 if self.kind == "q8_0" else 5.5) / 8

    @property
    def download_size(self) -> int:
        """In bytes. Safetensors take two for each weight."""
        return int(self.billions * 2e9 if self.pre_tokenizer else self.rough_size)

    @property
    def imatrix_path(self) -> Path:
        """Of its importance matrix for this type, which only a few have. scripts/release/make_imatrix.py writes it."""
        return Path(__file__).with_name("imatrix") / self.path.with_suffix(".npz").name

    @property
    def path(self) -> Path:
        """Of a model that has a `pre_tokenizer`."""
        return models_folder() / f"{self.name.replace(':', '-')}-{self.kind}.gguf"


@dataclass(frozen=True)
class Family:
    draft: str | None  # the entry that drafts for the others, if one is small enough
    architecture: str
    vocab_size: int


def home() -> Path:
    return Path(os.environ.get("EDGESPEC_HOME") or platformdirs.user_data_dir("edgespec")).expanduser().absolute()


def models_folder() -> Path:
    return home() / "models"


def read_catalog() -> tuple[dict[str, Entry], dict[str, Family]]:
    """models/catalog.json, as the build installed it."""
    stored = json.loads(distribution("edgespec").locate_file("edgespec/store/catalog.json").read_text())
    entries = {name: Entry(name, **fields) for name, fields in stored["models"].items()}
    return entries, {name: Family(**fields) for name, fields in stored["families"].items()}


def entries() -> dict[str, Entry]:
    return read_catalog()[0]


def look_up(name: str) -> Entry | None:
    """The entry for NAME or NAME-TYPE."""
    wanted = name.lower()
    for known, entry in entries().items():
        if wanted == known or wanted.startswith(f"{known}-"):
            kind = wanted[len(known) + 1 :] or entry.kind
            if kind not in WEIGHT_TYPES:
                raise EdgespecError(f"{name} asks for the type {kind!r}. Choose one of {', '.join(WEIGHT_TYPES)}.")
            return replace(entry, kind=kind)
    return None
