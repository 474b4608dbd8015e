"""Tiny models with recurrent layers, whose states matter to their logits for tens of tokens."""

from scripts.standins import families
from scripts.standins.layers import Heads, Scan

SIZES = 256, 256, Heads(4, 2, 64)  # the width, the feed-forward network's, and attention's heads
DELTA_NET, MAMBA_2 = Scan(4, 2, 64, 64), Scan(8, 2, 64, 32)
QWEN = families.qwen35("RA" * 2, *SIZES, DELTA_NET)
SPARSE_QWEN = families.with_experts(families.qwen35("RA" * 2, 256, 64, SIZES[2], DELTA_NET), 4, 2)

HYBRIDS = {
    "qwen3.5": QWEN,
    "qwen3.5-moe": SPARSE_QWEN,
    "qwen3-next": families.qwen3_next(SPARSE_QWEN),
    "lfm2": families.lfm2("RAR", *SIZES),
    "granite4-h": families.granite_hybrid("RAR", *SIZES, MAMBA_2),
    "nemotron-h": families.nemotron_h("RFARF", *SIZES, Scan(8, 4, 48, 32)),
    "falcon-h1": families.falcon_h1(2, *SIZES, Scan(12, 1, 32, 64)),
    "mamba2": families.mamba2(2, 256, MAMBA_2),
    "mamba": families.mamba(2, 256, 16, 32),
}
HYBRIDS_WITH_MTP = {"qwen3.5-mtp": families.with_mtp(QWEN), "qwen3.5-moe-mtp": families.with_mtp(SPARSE_QWEN)}
