"""A model as Transformers saves it: which of its files a conversion reads, and whether they are whole."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from edgespec.errors import EdgespecError

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
# Of the files that hold settings, a tokenizer or a chat template. Code and pickles are not among them.
SETTINGS = (".json", ".jinja", ".txt", ".model", ".tiktoken", "tokenizer.jsonl")
MODULES = "modules.json"  # sentence-transformers' list of the steps from a text to its vector
OF_A_MODULE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")  # such as 1_Pooling/config.json
PROCESSORS = ("preprocessor_config.json", "processor_config.json")  # the settings for images or sound
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)  # JSON may have any shape


@dataclass(frozen=True)
class Checkpoint:
    origin: str  # its repository or folder, for messages
    name: str  # of the model
    files: dict[str, Path]  # where each is on this machine

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files.values())


def has_safetensors(files: Collection[str]) -> bool:
    """`files`, here and below, are all those of a repository or a folder."""
    return CONFIG in files and any(file.endswith(".safetensors") and "/" not in file for file in files)


def why_not(files: Collection[str]) -> str:
    """The end of a sentence about files that fail has_safetensors."""
    if "adapter_config.json" in files:
        return "is an adapter, and not a whole model. Merge it into its base model, and pull the result."
    if CONFIG in files and any(file.endswith((".bin", ".pt", ".pth")) for file in files):
        return "has its weights only as pickles, which can run code. Save them as safetensors, and pull those."
    return f"has no GGUF model, and no safetensors with a {CONFIG}. Choose a model that has either."


def settings_files(files: Collection[str]) -> list[str]:
    """The index is left out: without the weights that it lists, the converter fails on it."""
    own = (file for file in files if file.endswith(SETTINGS) and "/" not in file and file != INDEX)
    return sorted((*own, *(file for file in files if MODULES in files and OF_A_MODULE.fullmatch(file))))


def may_see(files: Collection[str]) -> bool:
    return any(file in files for file in PROCESSORS) and MODULES not in files


def has_vision_encoder(config: Path) -> bool:
    """Each architecture has a key of its own for it, such as vision_config or visual."""
    return bool(re.search(rb'"\w*(vision|visual)\w*"\s*:\s*\{', config.read_bytes()))


def weight_files(origin: str, files: Collection[str], index: Path | None) -> list[str]:
    """With their index, if there is one. Some models hold their weights a second time, in another layout."""
    weights = {file for file in files if file.endswith(".safetensors") and "/" not in file}
    if not index:
        if not (found := sorted(file for file in weights if file.startswith("model"))):
            raise EdgespecError(f"{origin} has neither model.safetensors nor {INDEX}. Choose a Transformers model.")
        return found
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
    except MALFORMED as error:
        raise EdgespecError(f"{index} is damaged. Download or save the model again.") from error
    if missing := sorted(map(str, shards - weights)):
        raise EdgespecError(f"{origin} lacks {missing[0]}, which {INDEX} lists. Download or save the model again.")
    return [INDEX, *sorted(shards)]


def check_is_whole(checkpoint: Checkpoint) -> None:
    """The converter would find a file cut short only on reaching its end, and would not say which it is."""
    for name, path in checkpoint.files.items():
        if name.endswith(".safetensors") and path.stat().st_size != promised_size(path):
            with path.open("rb") as file:
                if file.read(64).startswith(b"version https://git-lfs"):
                    raise EdgespecError(f"{path} is only a pointer to the weights. Run `git lfs pull` in its folder.")
            raise EdgespecError(f"{path} is truncated or damaged. Delete it, and download or save the model again.")


def promised_size(path: Path) -> int | None:
    """A safetensors file is the length of its header, the header, and the tensors at the offsets that it gives."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length)) if length <= MAX_HEADER_BYTES else None
            ends = [int(tensor["data_offsets"][1]) for name, tensor in header.items() if name != "__metadata__"]  # type: ignore[union-attr]
        except MALFORMED:
            return None
    return 8 + length + max(ends, default=0)
