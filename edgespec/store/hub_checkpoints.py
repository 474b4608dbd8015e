"""Downloads a checkpoint into the Hugging Face cache, which Transformers shares and further types are made from."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.constants import HF_HUB_CACHE
from tqdm import tqdm  # type: ignore[import-untyped]

from edgespec.progress import Progress
from edgespec.store.checkpoints import CONFIG
from edgespec.store.hub import explained


def reporting_to(progress: Progress) -> Any:  # noqa: ANN401 - tqdm has no types
    """A class of progress bar that draws nothing."""

    class Silent(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:  # noqa: ANN401
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), disable=True)
            self.stage = f"Downloading {options.get('desc')}"

        def update(self, count: int = 1) -> None:
            self.n += count
            progress(self.stage, int(self.n), int(self.total or self.n))

    return Silent


def latest_commit(repository: str) -> str | None:
    """This fails at once, and with the real cause, where a download would first retry for half a minute."""
    with explained(repository, HF_HUB_CACHE, "HF_HOME"):
        return huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, CONFIG)).commit_hash


def cached(repository: str, files: Iterable[str], commit: str | None = None) -> dict[str, Path]:
    """Those of `files` that need no download."""
    found = {file: huggingface_hub.try_to_load_from_cache(repository, file, revision=commit) for file in files}
    return {file: Path(path) for file, path in found.items() if isinstance(path, str)}


def download(repository: str, files: Iterable[str], progress: Progress, commit: str | None = None) -> dict[str, Path]:
    bar = reporting_to(progress)
    fetch = functools.partial(huggingface_hub.hf_hub_download, repository, revision=commit, tqdm_class=bar)
    with explained(repository, HF_HUB_CACHE, "HF_HOME"):
        return {file: Path(fetch(file)) for file in files}
