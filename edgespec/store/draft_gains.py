"""A rough guess at what a draft gains, before it has run. It only ranks files; the planner then measures."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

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
LEAST_BYTES = 0.55  # that a weight counts for. A smaller type spends in unpacking what it saves in reading
Floats = NDArray[np.float64]


class Prospects:
    """Of some drafts, as arrays with a place for each, since a store has many pairs of models."""

    def __init__(self, drafts: Sequence[Outline]) -> None:
        costs = (draft.sizes_read[0] * max(1, LEAST_BYTES * draft.parameters / draft.size) for draft in drafts)
        self._sizes = np.fromiter(costs, np.float64)
        self._acceptances = {
            case: np.array([acceptance_for(draft, *case) for draft in drafts])
            for case in itertools.product((True, False), repeat=2)
        }

    def gains(self, target: Outline, shares_vocabulary: bool) -> Floats:
        return gains_of(target, self._acceptances[target.is_chat_model, shares_vocabulary], self._sizes)


def expected_gain(target: Header, draft: Header) -> float:
    """The speed-up over plain decoding."""
    return float(Prospects([outline_of(draft)]).gains(outline_of(target), vocabulary_match.is_shared(target, draft))[0])


def acceptance_for(draft: Outline, target_is_chat_model: bool, shares_vocabulary: bool) -> float:
    if draft.record:
        return draft.record.acceptance
    if draft.is_head:
        return PUBLISHED_HEAD
    lost = OTHER_TRAINING * (target_is_chat_model != draft.is_chat_model)
    return acceptance_of(draft.parameters, shares_vocabulary) - lost


def acceptance_of(parameters: float, shares_vocabulary: bool) -> float:
    doublings = min(max(math.log2(max(parameters, 1) / USUAL_PARAMETERS), -MOST_DOUBLINGS), MOST_DOUBLINGS)
    return USUAL_ACCEPTANCE + PER_DOUBLING * doublings - OTHER_VOCABULARY * (not shares_vocabulary)


def gains_of(target: Outline, acceptances: ArrayLike, sizes: ArrayLike) -> Floats:
    """Of drafts whose steps read these numbers of bytes. A wider pass of the target may wake more experts."""
    step = target.sizes_read[0]
    costs = [cost * size / step for cost, size in zip(PASS_COSTS, target.sizes_read, strict=True)]
    chances: Any = np.asarray(acceptances)  # the theory's arithmetic holds for arrays too
    step_costs: Any = STEP_OVERHEAD + SMALL_MODEL_COST * np.asarray(sizes) / step
    return np.asarray(np.max(theory.speed_ups(chances, step_costs, costs)[1:], axis=0))
