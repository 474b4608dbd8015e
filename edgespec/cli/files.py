"""Reads what people hand to a command: text files, and the names of models."""

import io
import re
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


def as_prompt(text: str) -> str:
    """Blank lines around a text are the editor's, not the author's."""
    lines = text.split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""


def quoted(name: str, text: str) -> str:
    """A file's text under its name, and fenced."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{name}:\n{fence}\n{text}\n{fence}"


def find_models(target: str, *drafts: str | None) -> tuple[Path, list[Path]]:
    """Their files, pulled if need be. A draft may be None or "none"."""
    from edgespec.store import names

    with terminal.progress_bars() as progress:
        first, *rest = names.fetch(
            [target, *(name for name in drafts if name is not None and name != "none")], progress
        )
    return first, rest
