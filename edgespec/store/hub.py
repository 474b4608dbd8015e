"""Downloads from the Hugging Face hub, and says in plain words why one failed."""

import errno
import glob
import hashlib
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from filelock import FileLock, Timeout
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from edgespec.errors import EdgespecError
from edgespec.llama.files.parts import parts_of
from edgespec.machine import disk
from edgespec.progress import Progress
from edgespec.store import checkpoints
from edgespec.store.catalog import ANOTHER_STORE, models_folder
from edgespec.store.hub_names import HubName, is_model, name_for

HTTPError: type[Exception] = errors.HTTPError  # type: ignore[attr-defined]  # of whichever client the package uses
TIMEOUT = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
LOG_IN = "run `hf auth login` or set HF_TOKEN"


@contextmanager
def explained(repository: str, destination: Path | str, variable: str) -> Iterator[None]:
    """`variable` is the one in the environment that moves the destination."""
    verbosity = huggingface_hub.logging.get_verbosity()
    try:
        huggingface_hub.logging.set_verbosity(logging.ERROR)  # its failures reach us as exceptions
        yield
    except errors.HFValidationError as error:
        raise EdgespecError(f"{repository} cannot be a repository on the hub. Check its spelling.") from error
    except errors.GatedRepoError as error:
        raise EdgespecError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then {LOG_IN}."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise EdgespecError(
            f"The hub has no repository {repository}. Check its spelling; if it is private, {LOG_IN}."
        ) from error
    except errors.HfHubHTTPError as error:
        raise EdgespecError(
            f"The hub refused {repository} (HTTP {error.response.status_code}). "
            "Try again later, or give the path of a GGUF file."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise EdgespecError(
            f"{repository} is not on this machine, and HF_HUB_OFFLINE forbids a download. Unset it, or see "
            "`edgespec list` for the models that work offline."
        ) from error
    except (errors.LocalEntryNotFoundError, HTTPError, ConnectionError) as error:
        raise EdgespecError(
            f"Cannot reach {huggingface_hub.constants.ENDPOINT} to download {repository}. Check the network and "
            "try again, or see `edgespec list` for the models that work offline."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise EdgespecError(
            f"The disk with {destination} is full. Free some space, or set {variable} to a folder on another disk."
        ) from error
    finally:
        huggingface_hub.logging.set_verbosity(verbosity)


@contextmanager
def taking_turns(progress: Progress) -> Iterator[None]:
    """With other pulls into the store."""
    lock = FileLock(models_folder() / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        progress("Waiting for another pull", 0, 1)
        lock.acquire()
        progress("Waiting for another pull", 1, 1)
    try:
        yield
    finally:
        lock.release()


def list_files(repository: str) -> dict[str, int]:
    """With their sizes."""
    with explained(repository, models_folder(), "EDGESPEC_HOME"):
        # Without a network this fails at once, where the listing would first retry for half a minute.
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=TIMEOUT)
        tree = huggingface_hub.list_repo_tree(repository, recursive=True)
        return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def download(name: HubName, files: Collection[str], progress: Progress) -> Path:
    """Into the store. Each file appears under its name only once it is whole, and a stopped download goes on."""
    with explained(name.repository, models_folder(), "EDGESPEC_HOME"):
        if not (first := name.choose(files)):
            raise EdgespecError(lacks(name, files))
        if missing := sorted(set(parts_of(first)) - set(files)):
            raise EdgespecError(f"{name} is a split model, and lacks {missing[0]}. Choose another quantisation.")
        if not (name.folder / first).resolve().is_relative_to(name.folder.resolve()):
            raise EdgespecError(f"{name} names a file outside its repository, {first}. Choose another repository.")
        (name.folder / first).parent.mkdir(parents=True, exist_ok=True)
        with taking_turns(progress):
            wanted = [Download(name, file) for file in parts_of(first) if not (name.folder / file).exists()]
            disk.check_room(str(name), sum(part.size - part.done for part in wanted), models_folder(), ANOTHER_STORE)
            for part in wanted:
                part.finish(progress)
    return name.folder / first


def lacks(name: HubName, files: Collection[str]) -> str:
    models = {parts_of(file)[0] for file in files if file.lower().endswith(".gguf") and is_model(file)}
    if not models:
        return f"{name.repository} {checkpoints.why_not(files)}"
    tags = sorted(str(name_for(name.repository, file, files).tag) for file in models)
    return f"{name.repository} has no {name.tag}. Choose one of {', '.join(tags)}."


class Download:
    """One file. hf_hub_download would throw away what it has fetched when it is stopped."""

    def __init__(self, name: HubName, file: str) -> None:
        self._path = name.folder / file
        metadata = huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name.repository, file))
        self._url = huggingface_hub.hf_hub_url(name.repository, file, revision=metadata.commit_hash)
        self._etag, self.size = metadata.etag or "", metadata.size or 0
        # The version is in the name, so that the start of one is never joined to the end of another.
        self._partial = self._path.with_name(
            f"{self._path.name}.{hashlib.sha256(self._etag.encode()).hexdigest()[:8]}.part"
        )
        for outdated in set(self._path.parent.glob(f"{glob.escape(self._path.name)}.*.part")) - {self._partial}:
            outdated.unlink()

    @property
    def done(self) -> int:
        return self._partial.stat().st_size if self._partial.exists() else 0

    def finish(self, progress: Progress) -> None:
        while (before := self.done) < self.size or not self._partial.exists():
            try:
                self._fetch(progress)
            except HTTPError:
                if self.done == before:  # a connection that breaks is tried again as long as it brings something
                    raise
            if self.done == before:
                break
        if self.done != self.size or not self._has_right_hash(progress):
            self._partial.unlink()
            raise EdgespecError(f"{self._path.name} arrived damaged, and was deleted. Pull it again.")
        self._partial.replace(self._path)

    def _fetch(self, progress: Progress) -> None:
        headers = build_hf_headers() | {"Range": f"bytes={self.done}-", "Accept-Encoding": "identity"}
        session = huggingface_hub.get_session()  # it keeps the token from any other host that it is sent on to
        with session.stream("GET", self._url, headers=headers, follow_redirects=True, timeout=TIMEOUT) as response:
            hf_raise_for_status(response)
            with self._partial.open("ab" if response.status_code == 206 else "wb") as file:
                for data in response.iter_bytes():
                    file.write(data)
                    file.flush()
                    progress(f"Downloading {self._path.name}", file.tell(), self.size)

    def _has_right_hash(self, progress: Progress) -> bool:
        if not re.fullmatch("[0-9a-f]{64}", self._etag):  # only large files have their SHA-256 there
            return True
        digest = hashlib.sha256()
        with self._partial.open("rb") as file:
            while data := file.read(1 << 22):
                digest.update(data)
                progress(f"Checking {self._path.name}", file.tell(), self.size)
        return digest.hexdigest() == self._etag
