"""Reads what people hand to a command: text files, and the names of models."""

import io
import logging
import os
from pathlib import Path
from typing import BinaryIO

from edgespec.cli import terminal
from edgespec.errors import EdgespecError

MAX_TEXT_BYTES = 16 << 20


def read_text(source: BinaryIO, name: str) -> str:
    """UTF-8, with or without a byte-order mark, and with any line endings."""
    data = source.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise EdgespecError(f"{name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB. Give a part of it.")
    if b"\0" in data:
        raise EdgespecError(f"{name} is not UTF-8 text: it holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise EdgespecError(f"{name} is not UTF-8 text (line {line}). Save it as UTF-8.") from error


def read_text_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_text(file, str(path))
    except OSError as error:
        raise EdgespecError(f"Cannot read {path}: {error.strerror}. Give the path of a text file.") from error


def catalog_model(name: str) -> Path:
    """The file of a catalog model, which is pulled if the store lacks it."""
    from edgespec.store import catalog

    entry = catalog.look_up(name)
    if not entry:
        raise EdgespecError(f"The catalog has no {name}. It has {', '.join(catalog.read_catalog())}.")
    if entry.path.exists():
        return entry.path

    from edgespec.store.pull import pull

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # its failures reach us as exceptions
    terminal.tell(f"Pulling {entry.name} ({entry.kind}) from {entry.repository}")
    with terminal.progress_bars() as progress:
        return pull(entry, progress)


def find_models(target: str, *drafts: str | None) -> tuple[Path, list[Path]]:
    """The files of paths and catalog names. No pull starts if any name is wrong. A draft may be None or "none"."""
    from edgespec.store import catalog

    names = [target, *(draft for draft in drafts if draft is not None and draft != "none")]
    paths = [Path(os.path.expanduser(name)) for name in names]
    for name, path in zip(names, paths, strict=True):
        if not path.exists() and not catalog.look_up(name):
            raise EdgespecError(
                f"{name} does not exist. Give the path of a GGUF file, or one of {', '.join(catalog.read_catalog())}."
            )
    found = [path if path.exists() else catalog_model(str(path)) for path in paths]
    return found[0], found[1:]
