"""Puts the one prompt of `run` together, from words, flags, files and piped input."""

import sys
from collections.abc import Sequence
from pathlib import Path

from edgespec.cli import files, terminal
from edgespec.errors import EdgespecError

PIPE = Path("-")


def read_prompt(words: Sequence[str], flag: str | None, paths: Sequence[Path], raw: bool) -> str | None:
    """None for a chat. The question comes after the material."""
    is_terminal, is_named = bool(sys.stdin and sys.stdin.isatty()), flag is not None or bool(paths)
    if is_terminal and not words and not is_named:
        return None
    sources = list(dict.fromkeys(paths))
    if PIPE not in sources and not is_terminal and flag is None and (words or not paths):
        sources.append(PIPE)
    elif PIPE not in sources and terminal.has_piped_input():
        terminal.notify("The piped input is not read. To ask about it, add `-f -`.")
    texts = {path: files.as_prompt(read(path)) for path in sources}
    if len(paths) > 1 and not raw:
        names = [path.name for path in sources]
        headings = {path: path.name if names.count(path.name) == 1 else str(path) for path in sources if path != PIPE}
        texts |= {path: files.quoted(heading, texts[path]) for path, heading in headings.items()}
    if not (prompt := "\n\n".join(filter(None, (*texts.values(), flag, " ".join(words))))).strip():
        raise EdgespecError("The prompt is empty. Give text with -p, -f or a pipe, or run on a terminal to chat.")
    return prompt


def read(path: Path) -> str:
    if path != PIPE:
        return files.read_text_file(path)
    return files.read_text(sys.stdin.buffer, "The piped input") if sys.stdin else ""
