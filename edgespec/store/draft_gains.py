"""A rough guess at what a draft gains, before it has run. It only ranks files; the planner then measures."""

import math
from dataclasses import dataclass
from pathlib import Path

from edgespec.llama.files.experts import size_read
from edgespec.llama.files.header import Header
from edgespec.llama.heads.head_formats import is_head
from edgespec.llama.tokens import vocabulary_match
from edgespec.planner import theory
from edgespec.store import trained

# Acceptance is SmolLM2-135M's for its own family, and rises slowly with each doubling of the parameters.
USUAL_ACCEPTANCE, USUAL_PARAMETERS, PER_DOUBLING, MOST_DOUBLINGS = 0.74, 135e6, 0.03, 2
OTHER_VOCABULARY, OTHER_TRAINING = (
    0.07,
    0.05,
)  # lost; the second where only one of the two is a chat model
PUBLISHED_HEAD = 0.8  # acceptance, as their makers report it
# In passes of the target. A small model runs further from the bandwidth than its target does.
STEP_OVERHEAD, SMALL_MODEL_COST, PASS_COSTS = 0.03, 1.2, (1.0, 1.03, 1.06, 1.1, 1.2)
SLOW_TYPE_COST = 2.5
# Those that our kernels run.
FAST_TYPES = frozenset(
    ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4")
) | {"f16", "bf16", "f32"}


@dataclass(frozen=True)
class Outline:
    """What ranks a file as a draft. Unlike a Header, it is small enough to keep for every file of a large store."""

    path: Path
    size: int
    size_read: float
    parameters: int
    vocab_size: int
    is_fast: bool  # our kernels run its main type
    is_chat_model: bool
    is_distilled: bool  # and so better than the model that it came from
    acceptance: float | None  # where it was measured, or is reported


def outline_of(file: Header) -> Outline:
    record = trained.record_of(file)
    return Outline(
        file.path,
        file.size,
        size_read(file),
        file.parameters,
        file.vocab_size,
        is_fast=next(iter(file.weight_types)) in FAST_TYPES,
        is_chat_model=is_chat_model(file),
        is_distilled=bool(record and record.kind == "distill"),
        acceptance=record.acceptance if record else PUBLISHED_HEAD if is_head(file) else None,
    )


def expected_gain(target: Header, draft: Header) -> float:
    """The speed-up over plain decoding."""
    return gain_if(target, outline_of(draft), vocabulary_match.is_shared(target, draft))


def gain_if(target: Header, draft: Outline, shares_vocabulary: bool) -> float:
    share = draft.size_read / size_read(target) * (1 if draft.is_fast else SLOW_TYPE_COST)
    if draft.acceptance is not None:
        return gain_of(target, draft.acceptance, share)
    acceptance = acceptance_of(draft.parameters, shares_vocabulary)
    return gain_of(target, acceptance - OTHER_TRAINING * (is_chat_model(target) != draft.is_chat_model), share)


def acceptance_of(parameters: float, shares_vocabulary: bool) -> float:
    doublings = min(max(math.log2(parameters / USUAL_PARAMETERS), -MOST_DOUBLINGS), MOST_DOUBLINGS)
    return USUAL_ACCEPTANCE + PER_DOUBLING * doublings - OTHER_VOCABULARY * (not shares_vocabulary)


def gain_of(target: Header, acceptance: float, share: float) -> float:
    """`share` is what a step of the draft reads, of what the target's does. A wider pass may wake more experts."""
    costs = [cost * size_read(target, width) / size_read(target) for width, cost in enumerate(PASS_COSTS, 1)]
    return max(theory.speed_ups(acceptance, STEP_OVERHEAD + SMALL_MODEL_COST * share, costs)[1:])


def is_chat_model(model: Header) -> bool:
    return bool(model.metadata("tokenizer.chat_template"))
