"""An embedding model's weights and its llama.cpp context: tokens go in, and one pooled state for each text comes out.

The context begins with room for one pass of short texts, and grows when a longer text comes. A causal model reads such
a text in pieces, through its KV cache. Any other must read it in one pass.
"""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from edgespec.errors import EdgespecError, SetupError
from edgespec.llama import adapters, long_rope, runtime
from edgespec.llama.attached import Attached
from edgespec.llama.cache.traits import is_recurrent
from edgespec.llama.files.header import Header
from edgespec.llama.files.model_file import load_model
from edgespec.llama.files.purpose import POOLINGS
from edgespec.llama.heads import head_formats
from edgespec.llama.heads.trace import view
from edgespec.llama.placement import CACHE_BYTES, CACHE_TYPES, Placement, make_context, model_params
from edgespec.llama.threads import ThreadPool
from edgespec.llama.tokens.marks import is_wordpiece, marks_of
from edgespec.llama.tokens.vocabulary import Vocabulary
from edgespec.llama.tokens.wordpiece import WordPiece
from edgespec.machine import memory
from edgespec.model import PassCancelledError

PASS_WIDTH = 512  # tokens. llama.cpp fills a mask of their square, and wider passes multiply no faster
TEXTS_IN_A_PASS = 32
ABORTED = 2  # llama_decode's status
POOLING_TYPES = {name: number for number, name in POOLINGS.items()}
Floats = NDArray[np.float32]


class Encoded(NamedTuple):
    tokens: NDArray[np.int32]  # with the model's marks
    second: int | None = None  # of a pair: where its second text begins


class TokenTypes:
    """BERT adds one row to the first text of a pair, and another to the second. llama.cpp adds the first to both.

    So a pair enters a pass as its embeddings, with the difference already added.
    """

    def __init__(self, file: Header) -> None:
        first, second = file.values("token_types.weight")[:2]
        self._difference, self._kind = second - first, file.tensors["token_embd.weight"].number
        self._table = file.data("token_embd.weight").copy()

    @staticmethod
    def are_in(file: Header) -> bool:
        types = file.tensors.get("token_types.weight")
        return is_wordpiece(file) and types is not None and types.shape[0] > 1

    def embeddings(self, text: Encoded) -> Floats:
        import gguf  # slow to import

        rows = gguf.dequantize(self._table[text.tokens], gguf.GGMLQuantizationType(self._kind)).astype(np.float32)
        if text.second is not None:
            rows[text.second :] += self._difference
        return rows


def bytes_for(file: Header, placement: Placement, cells: int, width: int, has_cache: bool) -> float:
    """Roughly, for a text of so many cells in passes of that width: the KV cache, two masks, and a layer's states."""
    cached = sum(head_formats.kv_heads(file)) * sum(head_formats.head_sizes(file)) if has_cache else 0
    states = 8 * file.count("embedding_length") + 3 * file.count("feed_forward_length")
    return cells * (cached * CACHE_BYTES[placement.cache_type] + 4 * width) + 4 * width * states


