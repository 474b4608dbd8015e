"""Holds one target's drafters and what has been learned about them, and picks a planner for each reply."""

import time
from collections.abc import Callable, Sequence

from edgespec.decoding.round import Planner
from edgespec.drafters.base import Drafter
from edgespec.drafters.custom import Custom
from edgespec.drafters.forced import Forced
from edgespec.drafters.lookahead import Lookahead
from edgespec.drafters.lookup import Lookup
from edgespec.drafters.prediction import Prediction
from edgespec.drafters.recycle import Recycle
from edgespec.engine.draft_loading import Loaded
from edgespec.errors import SettingsError
from edgespec.llama.context import LlamaModel
from edgespec.llama.heads import LayerHead
from edgespec.llama.medusa import MedusaHeads
from edgespec.machine import cpu
from edgespec.planner.adaptive import AutoPlanner
from edgespec.planner.allocator import Limits
from edgespec.planner.cost_cache import CostCache
from edgespec.planner.costs import MAX_WIDTH
from edgespec.planner.experience import TARGET, Experience
from edgespec.planner.fixed import ChainPlanner
from edgespec.settings import OF_A_DRAFT, WITHOUT_DRAFT, Speculation, check_draft
from edgespec.store.catalog import home


def cost_cache_of(model: LlamaModel | LayerHead | MedusaHeads) -> CostCache:
    file, placement = model.path.stat(), model.placement
    offload = placement.offloaded_layers, [device.description for device in placement.devices]
    settings = model.kernels, placement.threads, placement.cache_type, offload, placement.common_tokens, placement.taps
    identity = cpu.identity(), str(model.path.resolve()), file.st_size, file.st_mtime_ns, settings
    return CostCache(home() / "costs", identity)


class Speculator:
    def __init__(
        self, target: LlamaModel, loaded: Sequence[Loaded], is_end: Callable[[int], bool], notify: Callable[[str], None]
    ) -> None:
        self._target, self._is_end, self._notify = target, is_end, notify
        self._told_off = False
        drafters = [*(one.drafter for one in loaded), Lookup(), Recycle(), Lookahead()]  # the most reliable first
        self._caches = {TARGET: cost_cache_of(target)} | {
            one.drafter.name: cost_cache_of(one.runs_on) for one in loaded
        }
        self.drafters = {drafter.name: drafter for drafter in drafters}
        self.experience = Experience()
        self.experience.costs.update({name: cache.load() for name, cache in self._caches.items()})

    def planner(self, speculation: Speculation, constrained: bool = False, prediction: Sequence[int] = ()) -> Planner:
        """For one reply."""
        drafters, length, rollback = self.chosen(speculation), speculation.draft_length, self._target.max_rollback
        if prediction:
            drafters.insert(sum(bool(drafter.size) for drafter in drafters), Prediction(list(prediction)))
        if speculation.drafter:
            drafters.insert(0, Custom(speculation.drafter, self._target.vocab_size))
        if constrained and drafters:
            drafters.insert(0, Forced())
        if rollback == 0 and drafters and length != 0:
            if not self._told_off:
                self._notify(
                    f"Speculation is off: the recurrent state of {self._target.path.name} cannot be rolled back."
                )
            drafters, self._told_off = [], True
        elif rollback and length and length > rollback:
            raise SettingsError(f"--draft-length can be at most {rollback} for the recurrent {self._target.path.name}.")
        if not drafters or length is not None:
            return ChainPlanner(drafters, length or 0, self._is_end)
        limits = Limits(self._is_end, trees=rollback is None, max_draft=rollback or MAX_WIDTH)
        return AutoPlanner(drafters, self.experience, limits, time.perf_counter)

    def forget(self) -> None:
        """All that it learned from text. Costs stay."""
        self.experience.forget_acceptance()
        for drafter in self.drafters.values():
            drafter.forget()

    def save_costs(self) -> None:
        for name, cache in self._caches.items():
            cache.save(self.experience.costs[name])

    def chosen(self, speculation: Speculation) -> list[Drafter]:
        costly = [name for name, drafter in self.drafters.items() if drafter.size]
        given = next((name for name in costly if name in OF_A_DRAFT), None)
        check_draft(speculation, bool(given))
        names = [given if name == "draft" else name for name in speculation.methods or ()]
        if speculation.methods is None:
            # A fixed length with a draft means the textbook method.
            names = [*costly[:1]] if speculation.draft_length and costly else [*costly, *WITHOUT_DRAFT]
        for name in names:
            if name == "mtp" and name not in self.drafters:
                raise SettingsError(
                    "--spec mtp needs a model with layers for multi-token prediction, and no other head."
                )
            if name not in self.drafters:
                raise SettingsError(f"--spec {name} needs a draft of that kind, and this one is for --spec {given}.")
        return [drafter for name, drafter in self.drafters.items() if name in names]
