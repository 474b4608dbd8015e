"""What the choice of a draft needs to know of each model. A file is read only for what the header cache lacks."""

import functools
import hashlib
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import FlawedFileError, Header
from edgespec.llama.files.purpose import Purpose, purpose_of
from edgespec.llama.heads.head_formats import is_head
from edgespec.llama.tokens import vocabulary_match
from edgespec.store import draft_kinds, trained, trial
from edgespec.store.header_cache import HeaderCache, stamps_of
from edgespec.store.trained import Record

WIDEST_PASS = 5  # tokens
KEPT_HEADERS = 8  # a few files draft for most others


@dataclass(frozen=True)
class Outline:
    """Unlike a Header, it is small enough to keep for every file of a large store."""

    path: Path
    size: int
    sizes_read: list[float]  # by a pass of one token, of two, and so on
    parameters: int
    vocab_size: int
    main_type: str | None  # of its weights; None if it has none, or its record of training cannot be read
    is_chat_model: bool
    is_head: bool
    has_mtp: bool
    record: Record | None
    purpose: Purpose | None  # None for a projector


def outline_of(file: Header) -> Outline:
    try:
        record, main_type = trained.record_of(file), next(iter(file.weight_types), None)
    except EdgespecError:
        record = main_type = None
    return Outline(
        file.path,
        file.size,
        [file.size_read(width) for width in range(1, WIDEST_PASS + 1)],
        file.parameters,
        file.vocab_size,
        main_type,
        is_chat_model=bool(file.metadata("tokenizer.chat_template")),
        is_head=is_head(file),
        has_mtp=draft_kinds.has_mtp(file),
        record=record,
        purpose=None if file.architecture == "clip" else purpose_of(file),
    )


def vocabulary_digest(file: Header) -> str:
    return hashlib.sha256(file.token_hashes).hexdigest()[:32]


class Outlines:
    """Its methods raise EdgespecError or OSError for a file that cannot be read. Close it to save the cache."""

    def __init__(self) -> None:
        self.cache = HeaderCache()
        self._headers = functools.lru_cache(KEPT_HEADERS)(lambda path, _stamps: Header(path))
        self._vocabularies: dict[Path, str] = {}
        self._shared: dict[tuple[str, str], bool] = {}

    def close(self) -> None:
        self.cache.close()

    def of(self, path: Path) -> Outline | None:
        """None for a file that is truncated or too new."""

        def read() -> dict[str, Any] | None:
            try:
                with self._header(path) as file:
                    return asdict(outline_of(file)) | {"path": None}  # one file may have several
            except FlawedFileError:
                return None

        if not (fields := self.cache.recall("outline", [path], read)):
            return None
        return replace(Outline(**fields), path=path, record=fields["record"] and Record(**fields["record"]))

    def fingerprint(self, model: Outline) -> str:
        def read() -> str:
            with self._header(model.path) as file:
                return trained.fingerprint(file)

        return self.cache.recall("fingerprint", [model.path], read)

    def share_vocabulary(self, target: Outline, draft: Outline) -> bool:
        """It is remembered for the two vocabularies, which many files have in common."""
        if abs(target.vocab_size - draft.vocab_size) > vocabulary_match.MAX_PADDING:
            return False
        digests = self._vocabulary(target.path), self._vocabulary(draft.path)

        def compare() -> bool:
            with self._header(target.path) as ours, self._header(draft.path) as theirs:
                if (vocabulary_digest(ours), vocabulary_digest(theirs)) != digests:
                    raise EdgespecError(f"{target.path} or {draft.path} has just changed. Try again.")
                return vocabulary_match.is_shared(ours, theirs)

        if digests not in self._shared:
            self._shared[digests] = self.cache.recall(f"shared {digests}", [], compare)
        return self._shared[digests]

    def match(self, target: Outline, draft: Outline) -> bool:
        """Whether a head or a trained file can serve the target."""

        def compare() -> bool:
            with self._header(target.path) as ours, self._header(draft.path) as theirs:
                return not draft_kinds.why_not(ours, theirs)

        return self.cache.recall("match", [target.path, draft.path], compare)

    def survives_trial(self, path: Path, tries_again: bool) -> bool:
        """A trial may have failed only for lack of memory, so who is about to use the file `tries_again`."""
        return self.cache.recall("trial", [path], lambda: trial.survives(path), doubts_no=tries_again)

    def _vocabulary(self, path: Path) -> str:
        def read() -> str:
            with self._header(path) as file:
                return vocabulary_digest(file)

        if path not in self._vocabularies:
            self._vocabularies[path] = self.cache.recall("vocabulary", [path], read)
        return self._vocabularies[path]

    def _header(self, path: Path) -> closing[Header]:
        """A closed Header stays usable, and is small."""
        return closing(self._headers(path, stamps_of(path)))
