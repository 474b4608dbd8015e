"""From what a user calls a model to its file: finds it, pulls it or removes it."""

import difflib
import os
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from edgespec.errors import EdgespecError
from edgespec.llama.files.parts import paths_of
from edgespec.progress import Progress
from edgespec.settings import WEIGHT_TYPES
from edgespec.store import catalog, checkpoints, folders, hub_names, local, pins, published
from edgespec.store.catalog import Entry, models_folder
from edgespec.store.hub_names import HubName
from edgespec.store.local import LocalModel


def source_of(name: str) -> Entry | HubName | None:
    """Where a name can be pulled from."""
    entry = catalog.look_up(name)
    if entry and not entry.pre_tokenizer:
        return HubName(entry.repository, entry.kind.upper())
    return entry or hub_names.parse(name)


def find_named(name: str, models: list[LocalModel]) -> LocalModel | None:
    """The first of `models` that has this name, or is what it would pull."""
    exact = [model for model in models if model.name.lower() in (name.lower(), f"{name.lower()}:latest")]
    if exact and exact[0].owner == local.OWN:
        return exact[0]
    try:
        source = source_of(name)
    except EdgespecError:
        if not exact:  # Ollama's tags go on where ours have a type
            raise
        source = None
    same = []
    if isinstance(source, HubName):
        copies = [model for model in models if (model.repository or "").lower() == source.repository.lower()]
        same = [model for model in copies if model.file == source.choose(copy.file for copy in copies)]
    elif source:
        same = [model for model in models if model.path == source.path]
    elif name.lower().startswith(folders.PREFIX):  # without a type, it means the latest conversion
        copies = [m for m in models if m.owner == local.OWN and m.name.lower().startswith(f"{name.lower()}:")]
        same = sorted(copies, key=lambda model: -os.path.getmtime(model.path))
    return next(iter(same + exact), None)


def find(name: str) -> Path | None:
    """The file, if it is on this machine; None if it can be pulled. Raises for any other name."""
    folder = folders.parse(name)
    needs_pull = folder and checkpoints.has_safetensors(folder.files)
    if os.path.exists(path := Path(os.path.expanduser(name))) and name and not (needs_pull and path.is_dir()):
        return path
    if model := find_named(name, models := local.models()):
        return model.path
    if source_of(name):
        return None
    if needs_pull:
        raise EdgespecError(
            f"{name} is a folder of safetensors. `edgespec pull {shlex.quote(name)}` converts it, and tells you the "
            "name to run."
        )
    known = [*(model.name for model in models), *catalog.entries()]
    guess = "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(name, known, 1, 0.7))
    raise EdgespecError(
        f"{name} does not exist. {guess}Give the path of a GGUF file, hf.co/OWNER/REPO, or a name from "
        "`edgespec list` or `edgespec list --catalog`."
    )


def pull(name: str, progress: Progress) -> Path:
    """Downloads nothing that this machine has from the same repository."""
    source = source_of(name)
    own_or_hub = [model for model in local.models() if model.owner == local.OWN or model.repository]
    if source and (model := find_named(name, own_or_hub)):
        return model.path

    from edgespec.store import conversions, downloads, hub  # slow to import

    if isinstance(source, HubName):
        files = (revision := hub.latest(source.repository)).files
        if is_converted(source, files):
            path, may_see = conversions.pull_repository(source, revision, progress), checkpoints.may_see(files)
        else:
            if not HubName(source.repository).choose(files) and (head := published.lone_head(source.tag, files)):
                source = HubName(source.repository, head)
            path, may_see = downloads.download(source, revision, progress), any(map(hub_names.is_projector, files))
        if not may_see:
            pins.note_projector(path, None)
        return path
    if source:
        return conversions.pull(source, progress)
    if folder := folders.parse(name):
        return conversions.pull_folder(folder, progress)
    raise EdgespecError(
        f"{name} is neither a folder nor in the catalog. Give a folder of safetensors, hf.co/OWNER/REPO, or one of "
        f"{', '.join(catalog.entries())}."
    )


def pull_projector(name: str, model: Path, progress: Progress, asks_again: bool = False) -> Path | None:
    from edgespec.store import projector_pulls  # slow to import

    try:
        return projector_pulls.pull(name, model, progress, asks_again)
    except EdgespecError as error:
        raise EdgespecError(
            f"{name} is here and runs on text, but its vision projector could not be fetched, if it has one. {error} "
            f"`edgespec pull {shlex.quote(name)}` tries again."
        ) from error


