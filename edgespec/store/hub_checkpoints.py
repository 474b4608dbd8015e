"""Downloads a checkpoint into the Hugging Face cache, which Transformers shares and further types are made from."""

import functools
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from tqdm import tqdm  # type: ignore[import-untyped]

from edgespec.progress import Progress
from edgespec.store import downloads, hub
from edgespec.store.checkpoints import CONFIG
from edgespec.store.hub import GoneError, Revision


def reporting_to(progress: Progress, file: str) -> Any:  # noqa: ANN401 - tqdm has no types
    """A class of progress bar that draws nothing."""

    class Silent(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:  # noqa: ANN401
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), disable=True)

        def update(self, count: int = 1) -> None:
            self.n += count
            progress(f"Downloading {file}", int(self.n), int(self.total or self.n))

    return Silent


def cached(repository: str, files: Iterable[str], commit: str | None = None) -> dict[str, Path]:
    """Those of `files` that need no download."""
    found = {file: huggingface_hub.try_to_load_from_cache(repository, file, revision=commit) for file in files}
    return {file: Path(path) for file, path in found.items() if isinstance(path, str)}


def download(repository: str, files: Iterable[str], progress: Progress, commit: str) -> dict[str, Path]:
    fetch = functools.partial(huggingface_hub.hf_hub_download, repository, revision=commit)
    with hub.explained(repository, constants.HF_HUB_CACHE, "HF_HOME"):
        return {file: Path(fetch(file, tqdm_class=reporting_to(progress, file))) for file in files}


def download_weights(revision: Revision, files: Sequence[str], progress: Progress) -> dict[str, Path]:
    """huggingface_hub fetches a very large file only through Xet, which not every machine or mirror has.

    So such a file is put among the cache's blobs, where huggingface_hub then finds it.
    """
    repository, commit = revision.repository, revision.commit
    blobs = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"), "blobs")
    for file in files:
        if downloads.is_too_large_for_one_request(revision.files[file]) and not cached(repository, [file], commit):
            with hub.explained(repository, constants.HF_HUB_CACHE, "HF_HOME"):
                blobs.mkdir(parents=True, exist_ok=True)
                blob = blobs / Path(str(hub.metadata_of(repository, file, commit).etag)).name
                downloads.Download(repository, commit, file, blob).finish(progress)
    return download(repository, files, progress, commit)


def download_once(repository: str, files: Sequence[str], progress: Progress) -> dict[str, Path]:
    """All from the revision that the cache has as the latest, so it needs no network once they are there."""
    if len(found := cached(repository, files)) == len(files):
        return found
    hub.metadata_of(repository, CONFIG, "main")  # to fail early
    if CONFIG in found:
        with suppress(GoneError):
            return download(repository, files, progress, commit=found[CONFIG].parent.name)
    config = download(repository, [CONFIG], progress, "main")[CONFIG]  # by which the cache learns the latest commit
    return download(repository, files, progress, commit=config.parent.name)


def version_of(file: Path) -> str:
    """A file in the cache is a link to a blob that is named by its hash. Without links, only its commit tells."""
    return Path(os.readlink(file)).name if file.is_symlink() else file.parent.name
