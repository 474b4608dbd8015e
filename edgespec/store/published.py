"""The heads that are published beside a model, in its repository on the hub, and which of them suits it best.

A head's file does not say which model it is for. As in llama.cpp, its name and its place in the repository do.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from edgespec.llama.files.parts import parts_of
from edgespec.store import pins
from edgespec.store.hub_names import HEAD_MARKS, QUANT, bits_of, is_projector, quantisation_of
from edgespec.store.local import LocalModel


def kind_of(file: str) -> int | None:
    """Its place in HEAD_MARKS; None if it is no head."""
    name = PurePosixPath(file).name
    marked = (index for index, mark in enumerate(HEAD_MARKS) if mark in name and not is_projector(name))
    return next(marked, None) if name.lower().endswith(".gguf") else None


def heads_for(model: str, files: Iterable[str]) -> list[str]:
    """Those of a repository's files that are heads in the model's folder or above it, best first, by their first parts.

    Within a kind, the nearest folder wins, then the model's own quantisation, and then the nearest number of bits.
    """
    folders = PurePosixPath(model).parents
    own_name = QUANT.split(PurePosixPath(model).name)[0].lower().removesuffix(".gguf").rstrip("-._")

    def rank(head: str) -> tuple[object, ...]:
        is_other_type = quantisation_of(head) != quantisation_of(model)
        closeness = folders.index(PurePosixPath(head).parent), is_other_type, abs(bits_of(head) - bits_of(model))
        # Where a repository has several models, a head that bears this one's name comes before all others.
        return own_name not in head.lower(), kind_of(head), *closeness, head

    heads = {parts_of(file)[0] for file in files if kind_of(file) is not None and PurePosixPath(file).parent in folders}
    return sorted(heads, key=rank) if kind_of(model) is None else []


def lone_head(tag: str | None, files: Iterable[str]) -> str | None:
    """What a name means in a repository that has heads and no model: the best kind, in the quantisation of `tag`."""
    firsts = {parts_of(file)[0] for file in files if kind_of(file) is not None}
    heads = [head for head in firsts if not tag or quantisation_of(head) == tag.upper()]
    return min(heads, key=lambda head: (kind_of(head), bits_of(head), head), default=None)


def on_the_hub(target: Path, models: Iterable[LocalModel]) -> LocalModel | None:
    """The model with this path, if its repository is known."""
    real = os.path.realpath(target.with_name(parts_of(target.name)[0])) if target.name else ""
    return next((model for model in models if model.repository and os.path.realpath(model.path) == real), None)


def commit_of(model: LocalModel) -> str | None:
    """In the Hugging Face cache, a snapshot's folder has its commit's name."""
    return model.folder.name if pins.COMMIT.fullmatch(model.folder.name) else pins.read(model.path)


def heads_beside(target: Path, models: Sequence[LocalModel]) -> list[Path]:
    """The heads among `models` from the target's repository, best first. It reads no file, and never downloads."""
    if not (model := on_the_hub(target, models)):
        return []
    repository = str(model.repository).lower()
    # If several programs have a file, the copy in the target's own snapshot comes last, and so wins.
    copies = sorted(reversed(models), key=lambda other: other.folder == model.folder)
    paths = {other.file: other.path for other in copies if (other.repository or "").lower() == repository}
    return [paths[head] for head in heads_for(model.file, paths)]
