"""What a method that has weights is given to load them, and what it returns."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from edgespec.drafters.base import Drafter
from edgespec.llama.context import LlamaModel
from edgespec.llama.files.header import Header
from edgespec.llama.placement import Placement
from edgespec.model import Model, SlotPool


@dataclass(frozen=True)
class Source:
    file: Header
    placement: Placement
    size: float  # of its weights, as a share of the target's
    target_file: Header
    target: LlamaModel
    resources: ExitStack  # which is closed with the engine
    progress: Callable[[float], None]
    pool_of: Callable[[Model], SlotPool]

    def load_model(self) -> LlamaModel:
        """For a file that is a whole language model."""
        model = LlamaModel(self.file, self.placement, self.progress, self.target.pool)
        return self.resources.enter_context(closing(model))


class Runner(Protocol):
    """A model or a head. These facts decide what its passes cost."""

    path: Path
    placement: Placement
    kernels: str


class Loaded(NamedTuple):
    drafter: Drafter
    runs_on: Runner
