"""Where and how one model runs, the llama.cpp parameters that say so, and the memory that it will take."""

import ctypes
import re
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp

from edgespec.errors import EdgespecError
from edgespec.kernels.loader import Kernels
from edgespec.kernels.recurrent import LOG_ENTRIES
from edgespec.llama import runtime
from edgespec.llama.adapters import Adapters
from edgespec.llama.cache.sequences import sequences_for
from edgespec.llama.cache.traits import is_recurrent, traits_of
from edgespec.llama.cache.window import CACHE_STEP, WindowCache, WindowSize, take_over
from edgespec.llama.devices import Device, as_list
from edgespec.llama.files.header import Header
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.heads import head_formats
from edgespec.model import MAX_OUTPUTS, CacheTraits

TRIAL_STEP = 16_384  # tokens of context; even without memory for its tensors, a huge one takes much
CACHE_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0}
CACHE_BYTES = {"f16": 2, "q8_0": 34 / 32}  # of a value
LOG_ROUNDING = 0.005  # MiB that a size in llama.cpp's log may be short of the real one
LOGIT_COPIES = 5  # of a head's: up to three in its graph, llama.cpp's output, and the drafter's own


@dataclass(frozen=True)
class Placement:
    context_size: int
    threads: int
    kernels: Kernels | None  # None for the stock ones
    cache_type: str = "f16"
    offloaded_layers: int = 0  # the last ones; the output matrix counts as a layer
    devices: tuple[Device, ...] = ()  # that share those layers, each by its free memory
    mapped: bool = False  # the weights stay in their file, and are read as they are needed
    chunk: int = 128  # tokens in one pass over a prompt: enough for full speed
    rollback_states: int = 0  # that a recurrent model keeps, if llama.cpp can; each is as large as its state
    # On our kernels, score only this many first token ids, and those passed to `expect`. For drafts alone.
    common_tokens: int | None = None
    slots: int = 1  # texts that the KV cache holds at once
    extra_cells: int = 0  # of the KV cache, beyond one whole context
    taps: tuple[int, ...] = ()  # layers whose inputs are kept for a head; see trace.py
    with_mtp: bool = False  # load the layers for multi-token prediction too
    watcher: "ctypes._FuncPointer | None" = None  # is shown the nodes of each pass; see skipping.py
    adapters: Adapters = ()
    projector: Path | None = None  # with which it sees
    image_max_tokens: int | None = None
    widest_tile: int = 0  # that must be read in one pass, even if it exceeds `chunk`
    has_grids: bool = False  # whether an image's cells share positions

    @property
    def widest_pass(self) -> int:
        return max(self.chunk, min(self.widest_tile, self.context_size))

    @property
    def cache_size(self) -> int:
        return self.context_size + self.extra_cells

    @property
    def is_all_on_cpu(self) -> bool:
        return not (self.offloaded_layers or self.devices)

    @property
    def may_round_cache(self) -> bool:
        """Into a form that only our attention can read."""
        return bool(self.kernels) and self.is_all_on_cpu and self.cache_type == "f16"

    @property
    def on_our_kernels(self) -> bool:
        return bool(self.kernels) and not self.offloaded_layers


def model_params(file: Header, placement: Placement) -> Any:  # noqa: ANN401 - a ctypes structure
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = placement.offloaded_layers
    params.load_mtp = placement.with_mtp or head_formats.must_load_mtp(file)
    params.devices = as_list(placement.devices)
    if placement.kernels:
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # a mapped file would stay resident beside its copy
        params.no_host = True  # a GPU's pinned memory would otherwise be offered the weights before us
    # llama.cpp's own repacking stays on for the stock kernels, unless there is to be no copy.
    params.use_extra_bufts = not placement.mapped
    return params


