"""Which files can draft for a target, and which of those on this machine does it best."""

import functools
import heapq
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from edgespec.drafters.registry import OF_A_DRAFT
from edgespec.errors import EdgespecError
from edgespec.llama.files.experts import relative_size, size_read
from edgespec.llama.files.header import Header
from edgespec.llama.files.parts import parts_of
from edgespec.llama.heads.head_formats import is_head
from edgespec.llama.tokens.vocabulary_match import MAX_PADDING, first_difference, is_shared
from edgespec.machine.memory import in_words
from edgespec.store import catalog, draft_kinds, local, published, trained, trial
from edgespec.store.draft_gains import (
    Outline,
    acceptance_of,
    expected_gain,
    gain_if,
    gain_of,
    is_chat_model,
    outline_of,
)
from edgespec.store.local import LocalModel

LARGEST_SHARE = 0.5  # of the weights that a target's step reads
LEAST_GAIN = 1.25  # for a draft of another vocabulary, or a download. The free drafters give about this
FOR_ANY_MODEL = "smollm2:135m"
Named = tuple[str, Header]
KEPT_HEADERS = 8  # while drafts are found for a whole store, where a few files draft for most others


def neighbours(target: Path) -> Iterator[LocalModel]:
    with suppress(OSError):
        for path in sorted(target.parent.glob("*.gguf")):
            if parts_of(path.name)[0] == path.name:
                yield LocalModel(str(path), path, "")


def outlines(models: Iterable[LocalModel], largest: float = float("inf")) -> Iterator[tuple[str, Outline]]:
    """Each file once, with its name, if it has weights and at most that many bytes."""
    seen = set()
    for model in models:
        with suppress(EdgespecError, OSError):
            if (real := os.path.realpath(model.path)) not in seen and os.path.getsize(real) <= largest:
                seen.add(real)
                if (header := Header(model.path)).tensors:
                    yield model.name, outline_of(header)


def candidates(
    target: Header, among: Iterable[tuple[str, Outline]] | None = None, read: Callable[[Path], Header] = Header
) -> Iterator[tuple[str, Path]]:
    """The files that fit and may pay, best first. By default, of those on this machine.

    Comparing vocabularies is slow. So files are ranked as if those of like size were the same, and each is checked only
    when it comes first. If that lowers its rank, it waits for its new turn.
    """

    def rank(draft: Outline, shares_vocabulary: bool) -> tuple[bool, float]:
        return not draft.is_distilled, -gain_if(target, draft, shares_vocabulary)

    if among is None:
        among = outlines((*local.models(), *neighbours(target.path)), LARGEST_SHARE * size_read(target))
    queue = [
        (rank(draft, abs(target.vocab_size - draft.vocab_size) <= MAX_PADDING), place, name, draft)
        for place, (name, draft) in enumerate(among)
    ]
    heapq.heapify(queue)
    while queue:
        hoped, place, name, draft = heapq.heappop(queue)
        try:
            with closing(read(draft.path)) as file:
                fits = may_pay(target, file) and is_meant_for(target, file) and not why_not(target, file)
                real = rank(draft, is_shared(target, file)) if fits else None
        except (EdgespecError, OSError):
            continue
        if real == hoped:
            yield name, draft.path
        elif real:
            heapq.heappush(queue, (real, place, name, draft))


def may_pay(target: Header, draft: Header) -> bool:
    if relative_size(draft, target) > LARGEST_SHARE:
        return False
    if is_head(draft) or is_shared(target, draft):
        return True
    return is_chat_model(draft) and expected_gain(target, draft) >= LEAST_GAIN


def is_meant_for(target: Header, draft: Header) -> bool:
    """A published head does not say which model it is for, so it must come from the target's repository."""
    if not is_head(draft) or trained.record_of(draft):
        return True
    return any(head.samefile(draft.path) for head in published.heads_beside(target.path))


def pairs(models: Iterable[LocalModel]) -> dict[str, str]:
    """For each model's real path, the name of the draft that it would get among the others."""
    files, best_drafts = list(outlines(models)), {}
    read, survives = functools.lru_cache(KEPT_HEADERS)(Header), functools.cache(trial.survives)
    for _, model in files:
        if not (small := [(name, file) for name, file in files if file.size <= LARGEST_SHARE * model.size_read]):
            continue
        with suppress(EdgespecError, OSError):
            if is_head(target := Header(model.path)) or draft_kinds.has_mtp(target):
                continue
            if found := next((name for name, path in candidates(target, small, read) if survives(path)), None):
                best_drafts[os.path.realpath(model.path)] = found
    return best_drafts


def best(target: Header, methods: Collection[str] = OF_A_DRAFT) -> Named | None:
    """Its name and its file, which the caller closes."""
    for name, path in candidates(target):
        with suppress(EdgespecError, OSError):  # opening raises for one that llama.cpp cannot run
            if draft_kinds.method_of(Header(path)) in methods and trial.survives(path):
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

    def gain(draft: str) -> float:
        acceptance = acceptance_of(entries[draft].billions * 1e9, draft in relatives)
        return gain_of(target, acceptance, entries[draft].rough_size / size_read(target))

    chosen = max([*relatives, FOR_ANY_MODEL], key=gain)
    return entries[chosen] if gain(chosen) >= LEAST_GAIN else None


def how_to_pull(entry: catalog.Entry) -> str:
    return f"`edgespec pull {entry.name}` fetches one, with a download of about {in_words(entry.download_size)}."


def advice(target: Header) -> str:
    if found := best(target):
        found[1].close()
        return f"On this machine, {found[0]} fits."
    if target.tensors and (entry := to_pull(target)):
        return f"No draft on this machine would pay. {how_to_pull(entry)}"
    return "No draft on this machine or in the catalog is small enough to pay."


def why_not(target: Header, draft: Header, needs_same_tokens: bool = False) -> str | None:
    if reason := draft_kinds.mismatch(target, draft):
        return reason
    if draft_kinds.method_of(draft) == "draft" and not needs_same_tokens:
        return None
    return (difference := first_difference(target, draft)) and f"the vocabularies differ: {difference}"


def open_checked(target: Header, path: Path, needs_same_tokens: bool = False) -> Header:
    draft = draft_kinds.open_draft(path)
    if reason := why_not(target, draft, needs_same_tokens):
        draft.close()
        remedy = "Use a small model of the same family." if needs_same_tokens else advice(target)
        raise EdgespecError(f"{path} cannot draft for {target.path}: {reason}. {remedy}")
    return draft


def best_of_kind(target: Path, methods: Collection[str]) -> Path | None:
    if found := best(Header(target), methods):
        found[1].close()
    return found[1].path if found else None


def open_best(target: Header, notify: Callable[[str], None]) -> Header | None:
    """It never downloads."""
    if found := best(target):
        notify(f"The draft is {found[0]}.")
        return found[1]
    return None
