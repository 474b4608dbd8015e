"""Saved chats: {"version": 1, "messages": [...]}, with the messages in OpenAI's form."""

import json
import os
import tempfile
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from edgespec.chat.messages import as_json
from edgespec.cli import files
from edgespec.errors import EdgespecError
from edgespec.message import Message
from edgespec.store.catalog import home

VERSION = 1


def folder() -> Path:
    return home() / "chats"


def new_path() -> Path:
    folder().mkdir(parents=True, exist_ok=True)
    return folder() / f"{datetime.now():%Y-%m-%d-%H%M%S-%f}.json"


def save(path: Path, messages: Sequence[Message]) -> None:
    """Whatever happens, the path holds the old file or the new one, whole."""
    chat = {"version": VERSION, "messages": list(map(as_json, messages))}
    data = (json.dumps(chat, ensure_ascii=False, indent=2) + "\n").encode()
    if len(data) > files.MAX_TEXT_BYTES:
        raise EdgespecError(
            f"The chat is larger than the {files.MAX_TEXT_BYTES >> 20} MiB that /load reads. /undo some."
        )
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise EdgespecError(f"{path} is not a file. Give a path such as chat.json.")
    try:
        descriptor, scratch = tempfile.mkstemp(prefix=".edgespec-", dir=target.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            os.replace(scratch, target)
        finally:
            Path(scratch).unlink(missing_ok=True)
    except OSError as error:
        raise EdgespecError(f"Cannot write {path}: {error.strerror}. Give another path.") from error


def load(path: Path) -> list[Message]:
    """Also takes a plain list of messages, and a request for a chat completion."""
    try:
        chat = json.loads(files.read_text_file(path))
    except (ValueError, RecursionError) as error:
        raise EdgespecError(
            f"{path} is not JSON: {error}. Give a chat that /save wrote, or a list of messages."
        ) from error
    if isinstance(chat, dict) and chat.get("version", VERSION) != VERSION:
        raise EdgespecError(
            f"{path} has version {chat['version']!r}, not the number {VERSION}. If a newer edgespec wrote it, upgrade."
        )
    try:
        return files.as_messages(chat.get("messages") if isinstance(chat, dict) else chat)
    except EdgespecError as error:
        raise EdgespecError(f"{path} is not a chat. {error}") from error
