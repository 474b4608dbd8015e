"""Whether a model sees images: which projector it is given, and why it has none."""

import secrets
from collections.abc import Callable
from pathlib import Path

from edgespec.errors import SettingsError
from edgespec.llama.context import LlamaModel
from edgespec.llama.files.header import Header
from edgespec.llama.vision.layout import ImageLayout
from edgespec.progress import Progress
from edgespec.settings import Loading
from edgespec.store import projector_fit, projectors
from edgespec.store.digests import WeightFiles

Sight = ImageLayout | Callable[[], str]  # or else it says why the model cannot see


def open_projector(target: Header, loading: Loading, name: str) -> Header | None:
    if loading.mmproj not in (None, "auto"):
        projector_fit.check(target, projector := Header(Path(loading.mmproj or "")))
        return projector
    if path := projectors.find(target.path, name) if loading.mmproj else None:
        return Header(path)
    if loading.image_max_tokens:
        raise SettingsError(f"`image_max_tokens` is for a model that sees, and {target.path.name} has no projector.")
    return None


def of(
    target: LlamaModel,
    loading: Loading,
    has_projector: bool,
    files: WeightFiles | None,
    notify: Callable[[str], None],
    progress: Progress,
) -> Sight:
    """`files` are the projector's, if what it encodes may be cached on the disk."""
    if target.images:
        digests = files.digests(progress) if files else None
        return ImageLayout(target.images.projector, b"".join(digests or [secrets.token_bytes()]))
    if error := target.projector_error:
        if loading.mmproj != "auto":
            raise error
        notify(f"{target.path.name} cannot see images. {error}")
        return lambda: str(error)
    if has_projector:
        return lambda: "Memory was too short for its projector. Free some, or use a smaller model."
    if loading.mmproj is None:
        return lambda: "It was loaded without a projector. Leave out `mmproj=None`, or the image."
    return lambda: projectors.why_none(target.path)
