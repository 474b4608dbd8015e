"""Loads a target and its drafters, as the memory plan says."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

from edgespec.drafters.registry import METHODS
from edgespec.drafters.source import Loaded, Runner, Source
from edgespec.engine.caching import disk_cache, migration
from edgespec.engine.caching.disk_cache import DiskCache
from edgespec.engine.caching.prefix_cache import PrefixCache
from edgespec.engine.loading import sight
from edgespec.engine.loading.memory_plan import MemoryPlanner, Plan, for_drafting
from edgespec.engine.loading.room import WHOLE_MACHINE, Room
from edgespec.engine.prompt_encoder import PromptEncoder, chat_template_of
from edgespec.errors import SettingsError
from edgespec.kernels.loader import LLAMA_CPP_VERSION, Kernels
from edgespec.llama import rpc, runtime
from edgespec.llama.context import LlamaModel
from edgespec.llama.files.header import Header
from edgespec.llama.files.verdicts import REMARKS
from edgespec.llama.placement import Placement
from edgespec.machine import cpu
from edgespec.model import Model
from edgespec.planner.cost_cache import CostCache
from edgespec.planner.costs import DENSE, prior_of
from edgespec.planner.experience import TARGET, Experience
from edgespec.planner.planner import Planner
from edgespec.planner.speculator import Speculator
from edgespec.progress import Progress, no_progress
from edgespec.settings import Loading
from edgespec.store import draft_kinds, drafts
from edgespec.store.catalog import home
from edgespec.store.digests import WeightFiles
from edgespec.store.model_files import open_model

DRAFT_SHARE = 0.2  # of the memory for saved prefixes
# Costs hold only for the kernels that they were measured on, and the planner seldom retries a width that it believes
# to be dear. So this number rises whenever they change speed.
KERNEL_REVISION = 2


def cost_cache_of(model: Runner) -> CostCache:
    file, placement = model.path.stat(), model.placement
    offload = placement.offloaded_layers, [device.description for device in placement.devices]
    settings = model.kernels, placement.threads, placement.cache_type, offload, placement.common_tokens, placement.taps
    identity: list[object] = [cpu.identity(), str(model.path.resolve()), file.st_size, file.st_mtime_ns, settings]
    if model.kernels != "stock":
        identity.append(KERNEL_REVISION)
    return CostCache(home() / "costs", tuple(identity))


def identity_of(model: LlamaModel, digests: list[bytes]) -> object:
    """All that its keys and values depend on, beside the tokens. `digests` are of its files."""
    placement, scales = model.placement, [float(scale) for _, scale in model.placement.adapters]
    settings = placement.cache_type, placement.taps, placement.offloaded_layers, placement.mapped, model.rotates_long
    return digests, scales, LLAMA_CPP_VERSION, model.kernels, model.arithmetic, settings


class Models:
    """What an Engine generates with. Close it, or give it to an Engine, which then does."""

    def __init__(
        self,
        target: Path,
        draft: Path | Literal["auto"] | None,
        loading: Loading,
        notify: Callable[[str], None],
        progress: Progress = no_progress,
        with_mtp: bool = True,
        name: str = "",
        room: Room = WHOLE_MACHINE,
    ) -> None:
        """`notify` is told what was chosen for the user, and whatever runs differently from what was asked for.

        `name` is what the user called the target.
        """
        self._notify, self._progress, self._loading = notify, progress, loading
        self.notify_once = functools.lru_cache(1024)(notify)
        if loading.cache_dir is not None:
            disk_cache.prepare(Path(loading.cache_dir))
        self._target_files = WeightFiles(target, map(Path, loading.lora or ()))
        with ExitStack() as resources, ExitStack() as while_loading:
            self.file = resources.enter_context(closing(open_model(target)))
            if loading.chat_template is not None:
                chat_template_of(self.file, loading.chat_template)  # a bad one is refused before the weights load
            if draft_file := self._open_draft(draft, with_mtp):
                while_loading.callback(draft_file.close)
            elif loading.draft_gpu_layers:
                raise SettingsError("`draft_gpu_layers` needs a draft model. Give one with `draft`.")
            projector = sight.open_projector(self.file, loading, name)
            projector_files = WeightFiles(projector.path) if projector and loading.cache_dir is not None else None
            workers = rpc.connect(loading.rpc)
            remote = [device for worker in workers for device in worker.devices]
            plan = MemoryPlanner(self.file, loading, remote, with_mtp, room).plan(draft_file, notify, projector)
            spare = room.share * max(0, room.available() - plan.needs.total)
            room.reserve(plan.needs.total + (saved_bytes := min(loading.saved_cache_bytes, int(spare / 2))))
            self._warn(plan.target)
            self._load_target(plan.target, resources)
            self._load_drafters(plan, draft_file if plan.draft else None, saved_bytes, resources)
            for worker in workers:
                worker.notice_silence()
            slot, size = self.target.slots[0], self.target.context_size
            has_state = slot.has_state or bool(self.draft and self.draft.slots[0].has_state)
            self.sight = sight.of(self.target, loading, bool(projector), projector_files, notify, progress)
            self.prompts = PromptEncoder(self.file, loading.chat_template, size, has_state, slot.has_window, self.sight)
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def forget(self) -> None:
        """Empties the KV caches and the drafters' memories, as if no text had been seen. Costs stay."""
        self.prefix_cache.clear()
        if self.target.images:
            self.target.images.forget()
        self.speculator.forget()
        self.planner.experience.forget_acceptance()

    def _load_target(self, placement: Placement, resources: ExitStack) -> None:
        self.file.free_skeleton()
        self.target = resources.enter_context(closing(LlamaModel(self.file, placement, self._loading_of(self.file))))
        self.vocabulary = self.file.vocabulary = self.target.vocabulary
        self.target.keep_slots_only_if_exact()
        for notice in self.target.notices:
            self._notify(notice)
        is_ours = placement.on_our_kernels and self.target.cache.can_fork
        if (self._loading.parallel or 1) > 1 and not (is_ours and len(self.target.slots) == placement.slots):
            self._notify(
                f"Requests take turns, because sharing a pass could change the text of {self.file.path.name}. "
                "That needs a model that runs wholly on edgespec's kernels."
            )

    def _load_drafters(self, plan: Plan, draft_file: Header | None, saved_bytes: int, resources: ExitStack) -> None:
        def cache_of(model: Model, files: WeightFiles, share: float) -> PrefixCache:
            disk = self._disk_cache(model, files) if isinstance(model, LlamaModel) else None
            cache = PrefixCache(model, int(saved_bytes * share), disk, self.notify_once, plan.checkpoints)
            return resources.enter_context(closing(cache))

        def load(method: str, file: Header, placement: Placement, size: float) -> Loaded:
            progress = self._loading_of(file)
            pool_of = functools.partial(cache_of, files=WeightFiles(file.path), share=DRAFT_SHARE)
            source = Source(file, placement, size, self.file, self.target, resources, progress, pool_of)
            loaded: Loaded = METHODS[method].load_factory()(source)
            return loaded

        loaded = []
        if draft_file and plan.draft:
            size = draft_file.size_read() / self.file.size_read()
            loaded.append(load(draft_kinds.method_of(draft_file), draft_file, plan.draft, size))
        if plan.target.with_mtp:
            size = min(0.2, 3 / draft_kinds.depth_of(self.file))  # a layer, and a share of the output matrix
            loaded.append(load("mtp", self.file, for_drafting(plan.target, self.file), size))
        self.draft_path = draft_file.path if draft_file else None
        self.draft = next((one.runs_on for one in loaded if isinstance(one.runs_on, LlamaModel)), None)  # not a head
        self.prefix_cache = cache_of(self.target, self._target_files, 1 - DRAFT_SHARE if self.draft else 1)
        drafters = [one.drafter for one in loaded]
        self.speculator = Speculator(self.target, self.file.path.name, drafters, self.vocabulary.is_end, self._notify)
        self.planner = Planner(Experience())
        self._load_costs(TARGET, self.target, self.file, resources)
        for drafter, runner in loaded:
            file = draft_file if draft_file and runner.path == draft_file.path else self.file
            self._load_costs(drafter.name, runner, file, resources)

    def _disk_cache(self, model: LlamaModel, files: WeightFiles) -> DiskCache | None:
        if (folder := self._loading.cache_dir) is None:
            return None
        if not (digests := files.digests(self._progress)):
            self._notify(f"{model.path.name} changed while it loaded, so it does without the cache in {folder}.")
            return None
        size, identity = self._loading.cache_dir_bytes, identity_of(model, digests)
        cache = DiskCache(Path(folder).absolute(), size, identity, files.are_overwritten, self.notify_once)
        migration.migrate(cache, model, files, self._notify, self._progress)
        cache.make_room(0)
        return cache

    def _load_costs(self, name: str, runner: Runner, file: Header, resources: ExitStack) -> None:
        cache = cost_cache_of(runner)
        prior = prior_of(file.size_read) if isinstance(runner, LlamaModel) else DENSE  # or else it is a head
        self.planner.experience.costs[name] = costs = cache.load(prior)
        resources.callback(cache.save, costs)

    def _open_draft(self, draft: Path | Literal["auto"] | None, with_mtp: bool) -> Header | None:
        """A layer for MTP guesses as well as a small model, and costs far less."""
        if draft == "auto":
            return None if with_mtp and draft_kinds.has_mtp(self.file) else drafts.open_best(self.file, self._notify)
        return drafts.open_checked(self.file, draft) if draft else None

    def _loading_of(self, file: Header) -> Callable[[float], None]:
        return lambda share: self._progress(f"Loading {file.path.name}", int(share * file.size), file.size)

    def _warn(self, placement: Placement) -> None:
        name, trained, kernels = self.file.path.name, self.file.trained_context, runtime.start()
        if trained and placement.context_size > trained:
            self._notify(f"{name} was trained for {trained:,} tokens; its text may degrade past them.")
        if self._loading.kernels == "auto" and not isinstance(kernels, Kernels):
            self._notify(f"{name} runs on the stock kernels: {kernels}.")
        if remark := REMARKS.get(self.file.architecture or ""):
            self._notify(f"{name}: {remark}")
        if placement.offloaded_layers:
            places = ", ".join(device.description for device in placement.devices)
            self._notify(f"{placement.offloaded_layers} of {self.file.layers} layers of {name} run on {places}.")
