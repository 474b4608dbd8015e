"""What a listing says of each model. A file is read only for what the header cache lacks."""

import hashlib
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.llama.files.parts import paths_of
from edgespec.llama.files.purpose import Purpose, purpose_of
from edgespec.server.offered import Offered
from edgespec.server.service import Service
from edgespec.store import digests, projectors
from edgespec.store.header_cache import HeaderCache
from edgespec.store.model_settings import ModelSettings


@dataclass(frozen=True)
class FileFacts:
    """A file whose header cannot be read has only the first two."""

    size: int
    digest: str
    purpose: Purpose | None = None
    architecture: str = ""
    parameters: int = 0
    quantisation: str = ""
    trained_context: int = 0
    width: int = 0
    vocab_size: int = 0


@dataclass(frozen=True)
class Described:
    offered: Offered
    file: FileFacts
    modified: float  # as time.time() counts
    projector: Path | None


def settings_in_use(service: Service) -> ModelSettings:
    """Of a model that flags have set up, as if they stood in models.toml."""
    engine = service.engine
    system = "\n\n".join(message.content for message in service.opening if message.role == "system")
    loading = {"mmproj": engine.projector, "chat_template": engine.chat_template}
    return ModelSettings(service.name, system=system, sampling=vars(service.sampling), loading=loading)


def described(models: Iterable[Offered]) -> list[Described]:
    """Without those whose files have just been removed."""
    found = []
    with closing(HeaderCache()) as cache:
        for model in models:
            with suppress(OSError):
                found.append(describe(model, cache))
    return found


def describe(model: Offered, cache: HeaderCache) -> Described:
    file = FileFacts(**cache.recall("facts for listings", [model.path], lambda: read(model.path)))
    projector = model.settings.loading.get("mmproj", "auto") if file.purpose == "generation" else None
    if projector == "auto":
        projector = projectors.Search(cache).find(model.path, model.settings.runs)
    return Described(model, file, model.path.stat().st_mtime, projector and Path(projector))


def read(path: Path) -> dict[str, Any]:
    sizes = {part: part.stat().st_size for part in paths_of(path)}
    # Of samples from all over its files, so it takes no time, and is the same for a copy.
    digest = hashlib.sha256(b"".join(b"%d" % size + digests.sample(part, size) for part, size in sizes.items()))
    facts = FileFacts(sum(sizes.values()), digest.hexdigest())
    with suppress(EdgespecError), closing(Header(path)) as file:
        facts = FileFacts(
            facts.size,
            facts.digest,
            purpose_of(file),
            file.architecture or "",
            file.parameters,
            quantisation_of(file),
            file.trained_context,
            file.count("embedding_length"),
            file.vocab_size,
        )
    return asdict(facts)


def quantisation_of(file: Header) -> str:
    """Such as Q4_K_M. A file that does not say gets the type of most of its weights."""
    import gguf  # slow to import

    with suppress(ValueError):
        return gguf.LlamaFileType(int(file.metadata("general.file_type") or "")).name.partition("_")[2]
    return next(iter(file.weight_types), "").upper()
