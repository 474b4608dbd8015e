"""A model's projector: the file with its image encoder. libmtmd cuts an image into tiles for it, and runs it."""

import ctypes
import importlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from ctypes import POINTER, c_char_p, c_size_t, c_uint8, c_void_p
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError, SettingsError, SetupError
from edgespec.llama import libmtmd, runtime
from edgespec.llama.files.header import DAMAGED, TOO_NEW
from edgespec.llama.placement import Placement

TEXT_CHUNK = 0  # MTMD_INPUT_CHUNK_TYPE_TEXT
# Some models align an image with the tokens before it. A stand-in for a text keeps its length modulo this.
ALIGNMENT = 16
PROBES = (4096, 4096), (4096, 3072), (4096, 2304), (4096, 512), (512, 4096)  # sizes that give the largest tiles
PROBE_MARGIN = 1.1  # for shapes between those
ATTENTION = b"FLASH_ATTN_EXT", b"SOFT_MAX"  # after which an encoder can be paused, so once a layer
MOST_NODES = 100  # between two such places
NO_MTMD = "llama-cpp-python was built without libmtmd. `edgespec doctor` gives the command that builds it again."

Rows = NDArray[np.float32]


class Shape(NamedTuple):
    """What decides an image's tiles, together with the shapes of the images before it."""

    gap: int  # tokens of text since the last image
    width: int
    height: int


class TileChunk(NamedTuple):
    handle: int  # an mtmd_input_chunk
    cells: int
    positions: int


Chunks = list[int | TileChunk]  # of one image: the model's marks, and the tiles between them


