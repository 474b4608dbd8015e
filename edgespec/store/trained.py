"""What `edgespec train` records in a file: its kind, the target that it was made for, and how well it did."""

import hashlib
from dataclasses import asdict, dataclass

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.settings import TRAINED_KINDS

VERSION = 1
PREFIX = "edgespec.draft."


@dataclass(frozen=True)
class Record:
    kind: str  # one of TRAINED_KINDS
    target_name: str
    target_fingerprint: str
    acceptance: float  # of its first guess, on held-out text

    def metadata(self) -> dict[str, str | int | float]:
        return {f"{PREFIX}{key}": value for key, value in ({"version": VERSION} | asdict(self)).items()}


def name_of(model: Header) -> str:
    return model.metadata("general.name") or model.path.name


def fingerprint(model: Header) -> str:
    """Of the weights of its norms, which training changes and quantisation leaves as they are."""
    digest = hashlib.sha256()
    for name in sorted(name for name in model.tensors if name.endswith("norm.weight")):
        digest.update(name.encode() + model.values(name).tobytes())
    return digest.hexdigest()[:32]


def record_of(file: Header) -> Record | None:
    if (version := file.metadata(f"{PREFIX}version")) is None:
        return None
    if version != str(VERSION):
        raise EdgespecError(f"{file.path} has version {version}, and this edgespec reads {VERSION}. Upgrade edgespec.")
    kind, name, mark, acceptance = (file.metadata(f"{PREFIX}{key}") or "" for key in Record.__dataclass_fields__)
    if kind not in TRAINED_KINDS or not acceptance.replace(".", "", 1).isdecimal():
        raise EdgespecError(f"{file.path} has a damaged record of its training. Train it again.")
    return Record(kind, name, mark, float(acceptance))
