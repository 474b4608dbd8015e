"""How the commands open an embedding model or a reranker."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import click

from edgespec import Loading, SettingsError
from edgespec.cli import aborts, options, terminal

if TYPE_CHECKING:
    from edgespec.engine.embedding.core import EmbeddingCore
    from edgespec.engine.loading.spec import ModelSpec
    from edgespec.llama.files.purpose import Purpose
    from edgespec.server.service import EmbeddingService

LOADING_FLAGS = "context_size", "threads", "kernels", "cache_type", "gpu_layers", "mmap", "lora", "lora_scaled"
# Flags of `serve` and `batch` that mean the same for every model.
COMMON = (
    "model",
    "alias",
    "host",
    "port",
    "api_key",
    "hosts",
    "origins",
    "client_timeout",
    "max_queue",
    "no_log",
    "requests",
    "replies",
)
OWN = "pooling", "truncate", "embeds", "reranks"
WITHOUT_EFFECT = "draft", "parallel", "cache_ram", "no_idle_prefill", "no_mmproj"  # they could not change a vector

pooling = click.option(
    "--pooling",
    type=click.Choice(["mean", "cls", "last", "rank"]),  # llama-server's rank asks for a reranker
    metavar="mean|cls|last",
    help="How an embedding model's states become one vector.  [default: the file's]",
)
truncate = click.option("--truncate", is_flag=True, help="Cut a text that is too long to embed or rerank.")


def wanted_purpose(flags: Mapping[str, Any]) -> "Purpose | None":
    """llama-server's command lines have --embeddings beside --reranking, so that one decides nothing."""
    return "reranking" if flags.get("reranks") or flags["pooling"] == "rank" else None


def is_asked_for(spec: "ModelSpec", flags: Mapping[str, Any]) -> bool:
    """By the file or by the flags. If it is not, a flag that is only for such a model is refused."""
    from edgespec.llama.files.purpose import purpose_of
    from edgespec.store.model_files import read_header

    is_named = flags["pooling"] or flags.get("embeds") or flags.get("reranks")
    if is_named or purpose_of(read_header(spec.target)) != "generation":
        return True
    if flags["truncate"]:
        raise SettingsError(f"--truncate is for embedding and reranking, and {spec.label} writes text. Leave it out.")
    return False


def open_core(flags: Mapping[str, Any], wanted: "Purpose | None") -> "closing[EmbeddingCore]":
    from edgespec.engine.embedding.core import EmbeddingCore
    from edgespec.store import model_settings

    loading = options.settings_from(Loading, {name: flags[name] for name in LOADING_FLAGS})
    pooling = None if (flags["pooling"], wanted) == ("rank", "reranking") else flags["pooling"]
    aborts.report()
    with terminal.progress_bars(passing=True) as progress:
        return closing(
            EmbeddingCore(model_settings.of(flags["model"]), None, loading, terminal.notify, progress, wanted, pooling)
        )


@contextmanager
def open_service(spec: "ModelSpec", flags: Mapping[str, Any]) -> Iterator["EmbeddingService"]:
    """For a command that has the flags for generating too."""
    from edgespec.server.service import EmbeddingService

    spelled = {option.name: max(option.opts, key=len) for option in click.get_current_context().command.params}
    others = sorted(options.given_flags() - {*LOADING_FLAGS, *COMMON, *OWN})
    if refused := [spelled[name] for name in others if name not in WITHOUT_EFFECT]:
        raise SettingsError(f"{refused[0]} does not apply to an embedding model or a reranker. Leave it out.")
    if others:
        terminal.notify(f"These flags have no effect on {spec.label}: {', '.join(spelled[name] for name in others)}.")
    with open_core(flags, wanted_purpose(flags)) as core:
        yield EmbeddingService(core, (flags.get("alias") or "").partition(",")[0] or spec.label, flags["truncate"])
