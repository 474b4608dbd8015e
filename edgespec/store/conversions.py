"""Makes the GGUF file of a catalog model that is published as safetensors: download, convert, quantise."""

import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
from tqdm import tqdm  # type: ignore[import-untyped]

from edgespec.errors import EdgespecError
from edgespec.llama.quantize import quantize
from edgespec.machine import disk
from edgespec.progress import Progress
from edgespec.store.catalog import ANOTHER_STORE, Entry
from edgespec.store.convert import FILES, convert
from edgespec.store.hub import explained, taking_turns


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


def download(entry: Entry, progress: Progress) -> dict[str, Path]:
    """Into the Hugging Face cache, so that another quantisation of the same model needs no download."""
    with explained(entry.repository, huggingface_hub.constants.HF_HUB_CACHE, "HF_HOME"):
        cached = {name: huggingface_hub.try_to_load_from_cache(entry.repository, name) for name in FILES}
        if all(isinstance(path, str) for path in cached.values()):
            return {name: Path(str(path)) for name, path in cached.items()}
        # This fails at once, and with the real cause, where a download would first retry for half a minute.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(entry.repository, FILES[-1]))
        fetch = functools.partial(huggingface_hub.hf_hub_download, entry.repository, tqdm_class=reporting_to(progress))
        return {name: Path(fetch(name)) for name in FILES}


def check_room(entry: Entry, source_bytes: int) -> None:
    # The converted file, and the quantised one beside it: at most 8.5 bits for each 16, unless it stays 16.
    needed = source_bytes * (2 if entry.kind in ("f16", "bf16") else 1.55)
    disk.check_room(f"Making {entry.name}", needed, entry.path.parent, ANOTHER_STORE)


def pull(entry: Entry, progress: Progress) -> Path:
    """The file appears under its name only once it is whole."""
    store = entry.path.parent
    store.mkdir(parents=True, exist_ok=True)
    with taking_turns(progress):
        if entry.path.exists():
            return entry.path
        for abandoned in store.glob(".pull-*"):  # by a pull that was killed
            shutil.rmtree(abandoned)
        files = download(entry, progress)
        check_room(entry, files["model.safetensors"].stat().st_size)
        with tempfile.TemporaryDirectory(prefix=".pull-", dir=store) as scratch:
            converted, quantized = Path(scratch, "converted"), Path(scratch, "quantized")
            try:
                convert(entry, files, converted, functools.partial(progress, "Converting"))
            except (ValueError, KeyError) as error:
                raise EdgespecError(
                    f"Cannot convert {entry.repository}: {error}. "
                    f"Delete {files['config.json'].parents[2]} and pull it again."
                ) from error
            except OSError as error:
                raise EdgespecError(f"Cannot write to {store}: {error}. Check that its disk has room.") from error
            quantize(converted, quantized, entry.kind, functools.partial(progress, f"Quantising to {entry.kind}"))
            with quantized.open("r+b") as file:
                os.fsync(file.fileno())
            quantized.replace(entry.path)
    return entry.path
