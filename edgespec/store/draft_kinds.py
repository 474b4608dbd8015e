"""What kind of draft a file is, and what that kind needs of its target."""

from pathlib import Path

from edgespec.drafters.registry import method_for
from edgespec.llama.files import architectures
from edgespec.llama.files.header import Header
from edgespec.llama.heads.head_formats import (
    ASSISTANT,
    DFLASH,
    EAGLE,
    MEDUSA,
    block_format,
    head_sizes,
    is_head,
    is_mtp_file,
    kv_heads,
)
from edgespec.llama.heads.trace import LAST_STATE
from edgespec.llama.tokens.vocabulary_match import first_difference
from edgespec.store.model_files import open_model, read_header
from edgespec.store.trained import fingerprint, name_of, record_of


def method_of(draft: Header) -> str:
    """Its name in --spec."""
    record = record_of(draft)
    return "nextn" if is_mtp_file(draft) else method_for(draft.architecture, record.kind if record else None)


def open_draft(path: Path) -> Header:
    """Checked by llama.cpp, if it is to run there. The caller closes it."""
    header = read_header(path)
    return header if header.architecture == MEDUSA else open_model(path, may_be_head=True)


def depth_of(target: Header) -> int:
    return target.count("block_count") - target.count("nextn_predict_layers")


def can_run_mtp(file: Header) -> bool:
    """Whether llama.cpp has a graph for its layers for MTP, and the file has all that this graph insists on."""
    layers = range(depth_of(file), file.count("block_count"))
    known = architectures.WITH_MTP if len(layers) == 1 else architectures.WITH_SEVERAL_MTP_LAYERS
    needed = (*architectures.IN_EVERY_MTP_LAYER, *architectures.IN_MTP_LAYER.get(file.architecture or "", ()))
    has_weights = all(f"blk.{layer}.{name}.weight" in file.tensors for layer in layers for name in needed)
    return bool(layers) and file.architecture in known and has_weights


def has_mtp(target: Header) -> bool:
    return can_run_mtp(target) and not is_mtp_file(target)


def taps_of(draft: Header) -> tuple[int, ...]:
    """The target's layers whose inputs it reads, as its file numbers them. A model reads none."""
    if draft.architecture == ASSISTANT or is_mtp_file(draft):
        return (LAST_STATE,)
    return tuple(draft.integers("target_layers")) if is_head(draft) else ()


def taps_for(target: Header, draft: Header) -> tuple[int, ...]:
    """The same, as llama/heads/trace.py numbers them. Only DFlash reads the last layer's output before its norm."""
    after_last = depth_of(target) if draft.architecture == DFLASH else LAST_STATE
    return tuple(after_last if tap == depth_of(target) else tap for tap in taps_of(draft))


def block_guesses(draft: Header) -> int:
    """How many positions one pass of a block head guesses; 0 for any other draft."""
    return block_format(draft).guesses if draft.architecture == DFLASH else 0


def uses_mtp(target: Header, draft: Header | None) -> bool:
    """A target's states serve one head."""
    return has_mtp(target) and not (draft and is_head(draft))


def why_no_states(target: Header) -> str | None:
    if target.architecture in architectures.WITH_LAYER_INPUTS:
        return None
    return f"llama.cpp does not show the hidden states of {target.architecture} models"


def why_not(target: Header, draft: Header, needs_same_tokens: bool = False) -> str | None:
    if reason := mismatch(target, draft):
        return reason
    if method_of(draft) == "draft" and not needs_same_tokens:
        return None
    return (difference := first_difference(target, draft)) and f"the vocabularies differ: {difference}"


def mismatch(target: Header, draft: Header) -> str | None:
    """Why a trained file or a head cannot serve this target. Vocabularies are compared elsewhere."""
    if (record := record_of(draft)) and record.target_fingerprint != fingerprint(target):
        namesake = "another model of the name " * (record.target_name == name_of(target))
        return f"it was trained for {namesake}{record.target_name}, and this is {name_of(target)}"
    if draft.architecture == ASSISTANT:
        return assistant_mismatch(target, draft)
    if is_mtp_file(draft):
        return mtp_mismatch(target, draft)
    return tapping_mismatch(target, draft) if is_head(draft) else None


def width_mismatch(target: Header, width: int) -> str | None:
    own = target.count("embedding_length")
    return None if width == own else f"it reads hidden states of width {width}, and the target's have {own}"


def tapping_mismatch(target: Header, draft: Header) -> str | None:
    """Of a head that reads some of the target's layers."""
    is_block, taps = draft.architecture == DFLASH, taps_of(draft)
    width = draft.count("embedding_length" if is_block else "target_hidden_size")
    if reason := why_no_states(target) or width_mismatch(target, width):
        return reason
    showing_more = architectures.WITH_LAST_OUTPUT if is_block else architectures.WITH_LAST_STATE
    shown = depth_of(target) + (target.architecture in showing_more)
    count = len(taps) if is_block else 3 if draft.architecture == EAGLE else 1
    # With deepstack, the first layer's input is a view of wider rows, and llama.cpp aborts when it copies that.
    first = int(bool(target.count("n_deepstack_layers")) or max(target.integers("deepstack_mapping"), default=-1) >= 0)
    if len(taps) != count or not all(first <= tap < shown for tap in taps):
        return f"it reads the layers {list(taps)}, and the target shows {first} to {shown - 1}"
    if draft.architecture != MEDUSA and not {"token_embd.weight", "output.weight"} <= set(draft.tensors):
        shapes = [(file.count("embedding_length"), file.vocab_size) for file in (target, draft)]
        if shapes[0] != shapes[1]:
            return "it borrows the target's embeddings or output matrix, which have another shape"
    return None


def mtp_mismatch(target: Header, draft: Header) -> str | None:
    if not can_run_mtp(draft):
        layers = draft.count("nextn_predict_layers")
        return f"llama.cpp cannot run {layers} layers of this kind for MTP in a {draft.architecture} model"
    if target.architecture != draft.architecture:
        return f"it is part of a {draft.architecture} model, and the target is a {target.architecture} one"
    if reason := width_mismatch(target, draft.count("embedding_length")):
        return reason
    if depth_of(draft) != depth_of(target):
        return f"it is part of a model of {depth_of(draft)} layers, and the target has {depth_of(target)}"
    return None


def assistant_mismatch(target: Header, draft: Header) -> str | None:
    """Its layers with a window attend to the cells of the target's last layer but one, and the others to the last's."""
    if target.architecture != "gemma4":
        return f"it is an assistant of a gemma4 model, and the target is a {target.architecture} one"
    if reason := width_mismatch(target, draft.count("embedding_length_out")):
        return reason

    def cells(file: Header) -> list[tuple[bool, int, tuple[int, int]]]:
        layers = zip(file.integers("attention.sliding_window_pattern"), kv_heads(file), strict=False)
        return [(bool(window), heads, head_sizes(file, "_swa" * bool(window))) for window, heads in layers]

    shared = cells(target)[-2:]
    if [has_window for has_window, _, _ in shared] != [True, False] or not set(cells(draft)) <= set(shared):
        return "it reads the keys and values of the target's last two layers, which have another shape"
    return None
