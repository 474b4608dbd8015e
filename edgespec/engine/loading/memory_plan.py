"""Chooses, before any weights load, where each model runs and how large a KV cache fits.

The target's context is chosen first, as if it ran alone. Speculation takes what memory that leaves. The
checkpoints of a recurrent model take part of the rest, and so do further requests, each with a state of its own. A
quantised KV cache and LongRoPE's long rotations change the text, so only the user can choose those.
"""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from edgespec.drafters.draft_view import LARGEST_CONTEXT
from edgespec.engine.caching import checkpoints
from edgespec.engine.loading.room import WHOLE_MACHINE, Room
from edgespec.errors import EdgespecError
from edgespec.kernels.loader import Kernels
from edgespec.llama import adapters, devices, long_rope, runtime
from edgespec.llama.cache.traits import traits_of
from edgespec.llama.cache.window import CACHE_STEP
from edgespec.llama.devices import Device
from edgespec.llama.files.header import Header
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.heads.head_formats import ASSISTANT, MEDUSA, is_head, is_mtp_file
from edgespec.llama.heads.trace import LAST_STATE
from edgespec.llama.placement import Footprint, Placement, footprint, state_bytes
from edgespec.machine import cpu
from edgespec.machine.memory import in_words
from edgespec.model import CacheTraits
from edgespec.settings import DEFAULT_CONTEXT, MAX_CONTEXT, Loading
from edgespec.store import draft_kinds

# Of the memory that is left, the share that the context may grow into. It is less for a KV cache that is taken at once.
GROWTH_SHARE, EAGER_GROWTH_SHARE = 0.5, 0.1
DRAFT_BYTES, DRAFT_SHARE = 500_000_000, 0.25  # and of the target's size: what is kept for a draft before that
SMALLER_CONTEXTS = (3072, 2048, 1024, 512)  # that are tried when memory is short
DEFAULT_PARALLEL = (8, 4)  # the first if all its extra cells fit, and else the second, with those that do
CELLS_PER_REQUEST = 1024  # that the KV cache gains for each request but the first, which has a whole context
CHECKPOINT_SHARE = PARALLEL_SHARE = 0.5  # of the memory that the models leave, and of what remains then
RESERVE = 100_000_000  # bytes: for loading, the drafters, the terminal, and packed weights that outgrow their file
ENCODER_SHARE = 0.5  # of a projector's size: an estimate of what encoding a large image takes
DEVICE_RESERVE = 500_000_000  # bytes on each device, for its driver and whatever else it runs
ROLLBACK_STATES, MOST_ROLLBACK_STATES = 4, 10  # of a recurrent target, and so its longest draft
ROLLBACK_SHARE = 0.1  # of the memory that the models leave: for further states, unless a block head needs them
COMMON_SHARE, COMMON_AT_LEAST = 1 / 3, 16_384  # of a draft's vocabulary; see kernels/shortlist.py
COMMON_FOR_MTP = 32_768  # at most, since the output matrix is most of what such a layer reads
GPU_BUILDS = "reinstall llama-cpp-python with CMAKE_ARGS=-DGGML_CUDA=ON or -DGGML_METAL=ON"


@dataclass(frozen=True)
class Plan:
    target: Placement
    draft: Placement | None
    needs: Footprint  # of this machine's own memory
    checkpoints: int = 0  # that the slots of each recurrent model may have, in all
    state_size: int = 0  # bytes of a slot's recurrent states, and so of a checkpoint, for target and draft together

    def with_checkpoints(self, more: int) -> "Plan":
        needs = self.needs + Footprint(cache=more * self.state_size)
        return replace(self, needs=needs, checkpoints=self.checkpoints + more)

    def states_in_words(self) -> str:
        """Empty for a model without recurrent layers."""
        states = f"{self.target.slots} recurrent state{'s' * (self.target.slots > 1)}"
        size = f"{in_words(self.state_size)} each" if self.state_size >= 1e6 else "under 1 MB each"
        return f"{states} and up to {self.checkpoints} checkpoints, of {size}" * bool(self.state_size)


