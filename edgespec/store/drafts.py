"""Which files can draft for a target, and which of those on this machine does it best."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from edgespec.drafters.registry import OF_A_DRAFT
from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.llama.files.parts import parts_of
from edgespec.llama.tokens.vocabulary_match import MAX_PADDING
from edgespec.machine.memory import in_words
from edgespec.store import catalog, draft_kinds, local
from edgespec.store.draft_gains import acceptance_of, gains_of
from edgespec.store.draft_kinds import why_not
from edgespec.store.draft_search import LARGEST_SHARE, LEAST_GAIN, DraftSearch
from edgespec.store.local import LocalModel
from edgespec.store.model_files import read_header
from edgespec.store.outlines import Outlines, outline_of

FOR_ANY_MODEL = "smollm2:135m"
Named = tuple[str, Header]


def neighbours(target: Path) -> Iterator[LocalModel]:
    with suppress(OSError):
        for path in sorted(target.parent.glob("*.gguf")):
            if parts_of(path.name)[0] == path.name:
                yield LocalModel(str(path), path, "")


def candidates(target: Header) -> Iterator[tuple[str, Path]]:
    """The files on this machine that fit and may pay, best first."""
    with closing(Outlines()) as outlines:
        yield from candidates_in(outlines, target)


def candidates_in(outlines: Outlines, target: Header) -> Iterator[tuple[str, Path]]:
    outline, models = outline_of(target), (*local.models(), *neighbours(target.path))
    return DraftSearch(outlines, models, LARGEST_SHARE * outline.sizes_read[0]).candidates(outline)


def pairs(models: Iterable[LocalModel]) -> dict[str, str]:
    """For each model's real path, the name of the draft that it would get among the others."""
    best_drafts = {}
    with closing(Outlines()) as outlines:
        search = DraftSearch(outlines, models)
        for real, (_, target) in search.files.items():
            for name, path in () if target.is_head or target.has_mtp else search.candidates(target):
                with suppress(OSError):
                    if outlines.survives_trial(path, tries_again=False):
                        best_drafts[real] = name
                        break
    return best_drafts


def best(target: Header, methods: Collection[str] = OF_A_DRAFT) -> Named | None:
    """Its name and its file, which the caller closes."""
    with closing(Outlines()) as outlines:
        for name, path in candidates_in(outlines, target):
            with suppress(EdgespecError, OSError):  # opening raises for one that llama.cpp cannot run
                if draft_kinds.method_of(Header(path)) in methods and outlines.survives_trial(path, tries_again=True):
                    return name, draft_kinds.open_draft(path)
    return None


def to_pull(target: Header) -> catalog.Entry | None:
    """The catalog's draft that should gain most, if that is worth a download."""
    entries, families = catalog.read_catalog()
    name = f"{target.metadata('general.name')} {target.path.name}".lower()
    # Where two families share a vocabulary, as a model and its variant for code do, the name tells them apart.
    relatives = [
        family.draft
        for key, family in sorted(families.items(), key=lambda item: -sum(word in name for word in item[0].split("-")))
        if family.draft
        and entries[family.draft].family == key
        and family.architecture == target.architecture
        and abs(family.vocab_size - target.vocab_size) <= MAX_PADDING
    ][:1]
    drafts, outline = [entries[draft] for draft in (*relatives, FOR_ANY_MODEL)], outline_of(target)
    acceptances = [acceptance_of(draft.billions * 1e9, draft.name in relatives) for draft in drafts]
    gains = gains_of(outline, acceptances, [draft.rough_size for draft in drafts])
    return drafts[gains.argmax()] if gains.max() >= LEAST_GAIN else None


def how_to_pull(entry: catalog.Entry) -> str:
    return f"`edgespec pull {entry.name}` fetches one, with a download of about {in_words(entry.download_size)}."


def advice(target: Header) -> str:
    if found := best(target):
        found[1].close()
        return f"On this machine, {found[0]} fits."
    if target.tensors and (entry := to_pull(target)):
        return f"No draft on this machine would pay. {how_to_pull(entry)}"
    return "No draft on this machine or in the catalog is small enough to pay."


def open_checked(target: Header, path: Path, needs_same_tokens: bool = False) -> Header:
    draft = draft_kinds.open_draft(path)
    if reason := why_not(target, draft, needs_same_tokens):
        draft.close()
        remedy = "Use a small model of the same family." if needs_same_tokens else advice(target)
        raise EdgespecError(f"{path} cannot draft for {target.path}: {reason}. {remedy}")
    return draft


def best_of_kind(target: Path, methods: Collection[str]) -> Path | None:
    if found := best(read_header(target), methods):
        found[1].close()
    return found[1].path if found else None


def open_best(target: Header, notify: Callable[[str], None]) -> Header | None:
    """It never downloads."""
    if found := best(target):
        notify(f"The draft is {found[0]}.")
        return found[1]
    return None