def context_params(placement: Placement, traits: CacheTraits) -> Any:  # noqa: ANN401 - a ctypes structure
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = max(placement.cache_size, placement.chunk)
    params.n_batch = params.n_ubatch = placement.widest_pass
    params.n_seq_max = sequences_for(placement.slots) if traits.can_fork else 1
    params.n_outputs_max = params.n_outputs_max_per_seq = max(MAX_OUTPUTS, params.n_seq_max)  # as llama.cpp demands
    params.n_rs_seq = traits.max_rollback or 0
    params.n_threads = params.n_threads_batch = placement.threads
    params.type_k = params.type_v = CACHE_TYPES[placement.cache_type]
    # Without these two, one-token passes round differently from wider ones, and trees are refused.
    params.kv_unified = True
    params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    params.swa_full = True  # unless make_model_context can do better
    params.no_perf = True
    if placement.watcher:
        params.cb_eval = ctypes.cast(placement.watcher, llama_cpp.ggml_backend_sched_eval_callback)
    return params


def make_context(file: Header, model: int, params: Any) -> tuple[int, runtime.NativeCall]:  # noqa: ANN401
    """A llama_context, which the caller frees, and what llama.cpp said while making it."""
    with runtime.native_call() as call:
        context: int | None = llama_cpp.llama_init_from_model(model, params)
    if not context:
        raise EdgespecError(
            f"Cannot make a context of {params.n_ctx:,} tokens for {file.path}: {call.reason}. "
            "Lower `Loading.context_size`, or try another `Loading.cache_type`."
        )
    return context, call


class ModelContext(NamedTuple):
    context: int  # which the caller frees
    call: runtime.NativeCall  # that made it
    window_cache: WindowCache | None  # None if every layer keeps every cell


def make_model_context(file: Header, model: int, placement: Placement, traits: CacheTraits) -> ModelContext:
    """For a whole language model. Its layers with a sliding window get a small KV cache, where that can be had."""
    if is_recurrent(model):
        params = context_params(placement, traits)
        params.n_seq_max = 1  # or llama.cpp would make a state for each branch of a tree
        return ModelContext(*make_context(file, model, params), None)
    size = WindowSize(llama_cpp.llama_model_n_swa(model), placement.slots, placement.widest_pass)
    if size.pays(placement.cache_size) and not placement.has_grids:  # a window of positions has any number of those
        params = context_params(placement, traits)
        params.swa_full, params.n_seq_max = False, size.windows
        params.n_outputs_max = max(params.n_outputs_max, size.windows)
        context, call = make_context(file, model, params)
        if window_cache := take_over(context, size, sequences_for(placement.slots)):
            return ModelContext(context, call, window_cache)
        llama_cpp.llama_free(context)
    return ModelContext(*make_context(file, model, context_params(placement, traits)), None)


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: int = 0
    cache: int = 0
    scratch: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.weights + other.weights, self.cache + other.cache, self.scratch + other.scratch)


def weight_bytes(file: Header, placement: Placement) -> int:
    """Some types take more memory once they are packed."""
    if not (kernels := placement.kernels):
        return file.size
    packed = (tensor for name, tensor in file.tensors.items() if name != "per_layer_token_embd.weight")
    return file.size + sum(kernels.packing_growth(tensor.number, tensor.size) for tensor in packed)


def head_cells(file: Header, placement: Placement) -> int:
    """A head has few layers, so each slot gets all that it may need. A block may reach past the end of a context."""
    return placement.slots * head_formats.cells_of_a_slot(file, placement.context_size) + MAX_OUTPUTS


def head_footprint(file: Header, placement: Placement) -> Footprint:
    """From its shape, because llama.cpp cannot lay out a head's context without its target's."""
    if file.architecture == head_formats.MEDUSA:
        return Footprint(file.size)
    layers = file.count("nextn_predict_layers") or file.count("block_count")
    values = layers * max(head_formats.kv_heads(file), default=0) * sum(head_formats.head_sizes(file))
    cells = 0 if file.architecture == head_formats.ASSISTANT else head_cells(file, placement) + CACHE_STEP
    logits = LOGIT_COPIES * MAX_OUTPUTS * file.vocab_size * ctypes.sizeof(ctypes.c_float)
    # Each layer for MTP has a context, with room for the keys and values of all.
    contexts = (cells and file.count("nextn_predict_layers")) or 1
    cache = int(contexts * cells * values * CACHE_BYTES[placement.cache_type])
    return Footprint(weight_bytes(file, placement), cache, contexts * logits)


