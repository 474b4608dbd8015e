"""What decides an embedding model's vectors beside its weights: sentence-transformers' modules and their settings.

llama.cpp's converter reads only the pooling, and a few architectures' dense layers. The rest is added or refused.
"""

import json
from typing import Any

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.llama.files.purpose import RANK
from edgespec.store.checkpoints import CONFIG, MALFORMED, MODULES, Checkpoint

TRANSFORMER = "sentence_bert_config.json"  # that module's settings
KNOWN_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")
KNOWN_POOLINGS = ("mean_tokens", "cls_token", "lasttoken", "mean", "cls")  # as older and newer versions name them
ANOTHER = "Choose another embedding model."


def settings_of(checkpoint: Checkpoint) -> dict[str, int | bool]:
    """To go under the architecture's prefix. A model that generates text has none."""
    try:
        config, modules = read(checkpoint, CONFIG), modules_of(checkpoint)
        if any(kind == "Pooling" for kind, _ in modules):
            for kind, folder in modules:
                if flaw := flaw_of(checkpoint, kind, folder):
                    raise EdgespecError(f"Cannot convert {checkpoint.origin}: {flaw}. {ANOTHER}")
            settings: dict[str, int | bool] = {"embedding.normalize": modules[-1][0] == "Normalize"}
        elif any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
            settings = {"pooling_type": RANK}
        else:
            return {}
        longest = read(checkpoint, TRANSFORMER).get("max_seq_length")
        longest = longest or read(checkpoint, "tokenizer_config.json").get("model_max_length")
        is_stated = longest and 0 < longest < 2**31  # Transformers writes 1e30 for no limit
        return settings | ({"embedding.max_length": int(longest)} if is_stated else {})
    except MALFORMED as error:
        raise EdgespecError(
            f"Cannot convert {checkpoint.origin}: one of its JSON files is damaged ({error}). "
            "Download or save the model again."
        ) from error


def read(checkpoint: Checkpoint, file: str) -> Any:  # noqa: ANN401 - any JSON
    return json.loads(checkpoint.files[file].read_bytes()) if file in checkpoint.files else {}


def modules_of(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The class and the folder of each, in the order in which they run."""
    return [(module["type"].rpartition(".")[2], module["path"]) for module in read(checkpoint, MODULES)]


def flaw_of(checkpoint: Checkpoint, kind: str, folder: str) -> str | None:
    if kind not in KNOWN_MODULES:
        return f"a GGUF file cannot hold its {kind} module"
    if kind in ("Pooling", "Dense") and f"{folder}/{CONFIG}" not in checkpoint.files:
        return f"it lacks {folder}/{CONFIG}, which {MODULES} lists"
    if kind == "Transformer" and read(checkpoint, TRANSFORMER).get("do_lower_case"):
        is_uncased = read(checkpoint, "tokenizer_config.json").get("do_lower_case")
        return None if is_uncased else "it puts texts in lower case before its tokenizer, which llama.cpp would not"
    config = read(checkpoint, f"{folder}/{CONFIG}")
    if kind == "Pooling":
        flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if on and "pooling_mode_" in key]
        modes = flags or [config.get("pooling_mode")]
        if len(modes) > 1 or modes[0] not in KNOWN_POOLINGS:
            return f"it pools by {' and '.join(map(str, modes))}, and a GGUF file only by the mean, CLS or last token"
    if kind == "Dense" and (config.get("bias", True) or not config.get("activation_function", "").endswith("Identity")):
        return f"its {folder} has a bias or an activation, which llama.cpp would leave out"
    return None


def check_has_dense_layers(checkpoint: Checkpoint, converted: Header) -> None:
    """The converter drops them silently, for most architectures."""
    folders = [folder for kind, folder in modules_of(checkpoint) if kind == "Dense"]
    if sum(name.startswith("dense_") and name.endswith(".weight") for name in converted.tensors) < len(folders):
        raise EdgespecError(
            f"Cannot convert {checkpoint.origin}: llama.cpp would leave out its {' and '.join(folders)}, "
            f"and give other vectors. {ANOTHER}"
        )
