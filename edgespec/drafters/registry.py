"""Every method of --spec: its name, the kind of file that it runs, and the function that makes its drafter.

This module imports no drafter until one is made, so the settings and the command line can read it at once.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any


class Weights(Enum):
    """Where a method's weights come from."""

    NONE = "none"  # its factory takes nothing, and returns a Drafter
    DRAFT_FILE = "the file of --draft"  # its factory takes a Source, and returns a Loaded; see source.py
    TARGET_FILE = "the target's own file"  # likewise


@dataclass(frozen=True)
class Method:
    factory: str  # "module:name", in this package
    weights: Weights = Weights.NONE
    architecture: str | None = None  # of the files that it takes
    trained_as: str | None = None  # or the kind that `edgespec train` recorded in them
    is_automatic: bool = True  # whether --spec auto uses it

    def load_factory(self) -> Callable[..., Any]:
        module, name = self.factory.split(":")
        factory: Callable[..., Any] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        return factory


# The most reliable first. In --spec, "draft" also stands for whichever of them the file of --draft is for.
METHODS = {
    "draft": Method("small_model:load", Weights.DRAFT_FILE),
    "eagle": Method("layer:load_eagle", Weights.DRAFT_FILE, architecture="eagle3"),
    "medusa": Method("medusa:load", Weights.DRAFT_FILE, architecture="edgespec-medusa"),
    "kangaroo": Method("kangaroo:load", Weights.DRAFT_FILE, trained_as="kangaroo"),
    "dflash": Method("block:load", Weights.DRAFT_FILE, architecture="dflash"),
    "assistant": Method("assistant:load", Weights.DRAFT_FILE, architecture="gemma4-assistant"),
    "nextn": Method("layer:load_nextn", Weights.DRAFT_FILE),  # its file has the architecture of its target
    "mtp": Method("layer:load_mtp", Weights.TARGET_FILE),
    "lookup": Method("lookup:Lookup"),
    "recycle": Method("recycle:Recycle"),
    "lookahead": Method("lookahead:Lookahead", is_automatic=False),  # it costs a CPU more than it brings
}
OF_A_DRAFT = tuple(name for name, method in METHODS.items() if method.weights is Weights.DRAFT_FILE)
FREE = tuple(name for name, method in METHODS.items() if method.weights is Weights.NONE)
WITHOUT_DRAFT = tuple(name for name in FREE if METHODS[name].is_automatic)


def method_for(architecture: str | None, trained_as: str | None) -> str:
    """The name of the method that runs a draft file."""
    for name, method in METHODS.items():
        if (architecture and method.architecture == architecture) or (trained_as and method.trained_as == trained_as):
            return name
    return "draft"
