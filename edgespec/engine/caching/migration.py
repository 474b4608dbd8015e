"""Takes over the prefixes that were filed under a model's path, size and time, and files them under its content.

Other weights can have had that same path, size and time. So a prefix is taken over only if the model's files have not
changed since it was last used, and if the model goes on from it as it does from its own reading.

Only those of the stock kernels are taken, because ours have rounded in another way since.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from edgespec.engine.caching import prefix_files
from edgespec.engine.caching.disk_cache import DiskCache, files_of, hash_of
from edgespec.engine.caching.prefix_files import UnusableFileError
from edgespec.kernels.loader import LLAMA_CPP_VERSION
from edgespec.llama.context import LlamaModel
from edgespec.model import Logits, SavedSlot, Slot
from edgespec.progress import Progress
from edgespec.store.digests import WeightFiles

TASK = "Converting cached prefixes"
TRIAL = 16  # tokens that are read again, and then as many whose logits are compared
TOLERANCE = 0.1  # of the logits' spread. Passes of another width may round differently


def identity_by_path(model: LlamaModel, files: WeightFiles) -> bytes:
    parts = [(str(path.resolve()), stamp.size, stamp.modified_ns) for path, stamp in files.stamps.items() if stamp]
    placement = model.placement
    rotation = placement.context_size if model.has_long_rope else None
    settings = placement.cache_type, placement.taps, placement.offloaded_layers, rotation, placement.adapters
    return hash_of((parts, LLAMA_CPP_VERSION, model.kernels, model.arithmetic, settings))


def migrate(
    cache: DiskCache, model: LlamaModel, files: WeightFiles, notify: Callable[[str], None], progress: Progress
) -> None:
    """The model's slots must be empty. A file that cannot be judged now stays, and counts towards the capacity."""
    if model.kernels != "stock":
        return
    identity, paths = identity_by_path(model, files), []
    changed_ns = max(stamp.changed_ns for stamp in files.stamps.values() if stamp)
    with suppress(OSError):
        paths = [path for path in files_of(cache.folder) if path.name.startswith(identity.hex()[:16])]
    for done, path in enumerate(paths, 1):
        with suppress(OSError):
            try:
                take_over(path, identity, changed_ns, cache, model.slots[0])
            except UnusableFileError:
                notify(f"The cached prefix {path} is damaged or may be of other weights, and is removed.")
                path.unlink()
        progress(TASK, done, len(paths))


def take_over(path: Path, identity: bytes, changed_ns: int, cache: DiskCache, slot: Slot) -> None:
    if (used_ns := path.stat().st_mtime_ns) < changed_ns:
        raise UnusableFileError
    if len(prefix_files.read_head(path).tokens) > slot.model.context_size:
        return
    saved = prefix_files.read(path, identity)
    # A state that cannot be cut could be tried only by reading all of its text.
    if saved.can_be_cut and not goes_on_alike(slot, saved):
        raise UnusableFileError
    os.utime(cache.write(saved), ns=(used_ns, used_ns))
    path.unlink()


def goes_on_alike(slot: Slot, saved: SavedSlot) -> bool:
    if not (logits := logits_after(slot, saved)):
        return False
    theirs, ours = logits
    scored = np.isfinite(ours)  # a draft scores only part of its vocabulary
    return bool(np.std(theirs[scored] - ours[scored]) <= TOLERANCE * np.std(ours[scored]))


def logits_after(slot: Slot, saved: SavedSlot) -> tuple[Logits, Logits] | None:
    """Of a few tokens after its start, and after the model's own reading of that. None if it has another shape."""
    start = saved.tokens[:TRIAL] if saved.can_be_cut else saved.tokens
    following = saved.tokens[TRIAL : 2 * TRIAL] if saved.can_be_cut else saved.tokens[-1:]
    if not 0 <= min(saved.tokens) <= max(saved.tokens) < slot.model.vocab_size:
        return None
    try:
        slot.restore(saved)
        if slot.tokens != saved.tokens or slot.saved_size() != saved.size:
            return None
        slot.truncate(len(start))
        theirs = slot.feed(following, len(following)).copy()
        slot.truncate(0)
        slot.model.expect(saved.tokens)
        return theirs, slot.feed(start + following, len(following)).copy()
    finally:
        slot.truncate(0)
