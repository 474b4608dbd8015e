"""Files with the shapes of published models and random weights. They show what a pass costs, and nothing of guessing.

Their weights are Q4_K, with Q6_K for the tied embeddings and for every other layer's ffn_down, much as in Q4_K_M.
"""

import itertools
import string
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gguf import GGMLQuantizationType as Kind

from scripts.llama_source import source_folder
from scripts.standins import families
from scripts.standins.families import Family, with_experts, with_mtp
from scripts.standins.layers import Heads, Scan
from scripts.standins.writer import NO_WORDS, write_family

MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = "models/templates/Qwen3.5-4B.jinja"  # in llama.cpp's source. It drops the reasoning of earlier turns


class StandIn(NamedTuple):
    family: Family
    vocab_size: int


def attention_at(depth: int, *places: int) -> str:
    return "".join("A" if index in places else "R" for index in range(depth))


QWEN_SMALL = families.qwen35("RRRA" * 6, 1024, 3584, Heads(8, 2, 256), Scan(16, 16, 128, 128))
QWEN_4B = families.qwen35("RRRA" * 8, 2560, 9216, Heads(16, 4, 256), Scan(32, 16, 128, 128))
QWEN_SPARSE = with_experts(families.qwen35("RRRA" * 3, 2048, 512, Heads(16, 2, 256), Scan(32, 16, 128, 128)), 256, 8)
LFM2 = families.lfm2(attention_at(16, 2, 5, 8, 10, 12, 14), 2048, 8192, Heads(32, 8, 64))
GRANITE = families.granite_hybrid(attention_at(40, 5, 15, 25, 35), 1536, 4096, Heads(12, 4, 128), Scan(48, 1, 64, 128))
STAND_INS = {
    "qwen3.5-0.8b": StandIn(QWEN_SMALL, 248_320),
    "qwen3.5-0.8b-mtp": StandIn(with_mtp(QWEN_SMALL), 248_320),
    "qwen3.5-4b": StandIn(QWEN_4B, 248_320),
    "qwen3.5-4b-mtp": StandIn(with_mtp(QWEN_4B), 248_320),
    "qwen3.5-35b-a3b-cut": StandIn(QWEN_SPARSE, 248_320),
    "lfm2-1.2b": StandIn(LFM2, 65_536),
    "granite4-h-1b": StandIn(GRANITE, 100_352),
    "qwen3-0.6b": StandIn(families.qwen3(28, 1024, 3072, Heads(16, 8, 128)), 151_936),
    "qwen3-4b": StandIn(families.qwen3(36, 2560, 9728, Heads(32, 8, 128)), 151_936),
    "llama3.2-1b": StandIn(families.llama(16, 2048, 8192, Heads(32, 8, 64)), 128_256),
    "granite4-1b": StandIn(families.granite(40, 2048, 4096, Heads(16, 4, 128)), 100_352),
}
# Each hybrid's dense twin is its maker's model of that size. LFM2 has none, and Llama has its width, depth and heads.
TWINS = {
    "qwen3.5-0.8b": "qwen3-0.6b",
    "lfm2-1.2b": "llama3.2-1b",
    "granite4-h-1b": "granite4-1b",
    "qwen3.5-4b": "qwen3-4b",
}


def vocabulary(size: int) -> list[str]:
    """Single characters, then all runs of letters, the short ones first."""
    characters = "▁" + string.ascii_uppercase + string.digits + string.punctuation
    runs = (run for length in itertools.count(1) for run in itertools.product(string.ascii_lowercase, repeat=length))
    words = (space + "".join(run) for run in runs for space in ("", "▁"))
    return list(itertools.islice(itertools.chain(NO_WORDS, MARKS, characters, words), size))


def write_stand_in(path: Path, name: str) -> None:
    family, vocab_size = STAND_INS[name]
    finer = [f"blk.{index}.ffn_down{end}.weight" for index in range(0, family.depth, 2) for end in ("", "_exps")]
    write_family(
        path,
        replace(family, kinds=dict.fromkeys(["token_embd.weight", *finer], Kind.Q6_K)),
        kind=Kind.Q4_K,
        pooled=True,
        tokens=vocabulary(vocab_size),
        added=MARKS,
        add_bos=False,
        template=(source_folder() / TEMPLATE).read_text("utf-8"),
        context=32_768,
        name=f"{name} stand-in",
    )
