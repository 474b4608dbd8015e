"""Decides how an embedding model or a reranker is loaded, and refuses what cannot apply to it."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from edgespec.engine.embedding import classifier
from edgespec.engine.loading.defaults import defaults_of
from edgespec.engine.loading.memory_plan import RESERVE
from edgespec.engine.loading.room import Room
from edgespec.errors import EdgespecError, SettingsError, SetupError
from edgespec.kernels.loader import Kernels
from edgespec.llama import adapters, devices, runtime
from edgespec.llama.encoder import bytes_for
from edgespec.llama.files.header import Header
from edgespec.llama.files.purpose import IN_WORDS, POOLINGS, Purpose, purpose_of
from edgespec.llama.placement import Placement, weight_bytes
from edgespec.machine import cpu, memory
from edgespec.settings import Loading, check_choice
from edgespec.store.model_settings import ModelSettings

APPLICABLE = "context_size", "threads", "kernels", "cache_type", "gpu_layers", "mmap", "lora"
RESERVED_CELLS = 2048  # of a text. A longer one takes its memory only when it comes
OF_TEXT = "draft", "system"
WAYS = {
    "generation": "`edgespec run` or edgespec.load",
    "embedding": "`edgespec embed` or edgespec.Embedder",
    "reranking": "`edgespec serve` or edgespec.Reranker",
}


def check_options(loading: Loading, pooling: str | None) -> None:
    for field in fields(loading):
        if field.name not in APPLICABLE and getattr(loading, field.name) != field.default:
            raise SettingsError(f"`{field.name}` does not apply to an embedding model or a reranker. Leave it out.")
    if pooling is not None:
        check_choice("`pooling`", pooling, tuple(POOLINGS.values()))


def checked_purpose(file: Header, wanted: Purpose | None, pooling: str | None) -> Purpose:
    """Some embedding models are published as plain language models, so a given `pooling` makes any of those one."""
    if file.architecture == "clip" or file.metadata("general.type") in ("adapter", "imatrix") or not file.tensors:
        raise EdgespecError(f"{file.path} is not a whole model. Choose an embedding model or a reranker.")
    purpose = purpose_of(file)
    if purpose == "generation" and pooling:
        purpose = "embedding"
    if purpose != (wanted := wanted or ("embedding" if purpose == "generation" else purpose)):
        can_pool = purpose == "generation" and wanted == "embedding"
        raise EdgespecError(
            f"{file.path} is {IN_WORDS[purpose]} ({file.architecture}), and not {IN_WORDS[wanted]}. "
            f"Use it with {WAYS[purpose]}, or choose another model."
            + " If it was trained to embed, set `pooling` to say how."
            * can_pool
        )
    return purpose


def pooling_of(file: Header, purpose: Purpose, given: str | None) -> str:
    if purpose == "reranking":
        if given:
            raise SettingsError(f"`pooling` does not apply to a reranker, which {file.path.name} is. Leave it out.")
        classifier.check_can_score(file)
        return classifier.pooling_of(file)
    if not (pooling := given or POOLINGS.get(file.count("pooling_type"))):
        raise EdgespecError(
            f"{file.path} does not say how its tokens' states become one vector. "
            "Set `pooling` to mean, cls or last, as the model's card says."
        )
    return pooling


def with_own_settings(own: ModelSettings, file: Header, loading: Loading) -> Loading:
    """Of models.toml and a Modelfile. Whatever num_ctx says, Ollama too reads no more than a model was trained for."""
    if unfit := [*own.sampling, *(own.loading.keys() - APPLICABLE), *(key for key in OF_TEXT if getattr(own, key))]:
        raise SettingsError(f"{own.name} writes no text, so {unfit[0]} does not apply. Take it out of models.toml.")
    defaults = defaults_of(own, file.path)
    defaults.loading.pop("chat_template", None)
    if "context_size" not in own.loading and defaults.loading.get("context_size", 0) > file.trained_context:
        del defaults.loading["context_size"]
    return defaults.filled(loading)


def limit_of(file: Header, context_size: int | None) -> int:
    """The most tokens of a text. A model may have been tuned on shorter texts than it has positions for."""
    most = file.trained_context
    if context_size is None:
        return min(file.count("embedding.max_length") or most, most)
    if context_size > most:
        raise SettingsError(f"`context_size` is {context_size:,}, and {file.path.name} reads {most:,} tokens at most.")
    return context_size or most


def placement_of(file: Header, loading: Loading, notify: Callable[[str], None], room: Room) -> Placement:
    name, kernels = file.path.name, runtime.start()
    gpus = tuple(devices.gpus()) if loading.gpu_layers else ()
    if loading.gpu_layers and not gpus:
        notify(f"There is no GPU, so {name} runs on the CPU.")
    if loading.kernels == "auto" and not isinstance(kernels, Kernels):
        notify(f"{name} runs on the stock kernels: {kernels}.")
    wants_ours = loading.kernels == "auto" and not loading.mmap and not gpus
    layers = file.layers if loading.gpu_layers == -1 else min(loading.gpu_layers or 0, file.layers)
    placement = Placement(
        limit_of(file, loading.context_size),
        loading.threads or cpu.usable_cores(),
        kernels if wants_ours and isinstance(kernels, Kernels) else None,
        loading.cache_type or "f16",
        offloaded_layers=layers if gpus else 0,
        devices=gpus,
        mapped=loading.mmap,
        adapters=[(adapters.check(Path(path), file).path, scale) for path, scale in (loading.lora or {}).items()],
    )
    if not (loading.mmap or gpus) and (needed := weight_bytes(file, placement)) > (available := room.available()):
        raise SetupError(
            f"{name} needs {memory.in_words(needed)}, and {memory.in_words(available)} is free. "
            "Use a smaller file, or leave the weights on disk with `mmap`."
        )
    cells = min(placement.context_size, RESERVED_CELLS)
    scratch = RESERVE + int(bytes_for(file, placement, cells, cells, has_cache=True))
    room.reserve(weight_bytes(file, placement) + scratch)
    return placement
