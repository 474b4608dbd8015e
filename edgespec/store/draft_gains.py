"""A rough guess at what a draft gains, before it has run. It only ranks files; the planner then measures."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgespec.llama.files.header import Header
from edgespec.llama.tokens import vocabulary_match
from edgespec.planner import theory
from edgespec.store.outlines import Outline, outline_of

# Acceptance is SmolLM2-135M's for its own family, and rises slowly with each doubling of the parameters.
USUAL_ACCEPTANCE, USUAL_PARAMETERS, PER_DOUBLING, MOST_DOUBLINGS = 0.74, 135e6, 0.03, 2
OTHER_VOCABULARY = 0.07  # of acceptance is lost
OTHER_TRAINING = 0.05  # is lost where only one of the two is a chat model
PUBLISHED_HEAD = 0.8  # acceptance, as their makers report it
# In passes of the target. A small model runs further from the bandwidth than its target does.
STEP_OVERHEAD, SMALL_MODEL_COST, PASS_COSTS = 0.03, 1.2, (1.0, 1.03, 1.06, 1.1, 1.2)
SLOW_TYPE_COST = 2.5
# Those that our kernels run.
FAST_TYPES = frozenset(
    ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4")
) | {"f16", "bf16", "f32"}


def expected_gain(target: Header, draft: Header) -> float:
    """The speed-up over plain decoding."""
    return gains_if(outline_of(target), [outline_of(draft)], vocabulary_match.is_shared(target, draft))[0]


def gains_if(target: Outline, drafts: Sequence[Outline], shares_vocabulary: bool) -> list[float]:
    def acceptance(draft: Outline) -> float:
        if draft.record:
            return draft.record.acceptance
        if draft.is_head:
            return PUBLISHED_HEAD
        lost = OTHER_TRAINING * (target.is_chat_model != draft.is_chat_model)
        return acceptance_of(draft.parameters, shares_vocabulary) - lost

    sizes = [draft.sizes_read[0] * (1 if draft.main_type in FAST_TYPES else SLOW_TYPE_COST) for draft in drafts]
    return gains_of(target, list(map(acceptance, drafts)), sizes)


@functools.lru_cache(4096)
def acceptance_of(parameters: float, shares_vocabulary: bool) -> float:
    doublings = min(max(math.log2(parameters / USUAL_PARAMETERS), -MOST_DOUBLINGS), MOST_DOUBLINGS)
    return USUAL_ACCEPTANCE + PER_DOUBLING * doublings - OTHER_VOCABULARY * (not shares_vocabulary)


def gains_of(target: Outline, acceptances: Sequence[float], sizes: Sequence[float]) -> list[float]:
    """Of drafts whose steps read these numbers of bytes. They go as arrays, since a store has many pairs of models."""
    step = target.sizes_read[0]
    costs = [cost * size / step for cost, size in zip(PASS_COSTS, target.sizes_read, strict=True)]  # experts wake
    chances: Any = np.array(acceptances)
    step_costs: Any = STEP_OVERHEAD + SMALL_MODEL_COST * np.array(sizes) / step
    gains: list[float] = np.max(theory.speed_ups(chances, step_costs, costs)[1:], axis=0).tolist()
    return gains
