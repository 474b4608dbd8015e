"""Finds the vision projector (mmproj) that belongs to a model's file.

A projector does not say which model it is for, and another model's often loads and then gives nonsense. So beside
fitting, it must come from the model's repository or Ollama's manifest, or bear the model's name.
"""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.llama.files.parts import paths_of
from edgespec.store import folders, local, model_files, ollama, projector_fit
from edgespec.store.catalog import models_folder
from edgespec.store.header_cache import HeaderCache
from edgespec.store.hub_names import HubName, is_model
from edgespec.store.projector_names import bare, projectors_for, type_of

OLLAMA_BLOB = "sha256-"  # the start of its name


def find(model: Path, name: str = "") -> Path | None:
    """It never raises or downloads. `name` is what the user called the model, since Ollama's tags share files."""
    with closing(HeaderCache()) as cache:
        return Search(cache).find(model, name)


def why_none(model: Path) -> str:
    """For a model without a projector: sentences with the cause and the remedy."""
    model = paths_of(model.absolute())[0]
    if model_files.has_own_encoder(model):
        return (
            "Its vision encoder is inside its own file, as Ollama writes it, and llama.cpp cannot read that. "
            "`edgespec pull hf.co/OWNER/REPO` fetches the model with a projector."
        )
    for place in copies_of_repository(model) or [model.parent]:
        for file in projectors_for(model.name, names_in(place)):
            try:
                ours, theirs = Header(model), Header(place / file)
                if not projector_fit.why_not(ours, theirs) and not is_of_other_weights(ours, theirs):
                    return f"Nothing shows that {file} beside it is its own. If it is, name it with `Loading.mmproj`."
            except EdgespecError as error:
                return f"A projector beside it cannot be read. {error}"
    pull = "`edgespec pull` of its name fetches that, or " * bool(copies_of_repository(model))
    return f"No vision projector was found for it. If it has one, {pull}`Loading.mmproj` names its file."


def names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def copies_of_repository(model: Path) -> list[Path]:
    """The folders that hold files of the model's repository, its own first. A loose file has none."""
    if model.is_relative_to(converted := models_folder() / folders.PREFIX) and model.parent != converted:
        return [model.parent]
    for snapshot in model.parents:
        if snapshot.match("models--*--*/snapshots/*"):  # in the Hugging Face cache, a later file may lie in another
            repository = snapshot.parent.parent.name.removeprefix("models--").replace("--", "/")
            others = [snapshot.with_name(name) for name in sorted(names_in(snapshot.parent)) if name != snapshot.name]
            return [snapshot, HubName(repository).folder, *others]
    for store in (models_folder() / "hf.co", *local.lm_studio_folders()):
        if model.is_relative_to(store) and len(parts := model.relative_to(store).parts) > 2:
            repository = "/".join(parts[:2])
            return list(dict.fromkeys([store / repository, HubName(repository).folder]))
    return []


class Search:
    """Reads a header only if a projector lies near the model, and the cache lacks the answer."""

    def __init__(self, cache: HeaderCache) -> None:
        self._cache = cache

    def find(self, model: Path, name: str = "") -> Path | None:
        model = paths_of(Path(os.path.abspath(model)))[0]
        for path in dict.fromkeys((model, Path(os.path.realpath(model)))):  # a link may lead into a store
            if path.name.startswith(OLLAMA_BLOB):
                found = ollama.projector_of(path, name)
                found = found if found and self._fits(path, found) else None
            elif copies := copies_of_repository(path):
                found = next(self._in_repository(path, copies), None)
            else:
                found = self._beside(path)
            if found:
                return found
        return None

    def _in_repository(self, model: Path, copies: list[Path]) -> Iterator[Path]:
        file = model.relative_to(copies[0]).as_posix()
        for copy in copies:
            paths = (copy / each for each in projectors_for(file, local.gguf_files(copy, with_projectors=True)))
            yield from (path for path in paths if self._fits(model, path))

    def _beside(self, model: Path) -> Path | None:
        """A projector without any name is taken only where no other pairing is possible."""
        files = names_in(model.parent)
        paths = [model.with_name(file) for file in projectors_for(model.name, files)]
        paths = [path for path in paths if self._fits(model, path)]
        if named := [path for path in paths if self._names(path) & self._names(model)]:
            return named[0]
        nameless = [path for path in paths if not self._names(path)]
        if not nameless or len({type_of(path.name) for path in nameless}) < len(nameless):
            return None
        models = [file for file in files if file.lower().endswith(".gguf") and is_model(file)]
        rivals = {paths_of(model.with_name(file))[0] for file in models if bare(file) != bare(model.name)}
        return None if any(self._fits(rival, nameless[0]) for rival in rivals) else nameless[0]

    def _fits(self, model: Path, projector: Path) -> bool:
        def compare() -> bool:
            ours, theirs = Header(model), Header(projector)
            return not is_of_other_weights(ours, theirs) and not projector_fit.why_not(ours, theirs)

        with suppress(EdgespecError, OSError):
            return self._cache.recall("fits as projector", [model, projector], compare)
        return False

    def _names(self, path: Path) -> set[str]:
        """Its file's, and the one in its header."""

        def read() -> str:
            file = Header(path)
            names_encoder = file.architecture == "clip" and projector_fit.is_from_an_old_script(file)
            return "" if names_encoder else file.metadata("general.name") or ""

        names = {bare(path.name)}
        with suppress(EdgespecError, OSError):
            names.add(bare(self._cache.recall("name", [path], read)))
        return names - {""}


def is_of_other_weights(model: Header, projector: Header) -> bool:
    """What `pull` converts records the state of its checkpoint, which a further training changes."""
    states = [file.metadata(folders.STATE_KEY) for file in (model, projector)]
    are_ours = all(file.has(folders.FOLDER_KEY) or file.has(folders.ADDRESS_KEY) for file in (model, projector))
    return are_ours and all(states) and states[0] != states[1]
