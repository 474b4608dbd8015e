"""Tells a head's file from a model's, and finds the flaws in one that llama.cpp would meet only with an abort."""

from enum import Enum
from typing import NamedTuple

import numpy as np

from edgespec.llama.files.header import Header
from edgespec.model import MAX_OUTPUTS

EAGLE, MEDUSA, DFLASH, ASSISTANT = "eagle3", "edgespec-medusa", "dflash", "gemma4-assistant"  # architectures
USUAL_BLOCK = 16  # where a DFlash file names none
PAIR_WINDOW = 2048  # pairs of a text that EAGLE's layer or one for MTP sees, at most; see pairs.py
GUESSED_PAIRS = 96  # that it holds beyond those, at most


class BlockKind(Enum):
    """All have the architecture DFLASH."""

    DFLASH = "DFlash"
    DSPARK = "DSpark"
    DFLASH2 = "DFlash2"
    LILICORR = "LiliCorr"


class BlockFormat(NamedTuple):
    kind: BlockKind
    size: int  # tokens of the blocks that it was trained on
    first_guess: int = 1  # the first row of a block that predicts a token
    candidates: int = 0  # of each position in its lattice, if it has one

    @property
    def guesses(self) -> int:
        return self.size - self.first_guess


def is_mtp_file(file: Header) -> bool:
    """It has its model's architecture and metadata, but of the layers only those for multi-token prediction."""
    lacks_trunk = file.tensors and not any(name.startswith("blk.0.") for name in file.tensors)
    return bool(file.count("nextn_predict_layers") and lacks_trunk)


def must_load_mtp(file: Header) -> bool:
    """llama.cpp can leave out the weights of a layer for MTP, but not their scales, which NVFP4 files have."""
    layers = range(file.count("block_count") - file.count("nextn_predict_layers"), file.count("block_count"))
    scales = (name.split(".")[1] for name in file.tensors if name.endswith((".scale", ".input_scale")))
    return any(layer.isdecimal() and int(layer) in layers for layer in scales)


def is_head(file: Header) -> bool:
    return file.architecture in (EAGLE, MEDUSA, DFLASH, ASSISTANT) or is_mtp_file(file)


def cells_of_a_slot(file: Header, context_size: int) -> int:
    """In the KV cache of a head, or of a model's own layer for MTP."""
    reads_pairs = file.architecture not in (DFLASH, ASSISTANT)
    return min(context_size, PAIR_WINDOW) + GUESSED_PAIRS if reads_pairs else context_size


def block_format(file: Header) -> BlockFormat:
    size = file.count("block_size")
    if "markov_w1.weight" in file.tensors:
        return BlockFormat(BlockKind.DSPARK, size, int(file.setting("sample_from_anchor") not in (None, "true")))
    if "selector_hidden.weight" in file.tensors:
        return BlockFormat(BlockKind.DFLASH2, size, candidates=file.count("selector_top_k"))
    if file.metadata("lilicorr.hidden_size"):
        top_k = file.metadata("lilicorr.candidate_topk") or ""
        return BlockFormat(BlockKind.LILICORR, size, candidates=int(top_k) if top_k.isdecimal() else 0)
    return BlockFormat(BlockKind.DFLASH, size if file.setting("block_size") else USUAL_BLOCK)


def per_layer(file: Header, key: str) -> list[int]:
    """A setting that may be an array, or one number for all layers."""
    return file.integers(key) or [file.count(key)] * file.count("block_count")


def kv_heads(file: Header) -> list[int]:
    """Of each layer."""
    is_given = file.setting("attention.head_count_kv") or file.integers("attention.head_count_kv")
    return per_layer(file, "attention.head_count_kv" if is_given else "attention.head_count")


def head_sizes(file: Header, suffix: str = "") -> tuple[int, int]:
    """Of keys and of values. The suffix _swa asks for those of the layers with a sliding window."""
    usual = file.count("embedding_length") // max([1, *per_layer(file, "attention.head_count")])
    keys, values = (file.count(f"attention.{part}_length{suffix}") or usual for part in ("key", "value"))
    return keys, values


def flaw(file: Header) -> str | None:
    """Of a head that llama.cpp is to run."""
    if not file.tensors:
        return "it has no weights"
    if tokens := file.tensors.get("d2t"):
        if tokens.kind != "i64" or not tokens.size or "output.weight" not in file.tensors:
            return "its short vocabulary has the wrong type, or no output matrix"
        ids = file.data("d2t").view(np.int64)
        if not 0 <= ids.min() <= ids.max() < file.vocab_size:
            return "its short vocabulary names tokens that it does not have"
    if file.architecture == DFLASH:
        return block_flaw(file)
    if file.architecture == ASSISTANT:
        if file.count("nextn_predict_layers") != file.count("block_count"):
            return "not all its layers are marked as drafting ones"
        return attention_flaw(file, has_window=True)
    first = file.count("block_count") - file.count("nextn_predict_layers")
    if is_mtp_file(file) and f"blk.{first}.nextn.eh_proj.weight" not in file.tensors:
        return "it has neither a model's layers nor one for multi-token prediction"
    return None


def block_flaw(file: Header) -> str | None:
    form, mask = block_format(file), file.metadata("tokenizer.ggml.mask_token_id") or ""
    if form.guesses < 1 or (form.kind is BlockKind.LILICORR and form.size > MAX_OUTPUTS):
        return f"its blocks have {form.size} tokens"
    if not mask.isdecimal() or int(mask) >= file.vocab_size:
        return "it names no mask token"
    if not file.integers("target_layers"):
        return "it names no layers of its target"
    if file.count("hyper_connection.count") or file.setting("attention.kv_lora_rank"):
        return None  # its layers are DeepSeek's or Mistral's, and llama.cpp checks their settings as it loads them
    if "joint_proj.weight" in file.tensors:
        return "llama.cpp has no recurrent Markov head for layers of this kind"
    if len(set(head_sizes(file))) > 1:
        return "its keys and values differ in size"
    return attention_flaw(file, has_window=bool(file.count("attention.sliding_window")))


def attention_flaw(file: Header, has_window: bool) -> str | None:
    if has_window and not any(file.integers("attention.sliding_window_pattern")):
        return "none of its layers uses its sliding window"
    pairs = zip(per_layer(file, "attention.head_count"), kv_heads(file), strict=False)
    if any(not shared or heads % shared for heads, shared in pairs):
        return "its attention heads cannot share its keys evenly"
    return None