def pull_head(model: Path, progress: Progress) -> Path | None:
    """The best head that the model's repository has for it, if any. Downloads none that this machine has."""
    if not (known := published.on_the_hub(model, local.models())) or not known.repository:
        return None

    from edgespec.store import downloads, hub  # slow to import

    commit = published.commit_of(known)  # a head is trained on a model's weights
    files = (revision := hub.latest_with(known.repository, known.file, commit)).files
    if known.file not in files or not (heads := published.heads_for(known.file, files)):  # a conversion is not there
        return None
    name = HubName(known.repository, heads[0])
    copies = (other for other in local.models() if (other.repository, other.file) == (name.repository, name.tag))
    return next((copy.path for copy in copies), None) or downloads.download(name, revision, progress)


def unfinished_heads(model: Path) -> list[Path]:
    """Stopped downloads of heads from its repository."""
    known = published.on_the_hub(model, local.models())
    begun = local.downloaded_files(HubName(known.repository).folder) if known and known.repository else {}
    heads = {head for path, head in begun.items() if path.suffix == ".part" and published.kind_of(head) is not None}
    return [path for path, head in begun.items() if head in heads]


def is_converted(name: HubName, files: Collection[str]) -> bool:
    """A repository's own GGUF file comes first. If it has some, a tag that is no type is taken to mean one of them."""
    if name.choose(files) or not checkpoints.has_safetensors(files):
        return False
    return str(name.tag).lower() in WEIGHT_TYPES or not HubName(name.repository).choose(files)


def fetch(names: Sequence[str], progress: Progress) -> list[Path]:
    """Their files, pulled with their projectors if need be. No pull starts if any name is wrong."""
    paths = []
    for name, path in [(name, find(name)) for name in names]:
        paths.append(path or pull(name, progress))
        if not path:
            pull_projector(name, paths[-1], progress)
    return paths


def removable_files(name: str) -> list[Path]:
    """A model's parts in our own store, with any unfinished download of it."""
    models, path = local.models(), Path(os.path.expanduser(name)).absolute()
    own = [model for model in models if model.owner == local.OWN]
    model = next((model for model in own if model.path == path), None) or find_named(name, own)
    source, files = None if model else source_of(name), []
    if model:
        files = paths_of(model.path)
    elif isinstance(source, HubName):
        begun = local.downloaded_files(source.folder)
        chosen = source.choose(begun.values())
        files = [path for path, model in begun.items() if model == chosen]
    if files:
        return files
    if other := find_named(name, models):
        raise EdgespecError(f"{name} belongs to {other.owner}, and edgespec never changes it. Remove it there.")
    raise EdgespecError(f"{name} is not in edgespec's store, {models_folder()}. See `edgespec list`.")


def heads_left_by(files: Collection[Path]) -> list[Path]:
    """The files of heads in our own store that serve only these models, with any unfinished download of one."""
    models = local.models()
    staying = [model for model in models if model.repository and model.path not in files]
    heads = []
    for model in (model for model in models if model.repository and model.path in files):
        beside = [other for other in staying if str(other.repository).lower() == str(model.repository).lower()]
        own = {other.file: other.path for other in beside if other.owner == local.OWN}
        needed = {head for other in beside for head in published.heads_for(other.file, own)}
        paths = [own[head] for head in published.heads_for(model.file, own) if head not in needed]
        heads += [part for path in paths for part in paths_of(path)]
        if published.kind_of(model.file) is None and all(published.kind_of(o.file) is not None for o in beside):
            heads += unfinished_heads(model.path)
    return list(dict.fromkeys(heads))


def projectors_left_by(files: Collection[Path]) -> list[Path]:
    """The same for vision projectors."""
    from edgespec.store import projector_pulls  # slow to import

    models = local.models()
    staying = [model for model in models if model.path not in files]
    return [path for model in models if model.path in files for path in projector_pulls.left_by(model, staying)]


def remove(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
        pins.forget(file)
        with suppress(OSError):  # a folder that is not empty stays
            for folder in file.relative_to(models_folder()).parents[:-1]:
                (models_folder() / folder).rmdir()
