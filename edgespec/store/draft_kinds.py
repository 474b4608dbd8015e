"""What kind of draft a file is, and what that kind needs of its target."""

from pathlib import Path

from edgespec.drafters.registry import HEADS, method_for
from edgespec.llama import architectures
from edgespec.llama.header import Header
from edgespec.llama.model_file import EAGLE, MEDUSA, ModelFile
from edgespec.store.trained import fingerprint, name_of, record_of


def method_of(draft: Header) -> str:
    """Its name in --spec."""
    record = record_of(draft)
    return method_for(draft.architecture, record.kind if record else None)


def open_draft(path: Path) -> Header:
    """Checked by llama.cpp, if it is to run there. The caller closes it."""
    header = Header(path)
    return header if header.architecture == MEDUSA else ModelFile(path, may_be_head=True)


def depth_of(target: Header) -> int:
    return target.count("block_count") - target.count("nextn_predict_layers")


def has_mtp(target: Header) -> bool:
    has_weights = any(name.startswith(f"blk.{depth_of(target)}.nextn.") for name in target.tensors)
    return has_weights and target.architecture in architectures.WITH_MTP


def taps_of(draft: Header) -> tuple[int, ...]:
    """The target's layers whose inputs it reads."""
    return tuple(draft.integers("target_layers")) if draft.architecture in HEADS else ()


def uses_mtp(target: Header, draft: Header | None) -> bool:
    """A target's states serve one head."""
    return has_mtp(target) and not (draft and taps_of(draft))


def why_no_states(target: Header) -> str | None:
    if target.architecture in architectures.WITH_LAYER_INPUTS:
        return None
    return f"llama.cpp does not show the hidden states of {target.architecture} models"


def mismatch(target: Header, draft: Header) -> str | None:
    """Why a trained file or a head cannot serve this target. Vocabularies are compared elsewhere."""
    if (record := record_of(draft)) and record.target_fingerprint != fingerprint(target):
        namesake = "another model of the name " * (record.target_name == name_of(target))
        return f"it was trained for {namesake}{record.target_name}, and this is {name_of(target)}"
    if draft.architecture not in HEADS:
        return None
    if reason := why_no_states(target):
        return reason
    width, taps = target.count("embedding_length"), taps_of(draft)
    if draft.count("target_hidden_size") != width:
        return f"it reads hidden states of width {draft.count('target_hidden_size')}, and the target's have {width}"
    shown = depth_of(target) + (target.architecture in architectures.WITH_LAST_STATE)
    if len(taps) != (3 if draft.architecture == EAGLE else 1) or not all(0 <= tap < shown for tap in taps):
        return f"it reads the layers {list(taps)}, and the target shows 0 to {shown - 1}"
    if draft.architecture == EAGLE and not {"token_embd.weight", "output.weight"} <= set(draft.tensors):
        shapes = [(file.count("embedding_length"), file.vocab_size) for file in (target, draft)]
        if shapes[0] != shapes[1] or ("d2t" in draft.tensors and "output.weight" not in draft.tensors):
            return "it borrows the target's embeddings or output matrix, which have another shape"
    return None