class Encoder:
    """One thread at a time may run it. Any may tokenise."""

    def __init__(
        self, file: Header, placement: Placement, pooling: str, reads_pairs: bool, progress: Callable[[float], None]
    ) -> None:
        self._file, self._placement, self._pooling = file, placement, pooling
        self._pooling_type = POOLING_TYPES[pooling]
        self._types = TokenTypes(file) if reads_pairs and TokenTypes.are_in(file) else None
        self._attached, self._cells = Attached(placement, file.vocab_size, is_encoder=True), 0
        with ExitStack() as resources:
            self._pool = resources.enter_context(closing(ThreadPool(placement.threads)))
            with self._attached.loading():
                self._model = load_model(file.path, model_params(file, placement), progress)
                resources.callback(llama_cpp.llama_model_free, self._model)
                self._adapters = adapters.load(placement.adapters, self._model)
            self._check_kind()
            self._context_resources = resources.enter_context(ExitStack())
            self._open_first_context()
            vocab = llama_cpp.llama_model_get_vocab(self._model)
            self.vocabulary, self.marks = Vocabulary(vocab, file.tokens), marks_of(file, vocab)
            self.tokenize: Callable[[str], list[int]] = self.vocabulary.encode_text
            if is_wordpiece(file):
                self.tokenize = WordPiece(file).encode
            self.width: int = llama_cpp.llama_model_n_embd_out(self._model)
            labels = range(llama_cpp.llama_model_n_cls_out(self._model))
            self.labels: list[bytes | None] = [llama_cpp.llama_model_cls_label(self._model, i) for i in labels]
            self.run([Encoded(np.zeros(2, np.int32))] * (2 if self.packs else 1))  # shows whether it can pack
            self._resources = resources.pop_all()

    @property
    def kernels(self) -> str:
        return self._attached.name

    def close(self) -> None:
        with runtime.native_call():
            self._resources.close()

    def has_room(self, texts: int, tokens: int) -> bool:
        """Whether one call of `run` takes so many texts, with so many tokens in all."""
        return texts == 1 or (self.packs and texts <= TEXTS_IN_A_PASS and tokens <= PASS_WIDTH)

    def run(self, texts: Sequence[Encoded], cancelled: Callable[[], bool] = lambda: False) -> Floats:
        """A row for each text, which the other texts cannot change. Only a long text can be `cancelled`."""
        size = sum(len(text.tokens) for text in texts)
        assert self.has_room(len(texts), size)
        if size > self._cells:
            self._grow(size)
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, False)
        watch = cancelled if size > PASS_WIDTH else None
        states = self._in_pieces(texts[0], watch) if watch and self._reads_pieces else self._pass(texts, 0, watch)
        if len(texts) > 1 and not (self._attached.ran_everything and self._attached.kept_order):
            self.packs = False  # ggml's own kernels round by the width of the pass
            return np.concatenate([self.run([text]) for text in texts])
        if not np.isfinite(states).all():
            raise SetupError(f"{self._file.path} gives numbers that are not finite. Download or convert it again.")
        return states

    def _check_kind(self) -> None:
        model, file = self._model, self._file
        translates = llama_cpp.llama_model_has_encoder(model) and llama_cpp.llama_model_has_decoder(model)
        has_text = llama_cpp.llama_vocab_type(llama_cpp.llama_model_get_vocab(model))
        if translates or llama_cpp.llama_model_is_diffusion(model) or file.setting("decision.type") or not has_text:
            raise EdgespecError(f"{file.path} ({file.architecture}) neither embeds nor reranks. Choose another model.")

    def _open_first_context(self) -> None:
        """Only a context tells how the model attends."""
        self._reads_pieces = False
        self._open_context(PASS_WIDTH)
        self.has_cache = bool(self._memory) and self._file.architecture != "llama-embed"  # which never fills its own
        is_causal = runtime.function("llama_get_causal_attn", ctypes.c_bool, ctypes.c_void_p)(self._context)
        self._reads_pieces = self.has_cache and is_causal
        # llama.cpp's mean is a product over the whole pass, so it rounds by a text's place there. Its only way to give
        # each token's state also computes each token's logits, if the model has any.
        if self._pooling == "mean" and not self._memory:
            self._pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
            self._open_context(PASS_WIDTH)
        is_averaged_there = self._pooling_type == llama_cpp.LLAMA_POOLING_TYPE_MEAN
        self.packs = self._placement.on_our_kernels and not is_averaged_there and not is_recurrent(self._model)
        if long_rope.has_long_rope(self._file):  # a context that grew would change the rotations
            self._grow(self._placement.context_size)

    def _grow(self, size: int) -> None:
        cells = max(PASS_WIDTH, min(1 << (size - 1).bit_length(), self._placement.context_size))
        if (needed := self._bytes_for(cells) - self._bytes_for(self._cells)) > (available := memory.available()):
            raise SetupError(
                f"A text of {size:,} tokens needs {memory.in_words(needed)} more, and {memory.in_words(available)} "
                "is free. Split the text, or cut it to a lower `context_size`."
            )
        self._open_context(cells)

    def _bytes_for(self, cells: int) -> float:
        width = PASS_WIDTH if self._reads_pieces else cells
        return bytes_for(self._file, self._placement, cells, width, self.has_cache)

    def _open_context(self, cells: int) -> None:
        self._context_resources.close()
        self._cells, placement = 0, self._placement
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = cells
        params.n_batch = params.n_ubatch = PASS_WIDTH if self._reads_pieces else cells
        params.n_seq_max = 1 if is_recurrent(self._model) else TEXTS_IN_A_PASS
        params.n_threads = params.n_threads_batch = placement.threads
        params.type_k = params.type_v = CACHE_TYPES[placement.cache_type]
        params.embeddings, params.pooling_type = True, self._pooling_type
        params.kv_unified = params.swa_full = params.no_perf = True
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        with self._attached.loading():
            self._context, _ = make_context(self._file, self._model, params)
            self._context_resources.callback(llama_cpp.llama_free, self._context)
        if self._adapters:
            adapters.apply(placement.adapters, self._adapters, self._context)
        self._pool.serve_context(self._context)
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._attached.follow(self._memory)
        self._cells = cells

    def _in_pieces(self, text: Encoded, cancelled: Callable[[], bool]) -> Floats:
        starts = range(0, len(text.tokens), PASS_WIDTH)
        pieces = [text.tokens[start : start + PASS_WIDTH] for start in starts]
        states = [self._pass([Encoded(piece)], start, cancelled) for piece, start in zip(pieces, starts, strict=True)]
        if self._pooling == "mean":
            return np.asarray(np.average(states, 0, [len(piece) for piece in pieces]), np.float32)
        return states[0 if self._pooling == "cls" else -1]

    def _pass(self, texts: Sequence[Encoded], start: int, cancelled: Callable[[], bool] | None) -> Floats:
        sizes = [len(text.tokens) for text in texts]
        numbers = np.repeat(np.arange(len(texts), dtype=np.int32), sizes)
        arrays: dict[str, NDArray[Any]] = {  # by the fields of a llama_batch
            "pos": np.concatenate([np.arange(start, start + size, dtype=np.int32) for size in sizes]),
            "n_seq_id": np.ones_like(numbers),
            "seq_id": numbers.ctypes.data + numbers.itemsize * np.arange(len(numbers), dtype=np.uintp),
            "logits": np.ones(len(numbers), np.int8),
        }
        if self._types:
            arrays["embd"] = np.concatenate([self._types.embeddings(text) for text in texts])
        else:
            arrays["token"] = np.concatenate([text.tokens for text in texts])
        batch = llama_cpp.llama_batch(n_tokens=len(numbers))
        for name, array in arrays.items():
            setattr(batch, name, array.ctypes.data_as(type(getattr(batch, name))))
        self._decode(batch, cancelled)

        if self._pooling_type != llama_cpp.LLAMA_POOLING_TYPE_NONE:
            pointers = (llama_cpp.llama_get_embeddings_seq(self._context, number) for number in range(len(texts)))
            return np.concatenate([view(pointer, 1, self.width) for pointer in pointers])
        states = view(llama_cpp.llama_get_embeddings(self._context), len(numbers), self.width)
        return np.stack([part.mean(0) for part in np.split(states, np.cumsum(sizes[:-1], dtype=int))])

    def _decode(self, batch: object, cancelled: Callable[[], bool] | None) -> None:
        callback = llama_cpp.ggml_abort_callback(*([lambda _: cancelled()] if cancelled else []))
        llama_cpp.llama_set_abort_callback(self._context, callback, None)
        with runtime.native_call() as call:
            status = llama_cpp.llama_decode(self._context, batch)
        if status == ABORTED:
            raise PassCancelledError
        if self._attached.refused:
            raise SetupError(
                f"{self._file.path} uses its weights in a way that edgespec's kernels lack. "
                "Use `Loading.kernels` stock."
            )
        if status != 0:
            raise SetupError(f"llama.cpp could not run {self._file.path}: {call.reason} (status {status}).")