def state_parts(log: str) -> tuple[int, int]:
    """The bytes of a context's recurrent states, by what llama.cpp said of it: the convolutions', and the others'."""
    sizes = re.search(r"R \(f32\): +([\d.]+) MiB, S \(f32\): +([\d.]+) MiB", log)
    convolutions, matrices = (int((float(size) + LOG_ROUNDING) * 2**20) for size in sizes.groups()) if sizes else (0, 0)
    return convolutions, matrices


def states_beyond_stock(file: Header, log: str, slots: int) -> int:
    """On our kernels: a state for each slot, and the log of updates. llama.cpp's one state is never touched."""
    convolutions, matrices = state_parts(log)
    # An entry has a row of each convolution's two or more, and about three vectors for each matrix.
    rows = file.count("ssm.state_size") or file.count("kda.head_dim") or 1
    entry = convolutions // 2 + 3 * matrices // rows
    if rows := file.count("wkv.head_size"):  # RWKV's convolutions have one row, and it logs up to five vectors
        entry = convolutions + 5 * matrices // rows
    return (slots - runtime.has_lazy_caches()) * (convolutions + matrices) + LOG_ENTRIES * entry


def state_bytes(file: ModelFile) -> int:
    """Of one text's recurrent layers, and so of a checkpoint."""
    if not is_recurrent(file.skeleton):
        return 0
    context, call, _ = make_model_context(file, file.skeleton, Placement(CACHE_STEP, 1, None), CacheTraits())
    llama_cpp.llama_free(context)
    return sum(state_parts("".join(call.lines)))


def footprint(file: Header, placement: Placement) -> Footprint:
    """Wherever its layers go. llama.cpp lays the context out without memory, so this holds for any architecture."""
    floats = ctypes.sizeof(ctypes.c_float)
    if not isinstance(file, ModelFile) or head_formats.is_head(file):
        return head_footprint(file, placement)
    if not file.tensors:
        raise EdgespecError(f"{file.path} has a vocabulary, but no weights. Give the file of a whole model.")
    # A long context is extrapolated from two trials. Both are past the size at which a window's cache stops growing.
    window = WindowSize(llama_cpp.llama_model_n_swa(file.skeleton), placement.slots, placement.chunk)
    first = max(TRIAL_STEP, window.cells + CACHE_STEP if window.pays(placement.cache_size) else 0)
    if (steps := placement.context_size - first) > TRIAL_STEP:
        small, large = (astuple(footprint(file, replace(placement, context_size=first + n))) for n in (0, TRIAL_STEP))
        return Footprint(*(a + (b - a) * steps // TRIAL_STEP for a, b in zip(small, large, strict=True)))
    traits = traits_of(file.skeleton, placement.rollback_states, placement.on_our_kernels)
    context, call, _ = make_model_context(file, file.skeleton, placement, traits)
    llama_cpp.llama_free(context)
    # The function that reports these sizes returns a C++ map, which ctypes cannot read.
    log = "".join(call.lines)
    cache, graph = (
        int(sum(map(float, re.findall(rf"{label} size = +([\d.]+) MiB", log))) * 2**20)
        for label in ("[:,]", "compute buffer")
    )
    if traits.can_fork:
        cache += states_beyond_stock(file, log, placement.slots)
    widths = (llama_cpp.llama_model_n_embd_out(file.skeleton), llama_cpp.llama_model_n_embd(file.skeleton))
    trace = placement.cache_size * len(placement.taps) * max(widths) * floats
    weights = weight_bytes(file, placement) + sum(path.stat().st_size for path, _ in placement.adapters)
    own = Footprint(weights, cache + trace, graph + MAX_OUTPUTS * file.vocab_size * floats)
    return own + replace(head_footprint(file, placement), weights=0) if placement.with_mtp else own
