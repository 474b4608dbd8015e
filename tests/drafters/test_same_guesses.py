"""Each kind of published head gives the guesses that llama-server makes from the same files."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from tiny_heads import write_pair
from tiny_models import TOKENS

from scripts import head_guesses

pytestmark = [pytest.mark.extended, pytest.mark.peer]
PROMPT = np.random.default_rng(0).integers(5, len(TOKENS), 70).tolist()
WINDOW = {"attention.sliding_window": 24, "attention.sliding_window_pattern": [True, False]}
SOME = list(range(300, 44, -2))
# The head's variant, the target's family, the guesses of a round, the first that is compared, and the head's options.
CASES = {
    "dflash": ("dflash", "qwen3", 7, 0, {}),
    "dflash, the short block of 16": ("dflash", "llama3", 7, 0, {"block": 16}),
    "dflash, the rest of 16": ("dflash", "llama3", 15, 7, {"block": 16}),
    "dflash, causal with a window": ("dflash", "qwen3", 7, 0, {"metadata": WINDOW | {"attention.causal": True}}),
    "dflash for a hybrid": ("dflash", "qwen35", 7, 0, {"metadata": {"rope.dimension_sections": [32, 0, 0, 0]}}),
    "dspark": ("dspark", "qwen3", 7, 0, {"block": 7}),
    "dspark, a short vocabulary": (
        "dspark",
        "qwen3",
        7,
        0,
        {"vocabulary": SOME, "metadata": {"sample_from_anchor": False}},
    ),
    "dflash2": ("dflash2", "qwen3", 7, 0, {}),
    "lilicorr": ("lilicorr", "qwen3", 7, 0, {}),
    "eagle": ("eagle", "qwen3", 3, 0, {}),
    "nextn": ("nextn", "mellum", 3, 0, {}),
    "nextn for a hybrid": ("nextn", "qwen35", 3, 0, {}),
    "nextn with three layers": ("nextn", "mimo2", 3, 0, {"layers": 5}),
    "dflash that reads the last layer's output": ("dflash", "mimo2", 7, 0, {"taps": (1, 2)}),
    "assistant": ("assistant", "gemma4", 4, 0, {}),
    "assistant for experts": ("assistant", "gemma4moe", 4, 0, {"kv_heads": (2, 1)}),
}


@pytest.mark.parametrize(("variant", "family", "length", "first", "options"), CASES.values(), ids=CASES)
def test_the_guesses_are_llama_servers(tmp_path, variant, family, length, first, options):
    """With F32 weights, two programs round so nearly alike that hardly any tie turns.

    Our attention rounds otherwise. That can turn a tie among a lattice's candidates, which changes all its scores.
    """
    pair = write_pair(tmp_path, variant, family, kind=Kind.F32, **options)
    rounds = head_guesses.rounds_of_server(*pair, PROMPT, length, 40)
    assert len({round.guesses for round in rounds}) > 10
    for kernels in ("auto", "stock"):
        same, near_ties, different = head_guesses.compare(*pair, rounds, kernels, 0.98, first)
        print(f"{kernels}: {same} the same, {near_ties} near ties, {different} differ")
        allowed = 0.05 * same if kernels == "auto" and variant in ("dflash2", "lilicorr") else 0
        assert different <= allowed and same > 80 and near_ties <= 0.02 * same
