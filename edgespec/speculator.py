"""Holds one target's drafters and what has been learned about them, and picks a planner for each reply."""

import time
from collections.abc import Callable, Sequence

from edgespec.decoding.chain import ChainPlanner
from edgespec.decoding.cost_cache import CostCache
from edgespec.decoding.costs import MAX_WIDTH
from edgespec.decoding.experience import TARGET, Experience
from edgespec.decoding.growth import Limits
from edgespec.decoding.planner import AutoPlanner
from edgespec.decoding.rounds import Planner
from edgespec.drafters.base import Drafter
from edgespec.drafters.custom import Custom
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.forced import Forced
from edgespec.drafters.lookahead import Lookahead
from edgespec.drafters.lookup import Lookup
from edgespec.drafters.prediction import Prediction
from edgespec.drafters.recycle import Recycle
from edgespec.errors import SettingsError
from edgespec.llama.context import LlamaModel
from edgespec.machine import cpu
from edgespec.settings import WITHOUT_DRAFT, Speculation
from edgespec.store.catalog import home


def cost_cache_of(model: LlamaModel) -> CostCache:
    file, placement = model.path.stat(), model.placement
    offload = placement.offloaded_layers, [device.description for device in placement.devices]
    settings = model.kernels, placement.threads, placement.cache_type, offload, placement.common_tokens
    identity = cpu.identity(), str(model.path.resolve()), file.st_size, file.st_mtime_ns, settings
    return CostCache(home() / "costs", identity)


class Speculator:
    def __init__(
        self, target: LlamaModel, draft: LlamaModel | None, is_end: Callable[[int], bool], notify: Callable[[str], None]
    ) -> None:
        self._target, self._is_end, self._notify = target, is_end, notify
        self._told_off = False
        drafters: list[Drafter] = [Lookup(), Recycle(), Lookahead()]  # the most reliable first
        self._caches = {TARGET: cost_cache_of(target)}
        if draft:
            drafters.insert(0, DraftModel(draft, target.vocab_size, draft.size / target.size))
            self._caches[DraftModel.name] = cost_cache_of(draft)
        self.drafters = {drafter.name: drafter for drafter in drafters}
        self.experience = Experience()
        self.experience.costs.update({name: cache.load() for name, cache in self._caches.items()})

    def planner(self, speculation: Speculation, constrained: bool = False, prediction: Sequence[int] = ()) -> Planner:
        """For one reply."""
        drafters, length, rollback = self.chosen(speculation), speculation.draft_length, self._target.max_rollback
        if prediction and self.drafters["lookup"] in drafters:
            drafters.insert(drafters.index(self.drafters["lookup"]), Prediction(list(prediction)))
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
        speculation.check_draft("draft" in self.drafters)
        names = speculation.methods
        if names is None:
            # A fixed length with a draft model means the textbook method.
            names = ("draft",) if speculation.draft_length and "draft" in self.drafters else ("draft", *WITHOUT_DRAFT)
        return [drafter for name, drafter in self.drafters.items() if name in names]
