"""Chooses, before any weights load, where each model runs and how large a context fits."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from edgespec.errors import EdgespecError
from edgespec.kernels.loader import Kernels
from edgespec.llama import devices, runtime
from edgespec.llama.devices import Device
from edgespec.llama.header import Header
from edgespec.llama.model_file import MEDUSA, ModelFile
from edgespec.llama.placement import Footprint, Placement, footprint
from edgespec.machine import cpu, memory
from edgespec.machine.memory import in_words
from edgespec.settings import Loading
from edgespec.store import draft_kinds

DEFAULT_CONTEXT = 4096
# What is tried, in order. A draft that nobody asked for is dropped before the context goes below WORTH_A_DRAFT.
LADDER = (
    *((DEFAULT_CONTEXT, "f16"), (3072, "f16")),
    *((size, cache_type) for size in (2048, 1024, 512) for cache_type in ("f16", "q8_0")),
)
WORTH_A_DRAFT = 2048
RESERVE = 100_000_000  # bytes: for loading, the drafters, the terminal, and packed weights that outgrow their file
DEVICE_RESERVE = 500_000_000  # bytes on each device, for its driver and whatever else it runs
ROLLBACK_STATES = 4  # of a recurrent target, and so its longest draft
COMMON_SHARE, COMMON_AT_LEAST = 1 / 3, 16_384  # of a draft's vocabulary; see kernels/shortlist.py
GPU_BUILDS = "reinstall llama-cpp-python with CMAKE_ARGS=-DGGML_CUDA=ON or -DGGML_METAL=ON"


@dataclass(frozen=True)
class Plan:
    target: Placement
    draft: Placement | None
    needs: Footprint  # of this machine's own memory


class Fitting:
    def __init__(self, target: ModelFile, loading: Loading, remote: Sequence[Device] = ()) -> None:
        """`remote` are the workers' devices, which only the target uses."""
        self._target, self._loading, self._remote, self._gpus = target, loading, list(remote), devices.gpus()
        if not self._gpus and (loading.draft_gpu_layers or (loading.gpu_layers and not remote)):
            raise EdgespecError(
                "Layers were asked for on the GPU, but this build of llama.cpp finds none. Leave out --gpu-layers and "
                f"--draft-gpu-layers, or {GPU_BUILDS}."
            )
        kernels = runtime.start() if loading.kernels == "auto" else None
        self._kernels = kernels if isinstance(kernels, Kernels) else None
        self._threads = loading.threads or cpu.usable_cores()
        self._free = functools.cache(lambda device: max(0, device.free_memory() - DEVICE_RESERVE))

    def plan(self, draft: Header | None, draft_is_optional: bool, notify: Callable[[str], None]) -> Plan:
        """The first that fits. `notify` hears how it differs from the defaults."""
        available, plans = memory.available(), self._plans(draft, draft_is_optional)
        plan = wanted = next(plans)
        while plan.needs.total > available:
            if not (smaller := next(plans, None)):
                raise EdgespecError(self._refusal(plan, available))
            plan = smaller
        if changes := list(differences(wanted, plan)):
            sizes = f"{in_words(wanted.needs.total)} is needed and {in_words(available)} is available"
            notify(f"Memory is short: {sizes}, so {', and '.join(changes)}.")
        return plan

    def _plans(self, draft: Header | None, draft_is_optional: bool) -> Iterator[Plan]:
        loading, trained = self._loading, self._target.trained_context
        steps = [
            (draft, loading.context_size or min(size, trained or size), loading.cache_type or cache_type)
            for size, cache_type in LADDER
            if size >= WORTH_A_DRAFT or not draft_is_optional
        ]
        yield self._plan(*steps[0])
        for step in list(dict.fromkeys(steps))[1:]:
            try:
                yield self._plan(*step)
            except EdgespecError:
                continue  # not every size of attention head can be quantised
        if draft_is_optional:
            yield from self._plans(None, False)

    def _plan(self, draft: Header | None, context_size: int, cache_type: str) -> Plan:
        loading, needs = self._loading, Footprint(scratch=RESERVE)
        plain = Placement(context_size, self._threads, self._kernels, cache_type)
        taps = draft_kinds.taps_of(draft) if draft else ()
        with_mtp = draft_kinds.uses_mtp(self._target, draft)
        taps = (draft_kinds.depth_of(self._target),) if with_mtp else taps
        first = replace(plain, rollback_states=ROLLBACK_STATES, taps=taps, with_mtp=with_mtp)
        if loading.mmap:
            first = replace(first, kernels=None, mapped=True)
        shared = self._remote + self._gpus
        first, here, away = self._offload(self._target, first, loading.gpu_layers, shared, 1.0)
        if self._remote and not first.offloaded_layers:
            raise EdgespecError(
                f"The workers of --rpc have {in_words(sum(map(self._free, self._remote)))} to spare, which holds no "
                f"layer of {self._target.path.name}. Free some memory there, or say how many with --gpu-layers."
            )
        if not draft:
            return Plan(first, None, needs + here)
        second = plain  # a head follows its target to the end, and has a short vocabulary of its own
        if not draft_kinds.taps_of(draft):
            second = for_drafting(
                replace(plain, context_size=min(context_size, draft.trained_context or context_size)), draft
            )
        on_gpus = self._gpus if draft.architecture != MEDUSA else []
        if loading.draft_gpu_layers and not on_gpus:
            raise EdgespecError("Medusa's heads run only on the CPU. Leave out --draft-gpu-layers.")
        left = max(0.0, 1 - away / max(1, sum(map(self._free, shared))))
        second, beside, _ = self._offload(draft, second, loading.draft_gpu_layers, on_gpus, left)
        return Plan(first, second, needs + here + beside)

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
        remedies += ["lower --ctx-size"] if loading.context_size else []
        remedies += ["pass --draft none"] if least.draft else []
        remedies += [] if loading.mmap else ["pass --mmap to read the weights from disk, slowly"]
        return (
            f"{self._target.path.name} needs {in_words(needs.total)} of memory, and {in_words(available)} is "
            f"available: {in_words(needs.weights)} for weights, {in_words(needs.cache)} for a "
            f"{least.target.cache_type} cache of {least.target.context_size:,} tokens and "
            f"{in_words(needs.scratch)} to work in. {', '.join(remedies[:-1]).capitalize()}, or {remedies[-1]}."
        )


def for_drafting(placement: Placement, model: Header) -> Placement:
    """It scores only the common part of its vocabulary."""
    return replace(placement, common_tokens=max(COMMON_AT_LEAST, int(COMMON_SHARE * model.vocab_size)), taps=())


def differences(wanted: Plan, plan: Plan) -> Iterator[str]:
    if plan.target.context_size != wanted.target.context_size:
        yield f"the context is {plan.target.context_size:,} tokens instead of {wanted.target.context_size:,}"
    if plan.target.cache_type != wanted.target.cache_type:
        yield f"the cache is quantised to {plan.target.cache_type}"
    if wanted.draft and not plan.draft:
        yield "the draft model is dropped"