class Projector:
    """Any thread may call `chunks`, and one at a time `encode`."""

    def __init__(self, placement: Placement, model: int, end_token: tuple[int, str]) -> None:
        """`model` is a llama_model. `end_token` is a control token that marks no image, with its spelling."""
        assert placement.projector
        self.path, self._end_token = placement.projector, end_token
        if not libmtmd.is_built():
            raise SetupError(f"Cannot load {self.path}: {NO_MTMD}")
        self._mtmd: Any = importlib.import_module("llama_cpp.mtmd_cpp")
        self._should_stop: Callable[[], bool] = lambda: False
        self._nodes = 0  # since the last pause
        self._watcher = llama_cpp.ggml_backend_sched_eval_callback(self._watch)
        self._context = self._load(placement, model)
        self.width: int = llama_cpp.llama_model_n_embd_inp(model)
        self.has_mrope = bool(self._mtmd.mtmd_decode_use_mrope(self._context))
        self.attends_both_ways = bool(self._mtmd.mtmd_decode_use_non_causal(self._context, None))
        try:
            self._probe(placement.image_max_tokens)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with runtime.native_call():
            self._mtmd.mtmd_free(self._context)

    @contextmanager
    def chunks(self, shapes: Sequence[Shape], pixels: NDArray[np.uint8] | None = None) -> Iterator[list[Chunks]]:
        """Of each image of a prompt. Only the last one's tiles can be encoded, and only if its `pixels` are given."""
        mtmd = self._mtmd
        with ExitStack() as resources:
            parts = []
            for number, shape in enumerate(shapes, 1):
                data = pixels.ctypes.data_as(POINTER(c_uint8)) if pixels is not None and number == len(shapes) else None
                bitmap = mtmd.mtmd_bitmap_init(shape.width, shape.height, data)
                resources.callback(mtmd.mtmd_bitmap_free, bitmap)
                stand_in = self._end_token[1].encode() * (shape.gap % ALIGNMENT or ALIGNMENT)
                text = ctypes.pointer(mtmd.mtmd_input_text(stand_in, len(stand_in), False, True))
                parts += [mtmd.mtmd_input_part(text, None), mtmd.mtmd_input_part(None, bitmap)]
            pointers = (POINTER(mtmd.mtmd_input_part) * len(parts))(*map(ctypes.pointer, parts))
            resources.callback(mtmd.mtmd_input_chunks_free, chunks := mtmd.mtmd_input_chunks_init())
            with runtime.native_call() as call:
                status = mtmd.mtmd_tokenize_from_parts(self._context, chunks, pointers, len(parts), False)
            if status:
                sizes = ", ".join(dict.fromkeys(f"{shape.width} by {shape.height}" for shape in shapes))
                raise EdgespecError(f"{self.path.name} cannot take an image of {sizes}: {call.reason}. Resize it.")
            yield self._by_image(chunks)

    def encode(self, tile: TileChunk, should_stop: Callable[[], bool]) -> Rows | None:
        """`should_stop` is asked about once a layer, and may take its time. None if it said so."""
        self._should_stop, self._nodes = should_stop, 0
        with runtime.native_call() as call:
            status = self._mtmd.mtmd_encode_chunk(self._context, tile.handle)
        if should_stop():
            return None
        if status:
            raise SetupError(
                f"llama.cpp could not encode an image with {self.path}: {call.reason}. "
                "If memory is short, send a smaller image, or lower `Loading.image_max_tokens`."
            )
        return np.ctypeslib.as_array(self._mtmd.mtmd_get_output_embd(self._context), (tile.cells, self.width)).copy()

    def positions(self, tile: TileChunk, first: int) -> NDArray[np.int32]:
        """With M-RoPE: each cell's time, row, column and a fourth number, as four rows."""
        places = (self._mtmd.mtmd_decoder_pos * tile.cells)()
        image = self._mtmd.mtmd_input_chunk_get_tokens_image(tile.handle)
        self._mtmd.mtmd_helper_image_get_decoder_pos(image, first, places)
        return np.frombuffer(places, np.int32).reshape(-1, 4).T[[0, 2, 1, 3]]  # libmtmd gives the column first

    def _load(self, placement: Placement, model: int) -> int:
        mtmd, kernels = self._mtmd, placement.kernels
        mtmd.mtmd_log_set(runtime.on_log, None)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = params.print_timings = params.warmup = False
        params.n_threads, params.cb_eval = placement.threads, self._watcher
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.image_max_tokens = placement.image_max_tokens or -1
        self._attachment = kernels.attachment(placement.threads, is_encoder=True) if kernels else None
        loading = kernels.loading(self._attachment) if kernels and self._attachment else nullcontext()
        with runtime.native_call() as call, loading:
            context: int | None = mtmd.mtmd_init_from_file(os.fsencode(self.path), model, params)
            if context and call.raised:
                mtmd.mtmd_free(context)
        if context:
            return context
        if "image_max_pixels" in call.reason:
            raise SettingsError(f"{self.path.name} needs more tokens for an image. Raise `image_max_tokens`.")
        raise SetupError(f"Cannot load {self.path}: {call.reason}. {TOO_NEW if 'unknown' in call.reason else DAMAGED}")

    def _probe(self, max_tokens: int | None) -> None:
        """libmtmd has no call that tells what its tiles are like."""
        with self.chunks([Shape(0, *size) for size in PROBES]) as images:
            square, *_ = by_probe = [tiles_in(chunks) for chunks in images]
        tiles = [tile for of_probe in by_probe for tile in of_probe]
        self.has_grids = any(tile.positions < tile.cells for tile in tiles)
        self.widest = int(PROBE_MARGIN * max(tile.cells for tile in tiles)) if self.attends_both_ways else 0
        cells = sum(tile.cells for tile in square)
        if max_tokens and cells > max_tokens + 2 * math.isqrt(max_tokens) + 2:  # some add a cell to each row
            raise SettingsError(
                f"{self.path.name} cannot follow `image_max_tokens`: its own rules give an image up to {cells:,} "
                "tokens. Leave it out."
            )

    def _by_image(self, chunks: int) -> list[Chunks]:
        """A stand-in for a text begins each image's chunks."""
        mtmd, images, is_in_gap = self._mtmd, list[Chunks](), False
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk = mtmd.mtmd_input_chunks_get(chunks, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) != TEXT_CHUNK:
                sizes = mtmd.mtmd_input_chunk_get_n_tokens(chunk), mtmd.mtmd_input_chunk_get_n_pos(chunk)
                images[-1].append(TileChunk(chunk, *sizes))
                is_in_gap = False
                continue
            tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count := c_size_t()))
            for token in tokens[: count.value]:
                if token != self._end_token[0]:
                    images[-1].append(token)
                elif not is_in_gap:
                    images.append([])
                is_in_gap = token == self._end_token[0]
        return images

    def _watch(self, node: int, is_asking: bool, _: object) -> bool:
        """ggml asks of each node whether to come back once it is computed, and then whether to go on."""
        if not is_asking:
            self._nodes = 0
            return not self._should_stop()
        self._nodes += 1
        return self._nodes >= MOST_NODES or runtime.function("ggml_op_desc", c_char_p, c_void_p)(node) in ATTENTION


def tiles_in(chunks: Chunks) -> list[TileChunk]:
    return [chunk for chunk in chunks if isinstance(chunk, TileChunk)]
