"""Which model wrote a batch's replies, so that no other adds to them."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from edgespec.engine.loading.spec import ModelSpec
from edgespec.errors import EdgespecError
from edgespec.llama.files.header import check_is_gguf
from edgespec.llama.files.parts import paths_of
from edgespec.progress import Progress
from edgespec.store import names
from edgespec.store.digests import digest_of


class Author(NamedTuple):
    name: str  # by which it was called
    digest: str | None  # a reply may lack it


def author_of(spec: ModelSpec, progress: Progress) -> Author:
    """The digest covers the model's files, its adapters with their scales, and its Modelfile's messages.

    For one file with nothing added, it is that file's SHA-256. Outputs hold it, so it must stay as it is.
    """
    parts = [digest_of(path, progress).hex() for path in paths_of(spec.target)]
    adapters = (spec.loading.lora or {}).items()
    for path, _ in adapters:
        check_is_gguf(Path(path))  # a pipe or a device would be read for ever
    added = sorted((digest_of(Path(path), progress).hex(), float(scale)) for path, scale in adapters)
    messages = [(message.role, message.content) for message in spec.defaults.messages]
    if len(parts) == 1 and not added and not messages:
        return Author(spec.label, parts[0])
    return Author(spec.label, hashlib.sha256(json.dumps([parts, added, messages]).encode()).hexdigest())


def check_is_the_same(author: Author, target: Path, earlier: Collection[Author], output: Path) -> None:
    """Names count only if no reply has a digest. `target` is the author's file."""
    if with_digest := [other for other in earlier if other.digest]:
        if other := next((other for other in with_digest if other.digest != author.digest), None):
            raise EdgespecError(
                f"{output} has replies of another model, which was called {other.name}: the file or the adapters "
                "differ. Give that model again, or give another path with -o."
            )
    elif earlier and not any(other.name == author.name or is_name_of(target, other.name) for other in earlier):
        name = min(other.name for other in earlier)
        raise EdgespecError(
            f"{output} has replies of {name}, and {author.name} seems to be another model. If it is the same one, "
            f"call it {name} again. If not, give another path with -o."
        )


def is_name_of(target: Path, name: str) -> bool:
    with suppress(EdgespecError, OSError, ValueError):
        return name == target.name or bool((path := names.find(name)) and path.samefile(target))
    return False
