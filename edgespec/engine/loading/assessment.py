"""How a model would run on this machine, as far as its file shows. No weights are loaded."""

from contextlib import closing
from dataclasses import dataclass

from edgespec.engine.loading.memory_plan import MemoryPlanner
from edgespec.engine.loading.spec import ModelSpec
from edgespec.kernels.loader import Kernels
from edgespec.llama import runtime
from edgespec.llama.cache.traits import is_recurrent
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.files.verdicts import REMARKS, Verdict, verdict_on
from edgespec.llama.placement import Placement
from edgespec.store.model_files import open_model

STATE_MULTIPLE = 16  # of a recurrent layer's sizes, as in kernels/src/compute/recurrence.h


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
        if remark := REMARKS.get(file.architecture or ""):
            notices.append(remark)
        return Assessment(
            memory=plan.needs.total,
            context_size=plan.target.context_size,
            states=plan.states_in_words(),
            kernels=kernels_in_words(plan.target),
            verdict=verdict_as_placed(file, plan.target),
            notices=notices,
        )


def kernels_in_words(placement: Placement) -> str:
    if placement.kernels and not placement.mapped:
        return placement.kernels.chosen_set()
    return "llama.cpp's own" if isinstance(found := runtime.start(), Kernels) else f"llama.cpp's own: {found}"


def verdict_as_placed(file: ModelFile, placement: Placement) -> Verdict:
    """No type of weights, and no size of attention's heads, changes what was measured of an architecture."""
    measured = verdict_on(file.architecture)
    if placement.offloaded_layers:
        cause = "some layers run on a GPU"
    elif not placement.kernels or placement.mapped:
        cause = "it runs on llama.cpp's own kernels, where speculation also gains little"
    elif measured.has_guarantee and is_recurrent(file.skeleton) and any(n % STATE_MULTIPLE for n in state_sizes(file)):
        cause = f"llama.cpp runs its recurrent layers, whose sizes are not all multiples of {STATE_MULTIPLE}"
    else:
        return measured
    return Verdict(has_guarantee=False, shares_passes=False, cause=cause)


def state_sizes(file: ModelFile) -> list[int]:
    """The channels and heads that kernels/src/ggml/states.cpp looks at. A size that the model lacks is 0."""
    inner, heads = file.count("ssm.inner_size"), file.count("ssm.time_step_rank")
    sizes = [inner, file.count("kda.head_dim"), file.count("wkv.head_size")]
    if file.count("shortconv.l_cache"):
        sizes.append(file.count("embedding_length"))
    if heads and file.count("ssm.group_count"):  # the first Mamba has no heads, and takes a state of any size
        sizes += [file.count("ssm.state_size"), inner // heads]
    return sizes