class MemoryPlanner:
    def __init__(
        self,
        target: ModelFile,
        loading: Loading,
        remote: Sequence[Device] = (),
        with_mtp: bool = True,
        room: Room = WHOLE_MACHINE,
    ) -> None:
        """`remote` are the workers' devices, which only the target uses. `with_mtp` allows its layer for MTP."""
        self._with_mtp, self._room = with_mtp, room
        self._projector: Header | None = None
        own_context = min(target.trained_context or DEFAULT_CONTEXT, MAX_CONTEXT)
        if loading.context_size == 0:
            loading = replace(loading, context_size=own_context)
        self._adapters = tuple((adapters.check(Path(p), target).path, s) for p, s in (loading.lora or {}).items())
        self._target, self._loading, self._remote, self._gpus = target, loading, list(remote), devices.gpus()
        self._shared = self._remote + self._gpus
        self._lacks_gpu = not self._gpus and bool(loading.draft_gpu_layers or (loading.gpu_layers and not remote))
        if self._lacks_gpu:
            self._loading = replace(loading, gpu_layers=loading.gpu_layers if remote else None, draft_gpu_layers=None)
        kernels = runtime.start() if loading.kernels == "auto" else None
        self._kernels = kernels if isinstance(kernels, Kernels) else None
        self._cache_type = loading.cache_type or "f16"
        self._largest_default = min(own_context, long_rope.short_limit(target) or own_context)
        self._threads = loading.threads or cpu.usable_cores()
        self._free = functools.cache(lambda device: max(0, device.free_memory() - DEVICE_RESERVE))

    def plan(self, draft: Header | None, notify: Callable[[str], None], projector: Header | None = None) -> Plan:
        """`notify` hears how it differs from the defaults. A projector that the user did not name may be left out."""
        if self._lacks_gpu:
            notify(f"This build of llama.cpp finds no GPU, so the CPU runs those layers. To use one, {GPU_BUILDS}.")
        available, self._projector = self._room.available(), projector
        first, alone = self._first_and_fitting(available)
        if projector and alone.needs.total > available and self._loading.mmproj == "auto":
            notify(f"Memory is short, so {projector.path.name} is not loaded, and the model cannot see images.")
            self._projector = None
            first, alone = self._first_and_fitting(available)
        if alone.needs.total > available and self._fits_unpacked(alone, available):
            notify(
                f"Memory is short: edgespec's kernels need {in_words(alone.needs.weights)} for the weights of "
                f"{self._target.path.name}. It runs on the stock kernels: more slowly, and without the guarantee."
            )
            self._kernels = None
            first, alone = self._first_and_fitting(available)
        if alone.needs.total > available:
            raise EdgespecError(self._refusal(alone, available))
        least = alone.needs.total + (DRAFT_BYTES + draft.size if draft else 0)
        available -= int((1 - self._room.share) * max(0, available - least))
        if alone is first:
            alone = first = self._with_room_to_grow(alone, available)
        if long_rope.is_long(self._target, alone.target.context_size):
            notify(
                f"With a context of more than {long_rope.short_limit(self._target):,} tokens, {self._target.path.name} "
                "uses its rotations for long texts (LongRoPE), which changes the replies to short prompts too."
            )
        plans = self._plans_with_speculation(alone, draft)
        plan = fullest = next(plans)
        while plan.needs.total > available:
            plan = next(plans, alone)
        if changes := list(differences(first, fullest, plan)):
            needed = first.needs.total + fullest.needs.total - alone.needs.total
            sizes = f"{in_words(needed)} is needed and {in_words(available)} is available"
            remedy = " A lower `Loading.context_size` would leave more for the draft." * (plan.draft != fullest.draft)
            notify(f"Memory is short: {sizes}, so {', and '.join(changes)}.{remedy}")
        draft = draft if plan.draft else None
        if plan.target.rollback_states and self._traits(plan.target).max_rollback is not None:
            plan = self._with_rollback(plan, draft, available - plan.needs.total, notify)
        plan = self._with_checkpoints(plan, draft, int(CHECKPOINT_SHARE * (available - plan.needs.total)), notify)
        return self._with_slots(plan, draft, available - plan.needs.total, notify)

    @property
    def _reserve(self) -> Footprint:
        """What stays in this machine's memory, wherever the target's layers go."""
        weights = self._projector.size if self._projector else 0
        return Footprint(weights, scratch=RESERVE + int(ENCODER_SHARE * weights))

    def _traits(self, placement: Placement) -> CacheTraits:
        return traits_of(self._target.skeleton, placement.rollback_states, placement.on_our_kernels)

    def _first_and_fitting(self, available: int) -> tuple[Plan, Plan]:
        """For the target alone: the usual plan, and the largest that fits, or else the smallest."""
        asked = self._loading.context_size
        plans = map(self._plan_alone, [asked] if asked else contexts_from(min(DEFAULT_CONTEXT, self._largest_default)))
        plan = first = next(plans)
        while plan.needs.total > available and (smaller := next(plans, None)):
            plan = smaller
        return first, plan

    def _fits_unpacked(self, least: Plan, available: int) -> bool:
        """Our kernels keep some types of weights in more bytes than their file does."""
        return bool(least.target.kernels) and replace(least.needs, weights=self._target.size).total <= available

    def _with_room_to_grow(self, plan: Plan, available: int) -> Plan:
        """A longer context, up to the model's own. No layer leaves a device for it."""
        target, file = plan.target, self._target
        if self._loading.context_size:
            return plan
        before, left = footprint(file, target).total, available - plan.needs.total
        if target.offloaded_layers:
            left = min(left, sum(map(self._free, self._shared)) - before)
        share = GROWTH_SHARE if runtime.has_lazy_caches() and not target.offloaded_layers else EAGER_GROWTH_SHARE
        spare = share * (left - DRAFT_BYTES - DRAFT_SHARE * file.size)
        size = self._largest_default
        while size > target.context_size and spare > 0:
            if (growth := footprint(file, replace(target, context_size=size)).total - before) <= spare:
                larger = self._plan_alone(size)
                return larger if larger.target.offloaded_layers == target.offloaded_layers else plan
            more = (size - target.context_size) * spare / growth
            size = target.context_size + int(more) // CACHE_STEP * CACHE_STEP
        return plan

    def _plan_alone(self, context_size: int) -> Plan:
        placement = Placement(context_size, self._threads, self._kernels, self._cache_type, adapters=self._adapters)
        if self._projector:
            limit = self._loading.image_max_tokens
            placement = replace(placement, projector=self._projector.path, image_max_tokens=limit)
        if self._loading.mmap:
            placement = replace(placement, kernels=None, mapped=True)
        placement, here, _ = self._offload(self._target, placement, self._loading.gpu_layers, self._shared, 1.0)
        if self._remote and not placement.offloaded_layers:
            raise EdgespecError(
                f"The workers of `Loading.rpc` have {in_words(sum(map(self._free, self._remote)))} to spare, which "
                f"holds no layer of {self._target.path.name}. Free some memory there, or say how many with "
                "`Loading.gpu_layers`."
            )
        return Plan(placement, None, here + self._reserve)

    def _plans_with_speculation(self, alone: Plan, draft: Header | None) -> Iterator[Plan]:
        """The draft's own context gives way first, then the draft, and then the target's layer for MTP."""
        if draft:
            taps = draft_kinds.taps_for(self._target, draft)
            target, away = self._speculating(alone, taps, self._with_mtp and draft_kinds.uses_mtp(self._target, draft))
            size = alone.target.context_size
            if is_head(draft):  # a head follows its target to the end
                yield self._with_draft(target, away, draft, size)
            else:
                size = min(size, draft.trained_context or size, LARGEST_CONTEXT)
                yield from (self._with_draft(target, away, draft, step) for step in contexts_from(size))
        if self._with_mtp and draft_kinds.has_mtp(self._target):
            yield self._speculating(alone, (), with_mtp=True)[0]
        yield self._speculating(alone, (), with_mtp=False)[0]

    def _speculating(self, alone: Plan, taps: tuple[int, ...], with_mtp: bool) -> tuple[Plan, int]:
        """With what the target itself must keep for its drafters. Also returns the bytes that go to devices."""
        taps = (LAST_STATE,) if with_mtp else taps
        placement = replace(alone.target, rollback_states=ROLLBACK_STATES, taps=taps, with_mtp=with_mtp)
        if not (taps or placement.offloaded_layers or self._traits(placement).max_rollback is not None):
            return replace(alone, target=placement), 0
        placement, here, away = self._offload(self._target, placement, placement.offloaded_layers, self._shared, 1.0)
        return Plan(placement, None, here + self._reserve), away

    def _with_draft(self, plan: Plan, away: int, draft: Header, context_size: int) -> Plan:
        placement = Placement(context_size, self._threads, self._kernels, self._cache_type)
        if "d2t" not in draft.tensors:  # or else it has a short vocabulary of its own
            placement = for_drafting(placement, draft)
        on_gpus = self._gpus if draft.architecture != MEDUSA else []
        if self._loading.draft_gpu_layers and not on_gpus:
            raise EdgespecError("Medusa's heads run only on the CPU. Leave out `Loading.draft_gpu_layers`.")
        if draft.architecture == ASSISTANT and plan.target.may_round_cache:  # which it reads
            on_gpus = []
            if self._loading.draft_gpu_layers:
                raise EdgespecError(
                    "An assistant reads its target's KV cache, so it runs on the CPU when all of the target does. "
                    "Leave out `Loading.draft_gpu_layers`."
                )
        left = max(0.0, 1 - away / max(1, sum(map(self._free, self._shared))))
        placement, beside, _ = self._offload(draft, placement, self._loading.draft_gpu_layers, on_gpus, left)
        return Plan(plan.target, placement, plan.needs + beside)

    def _with_checkpoints(self, plan: Plan, draft: Header | None, spare: int, notify: Callable[[str], None]) -> Plan:
        """Those of one conversation, within `spare` bytes."""
        models = [file for file in (self._target, draft) if isinstance(file, ModelFile) and not is_head(file)]
        if not (size := sum(map(state_bytes, models))):
            return plan
        if (count := min(wanted := checkpoints.count_for(1), spare // size)) < wanted:
            notify(
                f"Memory is short, so the prefix cache keeps {count} checkpoints of the recurrent state instead of "
                f"{wanted}, and later turns may read more again. A lower `Loading.context_size` would leave more "
                "for them."
            )
        return replace(plan, state_size=size).with_checkpoints(count)

    def _with_rollback(self, plan: Plan, draft: Header | None, spare: int, notify: Callable[[str], None]) -> Plan:
        """Lengthens the drafts of a target with llama.cpp's states, within `spare` bytes. Each token takes a copy."""
        needed = min(draft_kinds.block_guesses(draft) if draft else 0, MOST_ROLLBACK_STATES)
        # The devices were filled without these states, so there only a block head adds any.
        most = needed if plan.target.offloaded_layers else MOST_ROLLBACK_STATES
        before = footprint(self._target, plan.target)
        for states in range(most, ROLLBACK_STATES, -1):
            target = replace(plan.target, rollback_states=states)
            growth = footprint(self._target, target).total - before.total
            if growth <= (spare if states <= needed else ROLLBACK_SHARE * spare):
                plan = replace(plan, target=target, needs=plan.needs + Footprint(cache=growth))
                break
        if (longest := plan.target.rollback_states) < needed:
            notify(
                f"Memory is short, so a round tries {longest} of the head's guesses instead of {needed}. "
                "A lower `Loading.context_size` would leave more for them."
            )
        return plan

    def _with_slots(self, plan: Plan, draft: Header | None, left: int, notify: Callable[[str], None]) -> Plan:
        """Adds slots, checkpoints and cells for further requests, within a share of the bytes that are `left`."""
        target, asked, spare = plan.target, self._loading.parallel, int(PARALLEL_SHARE * left)
        if asked == 1 or not target.on_our_kernels or not self._traits(target).can_fork:
            return plan
        size, caches = target.context_size, self._caches(plan, draft)

        @functools.cache
        def growth(slots: int, cells: int) -> int:
            """In bytes. It is not in proportion to the cells, since a sliding window takes its own for each slot."""
            return self._caches(enlarged(plan, slots, cells), draft) - caches

        def wanted(slots: int) -> int:
            return harmless_cells(self._target, size, (slots - 1) * min(size, CELLS_PER_REQUEST))

        def further_checkpoints(slots: int) -> int:
            return checkpoints.count_for(slots) - plan.checkpoints if plan.state_size and slots > 1 else 0

        def fits(slots: int, cells: int) -> bool:
            return growth(slots, cells) + further_checkpoints(slots) * plan.state_size <= spare

        most, least = DEFAULT_PARALLEL
        if asked is None:
            slots = most if fits(most, wanted(most)) else next((n for n in range(least, 1, -1) if fits(n, 0)), 1)
        elif plan.state_size and growth(asked, 0) > left:
            slots = 1 + bisect.bisect(range(2, asked), left, key=lambda slots: growth(slots, 0))
            notify(
                f"Memory is short: each request needs {in_words(plan.state_size)} for its recurrent state, so {slots} "
                f"can run at once instead of {asked}. A lower `Loading.context_size` would leave more for them."
            )
        else:
            slots = asked
        more = min(further_checkpoints(slots), max(0, spare - growth(slots, 0)) // max(1, plan.state_size))
        plan, spare = plan.with_checkpoints(more), spare - more * plan.state_size
        if growth(slots, cells := wanted(slots)) > spare:
            steps = range(CACHE_STEP, cells, CACHE_STEP)
            cells = CACHE_STEP * bisect.bisect(steps, spare, key=lambda step: growth(slots, step))
        return replace(enlarged(plan, slots, cells), needs=plan.needs + Footprint(cache=growth(slots, cells)))

    def _caches(self, plan: Plan, draft: Header | None) -> int:
        """The bytes of the target's KV cache, and of the draft's unless that is on a GPU."""
        beside = footprint(draft, plan.draft).cache if draft and plan.draft and not plan.draft.offloaded_layers else 0
        return footprint(self._target, plan.target).cache + beside

    def _offload(
        self, file: Header, placement: Placement, asked: int | None, among: list[Device], share_left: float
    ) -> tuple[Placement, Footprint, int]:
        """The placement with its devices, what stays in this machine's memory, and the bytes that go to devices."""
        whole, layers = footprint(file, placement), file.layers
        if asked is None:
            room = sum(self._free(device) * share_left - whole.scratch for device in among)
            asked = max(0, int(layers * room / (whole.weights + whole.cache)))
        moved = layers if asked < 0 else min(asked, layers)
        embeddings = file.tensors["token_embd.weight"].size if "token_embd.weight" in file.tensors else 0
        kept = 1 - moved / layers
        weights = 0 if placement.mapped else int(embeddings + kept * (whole.weights - embeddings))
        placement = replace(placement, offloaded_layers=moved, devices=tuple(among) if moved else ())
        away = int((1 - kept) * (whole.weights + whole.cache))
        return placement, Footprint(weights, int(kept * whole.cache), whole.scratch), away

    def _refusal(self, least: Plan, available: int) -> str:
        needs, loading = least.needs, self._loading
        remedies = ["free some memory", "use a smaller model or quantisation"]
        remedies += ["lower `context_size`"] if loading.context_size else []
        with suppress(EdgespecError):  # not every size of attention head can be quantised
            quantised = footprint(self._target, replace(least.target, cache_type="q8_0"))
            if needs.total - (footprint(self._target, least.target).total - quantised.total) <= available:
                remedies += ["set `cache_type` to q8_0 (which changes the text a little)"]
        state = " with its recurrent state," * bool(state_bytes(self._target))
        remedies += [] if loading.mmap else ["use `mmap` to read the weights from disk, slowly"]
        return (
            f"{self._target.path.name} needs {in_words(needs.total)} of memory, and {in_words(available)} is "
            f"available: {in_words(needs.weights)} for weights, {in_words(needs.cache)} for a cache of "
            f"{least.target.context_size:,} tokens{state} and {in_words(needs.scratch)} to work in. "
            f"{', '.join(remedies[:-1]).capitalize()}, or {remedies[-1]}."
        )


def contexts_from(largest: int) -> list[int]:
    return [largest, *(size for size in SMALLER_CONTEXTS if size < largest)]


def enlarged(plan: Plan, slots: int, cells: int) -> Plan:
    """With that many slots and extra cells. A draft whose context had to shrink gets fewer."""
    target, draft = replace(plan.target, slots=slots, extra_cells=cells), plan.draft
    if draft:
        whole = max(draft.context_size, min(target.context_size, LARGEST_CONTEXT))
        share = 0 if draft.offloaded_layers else cells * draft.context_size // whole
        draft = replace(draft, slots=slots, extra_cells=share)
    return replace(plan, target=target, draft=draft)


def harmless_cells(model: Header, context_size: int, extra_cells: int) -> int:
    """As many of the extra cells as leave the model's rotations alone."""
    limit = long_rope.short_limit(model)
    return min(extra_cells, limit - context_size) if limit and context_size <= limit else extra_cells


def for_drafting(placement: Placement, model: Header) -> Placement:
    """It scores only the common part of its vocabulary."""
    common = max(COMMON_AT_LEAST, int(COMMON_SHARE * model.vocab_size))
    if draft_kinds.has_mtp(model) or is_mtp_file(model):
        common = min(common, COMMON_FOR_MTP)
    return replace(placement, common_tokens=common, taps=(), adapters=(), projector=None)


def differences(wanted: Plan, fullest: Plan, plan: Plan) -> Iterator[str]:
    """`wanted` is for the target alone, and `fullest` has all that speculation would like."""
    if plan.target.context_size != wanted.target.context_size:
        yield f"the context is {plan.target.context_size:,} tokens instead of {wanted.target.context_size:,}"
    if fullest.draft and not plan.draft:
        yield "the draft model is dropped"
    elif plan.draft and plan.draft != fullest.draft:
        yield f"the draft's context is {plan.draft.context_size:,} tokens"
    if fullest.target.with_mtp and not plan.target.with_mtp:
        yield "multi-token prediction is off"
