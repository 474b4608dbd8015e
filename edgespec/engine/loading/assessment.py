"""How a model would run on this machine, as far as its file shows. No weights are loaded."""

from contextlib import closing
from dataclasses import dataclass

from edgespec.engine.loading.memory_plan import MemoryPlanner
from edgespec.engine.loading.spec import ModelSpec
from edgespec.llama import runtime
from edgespec.llama.files.verdicts import REMARKS, Verdict, verdict_on
from edgespec.llama.placement import Placement
from edgespec.store.model_files import open_model


@dataclass(frozen=True)
class Assessment:
    memory: int  # bytes
    context_size: int
    states: str  # of recurrent layers, in words; empty if it has none
    kernels: str  # in words
    verdict: Verdict  # a reply's statistics say whether the guarantee held
    notices: list[str]  # that loading would give


def assess(spec: ModelSpec) -> Assessment:
    """Of its target alone, without workers. Raises EdgespecError if that cannot run here."""
    notices: list[str] = []
    with closing(open_model(spec.target)) as file:
        plan = MemoryPlanner(file, spec.loading).plan(None, notices.append)
        if remark := REMARKS.get(file.architecture):
            notices.append(remark)
        kernels = plan.target.kernels
        return Assessment(
            memory=plan.needs.total,
            context_size=plan.target.context_size,
            states=plan.states_in_words(),
            kernels=kernels.chosen_set() if kernels else f"llama.cpp's own: {runtime.start()}",
            verdict=verdict_as_placed(plan.target, verdict_on(file.architecture)),
            notices=notices,
        )


def verdict_as_placed(placement: Placement, measured: Verdict) -> Verdict:
    """No type of weights and no size of heads changes what was measured of an architecture."""
    if placement.offloaded_layers:
        cause = "some layers run on a GPU"
    elif not placement.kernels or placement.mapped:
        cause = "it runs on llama.cpp's own kernels, where speculation also gains little"
    else:
        return measured
    return Verdict(has_guarantee=False, shares_passes=False, cause=cause)
