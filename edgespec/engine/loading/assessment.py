"""How a model would run on this machine, as far as its file shows. No weights are loaded."""

from contextlib import closing
from dataclasses import dataclass

from edgespec.engine.loading.memory_plan import MemoryPlanner
from edgespec.engine.loading.spec import ModelSpec
from edgespec.llama import runtime
from edgespec.llama.cache.traits import traits_of
from edgespec.store.draft_gains import FAST_TYPES
from edgespec.store.model_files import open_model


@dataclass(frozen=True)
class Assessment:
    memory: int  # bytes
    context_size: int
    kernels: str  # in words
    obstacles: list[str]  # to the same text with and without speculation. A reply's statistics say whether that held
    notices: list[str]  # that loading would give


def assess(spec: ModelSpec) -> Assessment:
    """Of its target alone, without workers. Raises EdgespecError if that cannot run here."""
    notices: list[str] = []
    with closing(open_model(spec.target)) as file:
        plan = MemoryPlanner(file, spec.loading).plan(None, notices.append)
        kernels, slow = plan.target.kernels, [kind for kind in file.weight_types if kind not in FAST_TYPES]
        obstacles = {
            "it runs on llama.cpp's own kernels, where speculation also gains little": slow or not kernels,
            "it has recurrent layers, so its drafts are short chains": not traits_of(file.skeleton).can_fork,
            "some layers run on a GPU": plan.target.offloaded_layers,
        }
    rest = f", and llama.cpp's own for {', '.join(slow)}" * bool(slow)
    return Assessment(
        memory=plan.needs.total,
        context_size=plan.target.context_size,
        kernels=kernels.chosen_set() + rest if kernels else f"llama.cpp's own: {runtime.start()}",
        obstacles=[obstacle for obstacle, holds in obstacles.items() if holds],
        notices=notices,
    )
