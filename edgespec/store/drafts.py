"""Which files can draft for a target, and which of those on this machine does it best."""

import math
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from enum import IntEnum, auto
from pathlib import Path

from edgespec.drafters.registry import HEADS, OF_A_DRAFT
from edgespec.errors import EdgespecError
from edgespec.llama.experts import relative_size, size_read
from edgespec.llama.header import Header
from edgespec.llama.parts import parts_of
from edgespec.planner import theory
from edgespec.store import catalog, draft_kinds, local, trained
from edgespec.store.local import LocalModel

MAX_PADDING = 1024  # tokens that only one of two compatible vocabularies has
MAX_DIFFERING_SHARE = 0.01  # related models rename a few reserved tokens
# Of the weights that a target's step reads. A draft's steps cost in proportion, while its guesses improve only slowly.
LARGEST_SHARE, LARGE_SHARE, BEST_SHARE = 0.5, 0.25, 1 / 16
# For a rough guess at what a trained file gains, in passes of the target.
STEP_OVERHEAD, PASS_COSTS, USUAL_GAIN = 0.03, (1.0, 1.03, 1.06, 1.1, 1.2), 1.7
# Those that our kernels run, the quickest to unpack first.
FAST_TYPES = (
    "q4_0",
    "q8_0",
    "q4_k",
    "iq4_nl",
    "iq4_xs",
    "mxfp4",
    "q4_1",
    "q5_0",
    "q5_1",
    "q5_k",
    "q6_k",
    "q3_k",
    "q2_k",
)
# They run these too. But such a draft only costs more than its quantised copy, so its size says little for it.
FLOAT_TYPES = ("f16", "bf16", "f32")


class Tier(IntEnum):
    """Of drafts, best first."""

    DISTILLED = auto()
    STRONG_HEAD = auto()  # its record promises more than a usual small model gives
    SMALL = auto()
    WEAK_HEAD = auto()
    LARGE = auto()
    UNQUANTISED = auto()
    SLOW = auto()  # of a type that our kernels do not run


def first_difference(target: Header, draft: Header) -> str | None:
    """Why `draft` cannot draft for `target`, as far as their vocabularies tell."""
    differing = [
        token for token, pair in enumerate(zip(target.tokens, draft.tokens, strict=False)) if pair[0] != pair[1]
    ]
    shared, padding = min(target.vocab_size, draft.vocab_size), abs(target.vocab_size - draft.vocab_size)
    if shared and len(differing) <= MAX_DIFFERING_SHARE * shared and padding <= MAX_PADDING:
        return None
    if not differing:
        return f"the target has {target.vocab_size:,} tokens and the draft has {draft.vocab_size:,}"
    ours, theirs = (file.tokens[differing[0]].decode(errors="replace") for file in (target, draft))
    return (
        f"token {differing[0]} is {ours!r} in the target and {theirs!r} in the draft "
        f"({len(differing):,} of {shared:,} differ)"
    )


def neighbours(target: Path) -> Iterator[LocalModel]:
    with suppress(OSError):
        for path in sorted(target.parent.glob("*.gguf")):
            if parts_of(path.name)[0] == path.name:
                yield LocalModel(str(path), path, "")


def candidates(target: Header) -> list[tuple[str, Header]]:
    """The files that may fit and are small enough to pay, with their names, best first."""
    found, seen = [], set()
    for model in (*local.models(), *neighbours(target.path)):
        with suppress(EdgespecError, OSError):
            if (real := os.path.realpath(model.path)) in seen or os.path.getsize(real) > LARGEST_SHARE * size_read(
                target
            ):
                continue
            seen.add(real)
            header = Header(model.path)
            similar = abs(header.vocab_size - target.vocab_size) <= MAX_PADDING
            # A published head does not say which model it is for, so only the user can choose one.
            is_known = trained.record_of(header) or header.architecture not in HEADS
            if similar and is_known and header.tensors and relative_size(header, target) <= LARGEST_SHARE:
                found.append((model.name, header))
    return sorted(found, key=lambda pair: rank(target, pair[1]))


def rank(target: Header, draft: Header) -> tuple[Tier, tuple[float, ...]]:
    """Lower is better."""
    share = relative_size(draft, target)
    if record := trained.record_of(draft):
        gain = max(theory.speed_ups(record.acceptance, STEP_OVERHEAD + share, PASS_COSTS))
        head = Tier.STRONG_HEAD if gain > USUAL_GAIN else Tier.WEAK_HEAD
        return Tier.DISTILLED if record.kind == "distill" else head, (-gain,)
    kind = next(iter(draft.weight_types))
    if kind in FAST_TYPES:
        tier = Tier.LARGE if share > LARGE_SHARE else Tier.SMALL
    else:
        tier = Tier.UNQUANTISED if kind in FLOAT_TYPES else Tier.SLOW
    chats = [bool(file.metadata("tokenizer.chat_template")) for file in (target, draft)]
    doublings = round(abs(math.log2(share / BEST_SHARE)))
    return tier, (chats[0] != chats[1], doublings, (*FAST_TYPES, kind).index(kind), draft.size)


def best(target: Header, methods: Collection[str] = OF_A_DRAFT) -> tuple[str, Header] | None:
    """Its name and its file, which the caller closes."""
    for name, header in candidates(target):
        with suppress(EdgespecError, OSError):  # opening raises for one that llama.cpp cannot run
            if draft_kinds.method_of(header) in methods and not why_not(target, header):
                return name, draft_kinds.open_draft(header.path)
    return None


def to_pull(target: Header) -> str | None:
    """The catalog's draft for the target's family, if that is small enough to pay."""
    entries, families = catalog.read_catalog()
    name = f"{target.metadata('general.name')} {target.path.name}".lower()
    # Where two families share a vocabulary, as a model and its variant for code do, the name tells them apart.
    for _, family in sorted(families.items(), key=lambda item: -sum(word in name for word in item[0].split("-"))):
        related = (
            family.architecture == target.architecture and abs(family.vocab_size - target.vocab_size) <= MAX_PADDING
        )
        if related and family.draft and entries[family.draft].rough_size <= LARGEST_SHARE * size_read(target):
            return family.draft
    return None


def advice(target: Header) -> str:
    if found := best(target):
        found[1].close()
        return f"On this machine, {found[0]} fits."
    if name := to_pull(target):
        return f"`edgespec pull {name}` fetches one that is made for its family."
    return "Use a small model of the same family."


def why_not(target: Header, draft: Header) -> str | None:
    if reason := draft_kinds.mismatch(target, draft):
        return reason
    return (difference := first_difference(target, draft)) and f"the vocabularies differ: {difference}"


def open_checked(target: Header, path: Path) -> Header:
    draft = draft_kinds.open_draft(path)
    if reason := why_not(target, draft):
        draft.close()
        raise EdgespecError(f"{path} cannot draft for {target.path}: {reason}. {advice(target)}")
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
    if name := to_pull(target):
        notify(f"No draft model on this machine fits. With one, replies come faster: edgespec pull {name}")
    return None
