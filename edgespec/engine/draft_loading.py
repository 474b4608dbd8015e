"""Loads a draft of any kind, and the target's own MTP layer, as drafters."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NamedTuple

from edgespec.drafters.base import Drafter
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.kangaroo import Kangaroo
from edgespec.drafters.layer import LayerDrafter
from edgespec.drafters.medusa import Medusa
from edgespec.llama.context import LlamaModel
from edgespec.llama.header import Header
from edgespec.llama.heads import EagleHead, LayerHead, MtpHead
from edgespec.llama.medusa import MedusaHeads
from edgespec.llama.placement import Placement
from edgespec.store.draft_kinds import depth_of, method_of


class Loaded(NamedTuple):
    drafter: Drafter
    runs_on: LlamaModel | LayerHead | MedusaHeads


def load_draft(
    file: Header,
    placement: Placement,
    target_file: Header,
    target: LlamaModel,
    resources: ExitStack,
    progress: Callable[[float], None],
) -> Loaded:
    method, size = method_of(file), file.size / target.size
    if method == "eagle":
        head = resources.enter_context(closing(EagleHead(file, target, placement)))
        return Loaded(LayerDrafter(method, head, target, size), head)
    if method == "medusa":
        heads = resources.enter_context(closing(MedusaHeads(file, target_file, placement)))
        return Loaded(Medusa(heads, target, size), heads)
    model = resources.enter_context(closing(LlamaModel(file, placement, progress)))
    return Loaded((Kangaroo if method == "kangaroo" else DraftModel)(model, target.vocab_size, size), model)


def load_mtp(file: Header, placement: Placement, target: LlamaModel, resources: ExitStack) -> Loaded:
    head = resources.enter_context(closing(MtpHead(file, target, placement)))
    size = min(0.2, 3 / depth_of(file))  # a layer, and a share of the output matrix
    return Loaded(LayerDrafter("mtp", head, target, size), head)
