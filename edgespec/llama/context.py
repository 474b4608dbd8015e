"""A model's weights and its llama.cpp context, behind the Model protocol."""

import ctypes
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace

import llama_cpp
import numpy as np

from edgespec.errors import EdgespecError, SetupError
from edgespec.kernels.recurrent import RecurrentLayers
from edgespec.llama import adapters, long_rope, runtime
from edgespec.llama.attached import Attached
from edgespec.llama.cache.logged_states import LoggedStates
from edgespec.llama.cache.sequences import MAX_BRANCHES, BatchToken, Sequences, sequences_for
from edgespec.llama.cache.slot import LlamaSlot
from edgespec.llama.cache.states import States, StockStates
from edgespec.llama.cache.traits import is_recurrent, traits_of
from edgespec.llama.cache.window import accept_sequences
from edgespec.llama.files.architectures import WITHOUT_CHOICE_OF_OUTPUTS
from edgespec.llama.files.header import Header
from edgespec.llama.files.model_file import load_model
from edgespec.llama.heads.trace import Taps, Trace, view
from edgespec.llama.placement import Placement, make_model_context, model_params
from edgespec.llama.threads import ThreadPool
from edgespec.llama.tokens.vocabulary import Vocabulary
from edgespec.llama.vision.encoder import Cells, ImageEncoder
from edgespec.llama.vision.projector import Projector
from edgespec.machine import cpu
from edgespec.model import MAX_OUTPUTS, Feed, Logits, PassCancelledError
from edgespec.tiles import piece_length

WATCHED_WIDTH = 17  # a pass of this many tokens or more can be stopped halfway, as kernels/src/ggml/program.cpp knows
ABORTED = 2  # llama_decode's status
SEQUENCES_OF_A_TOKEN = MAX_BRANCHES + 2  # at most: the leaves that it leads to, and its slot's own


def by_output(batch: list[BatchToken]) -> list[list[BatchToken]]:
    """The tokens without logits, and then those with. A text's outputs are its last tokens, so its order stays."""
    parts = ([token for token in batch if token.is_output == wanted] for wanted in (False, True))
    return [part for part in parts if part]


def is_piece_of_a_tile(feeds: Sequence[Feed]) -> bool:
    """Whether they are just that, and so fit for one pass."""
    tokens = feeds[0].tokens
    return len(feeds) == 1 and tokens[0] < 0 and piece_length(tokens, 0, len(tokens)) == len(tokens)


class LlamaModel:
    def __init__(
        self,
        file: Header,
        placement: Placement,
        progress: Callable[[float], None] = lambda _: None,
        pool: ThreadPool | None = None,
    ) -> None:
        """A draft is given its target's `pool`, and must be closed first."""
        self.path, self.size = file.path, file.size
        self.placement = placement
        self.vocab_size = file.vocab_size
        self.context_size, self.cache_size, self.chunk = placement.context_size, placement.cache_size, placement.chunk
        self.has_long_rope = long_rope.has_long_rope(file)
        self.rotates_long = long_rope.is_long(file, placement.cache_size)

        self._chooses_outputs = file.architecture not in WITHOUT_CHOICE_OF_OUTPUTS
        self.notices: list[str] = []

        self.attached = Attached(placement, self.vocab_size)
        with ExitStack() as resources:
            self.pool = pool or resources.enter_context(closing(ThreadPool(placement.threads)))
            with self.attached.loading():
                self.model = load_model(self.path, model_params(file, placement), progress)
                resources.callback(llama_cpp.llama_model_free, self.model)
                loaded = adapters.load(placement.adapters, self.model)
            self.vocabulary = Vocabulary(llama_cpp.llama_model_get_vocab(self.model), file.tokens)
            self.images: ImageEncoder | None = None
            self.projector_error: SetupError | None = None  # text needs none, so its owner decides what follows
            if placement.projector:
                self._load_projector(resources)
            self._batch = llama_cpp.llama_batch_init(self.placement.widest_pass, 0, SEQUENCES_OF_A_TOKEN)
            resources.callback(llama_cpp.llama_batch_free, self._batch)
            self._recurrent: RecurrentLayers | None = None
            context = resources.enter_context(ExitStack())
            if not self._open_context(file, loaded, context, placement.on_our_kernels):
                context.close()
                self._open_context(file, loaded, context, on_our_kernels=False)
            self._resources = resources.pop_all()
        self.window: int = llama_cpp.llama_model_n_swa(self.model)
        self.kernels = self.attached.name
        if placement.on_our_kernels and not self.cache.can_fork:
            self.notices.append(
                f"edgespec's kernels lack the recurrent layers of {self.path.name}, so llama.cpp runs those. "
                "It answers one request at a time, and speculation may change its text."
            )
        self._make_slots(placement.slots if self.cache.can_fork else 1)

    @functools.cached_property
    def arithmetic(self) -> object:
        """Tells apart the builds and machines that may round its keys, values and states differently."""
        kernels = self.placement.kernels if self.kernels != "stock" else None
        if not kernels:
            return cpu.identity()
        are_states_ours = self.cache.can_fork  # those of llama.cpp have another layout too
        return hashlib.sha256(kernels.path.read_bytes()).hexdigest(), self.placement.is_all_on_cpu, are_states_ours

    @property
    def batch_invariant(self) -> bool:
        is_all_ours = self.attached.ran_everything and not self.placement.offloaded_layers
        return is_all_ours and self.attached.kept_order and self.cache.can_fork

    def keep_slots_only_if_exact(self) -> None:
        """Leaves one slot, unless a trial pass shows that texts cannot change each other's logits."""
        if len(self.slots) > 1:
            self.slots[0].feed([0, 0], 1)
            self._sequences.clear()
            self._make_slots(len(self.slots) if self.batch_invariant else 1)

    def run(self, feeds: Sequence[Feed], cancelled: Callable[[], bool] | None = None) -> list[Logits]:
        """An image's cells get passes of their own, before the others."""
        self._settle([self.slots[feed.slot.number] for feed in feeds])
        rows = [feed.outputs + len(feed.branches) for feed in feeds]
        if self.images and not is_piece_of_a_tile(feeds):
            feeds = [f._replace(tokens=self.slots[f.slot.number].read_images(f.tokens, cancelled)) for f in feeds]
        if feeds := [feed for feed in feeds if feed.tokens]:
            self._run_pass(feeds, cancelled)
        logits = self._logits(sum(rows))
        return [logits[end - count : end] for count, end in zip(rows, itertools.accumulate(rows), strict=True)]

    def expect(self, tokens: Sequence[int]) -> None:
        if not any(slot.tokens for slot in self.slots):
            self.attached.shortlist.clear()
        self.attached.shortlist.add(tokens)

    def close(self) -> None:
        with runtime.native_call():
            self._resources.close()

    def _run_pass(self, feeds: Sequence[Feed], cancelled: Callable[[], bool] | None) -> None:
        rows, width = sum(feed.outputs + len(feed.branches) for feed in feeds), sum(feed.width for feed in feeds)
        assert rows <= MAX_OUTPUTS and 0 < width <= self.placement.widest_pass
        slots = [self.slots[feed.slot.number] for feed in feeds]
        cells = self.images.cells(slots[0], feeds[0].tokens, slots[0].positions) if self.images else None
        slots[0].free_window_cells(width)
        for slot in slots:
            slot.is_unsettled = True
        batch = self._sequences.lay_out(feeds, starts := [slot.positions.after(len(slot.tokens)) for slot in slots])
        with self.states.changing(feeds) if isinstance(self.states, LoggedStates) else nullcontext():
            for part in [batch] if self._chooses_outputs else by_output(batch):
                self._decode(part, cancelled, cells)

        states, first = self._taps.of_last_pass(len(batch)) if self._taps else None, 0
        for slot, feed, start in zip(slots, feeds, starts, strict=True):
            drops_tree = feed.branches and not self.batch_invariant
            if drops_tree and not self._sequences.cut_branches(slot.number, start):
                raise EdgespecError(
                    f"llama.cpp could not take a tree back from {self.path}. Use `Speculation.draft_length`."
                )
            if slot.trace and states is not None:
                slot.trace.record(len(slot.tokens), feed, states[first : first + feed.width])
            slot.record(feed.tokens)
            slot.is_unsettled = False
            first += feed.width

    def _load_projector(self, resources: ExitStack) -> None:
        words = self.vocabulary
        try:
            projector = Projector(self.placement, self.model, (words.eos, words.spelling(words.eos)))
        except SetupError as error:
            self.projector_error = error
            return
        resources.callback(projector.close)
        self.images = ImageEncoder(projector)
        resources.callback(self.images.forget)
        self.placement = replace(self.placement, widest_tile=projector.widest, has_grids=projector.has_grids)
        if projector.has_grids:
            self.attached.expect_grids()

    def _open_context(self, file: Header, loaded: list[object], resources: ExitStack, on_our_kernels: bool) -> bool:
        """False if its recurrent states were to be ours, and cannot be."""
        placement = self.placement
        traits = traits_of(self.model, placement.rollback_states, on_our_kernels)
        with self.attached.loading():
            self.context, _, self.window_cache = make_model_context(file, self.model, placement, traits)
            resources.callback(llama_cpp.llama_free, self.context)
        if loaded:
            adapters.apply(placement.adapters, loaded, self.context)
        self.pool.serve_context(self.context)
        self.cache = traits_of(self.model, llama_cpp.llama_n_rs_seq(self.context), on_our_kernels)
        self._taps = Taps(self.model, self.context, placement.taps) if placement.taps else None
        self.attached.follow(llama_cpp.llama_get_memory(self.context))
        return not (traits.can_fork and is_recurrent(self.model)) or self._take_over_states()

    def _take_over_states(self) -> bool:
        """A first pass shows the kernels the graph, and computes nothing.

        llama.cpp makes room for its graphs in that pass too, which it can do only for as many sequences as it has
        states. So the context accepts more only afterwards.
        """
        if not (layers := self.attached.take_over_states(self.context, self.placement.slots)):
            return False
        self._decode([BatchToken(0, 0, [0], is_output=True)], None)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        if layers.state_bytes and accept_sequences(self.context, sequences_for(self.placement.slots)):
            self._recurrent = layers
        return bool(self._recurrent)

    def _make_slots(self, count: int) -> None:
        window, stock = self.window, None if self.cache.can_fork else StockStates(self.context)
        self.states: States | None = LoggedStates(self._recurrent, count) if self._recurrent else stock
        self._sequences = Sequences(llama_cpp.llama_get_memory(self.context), count, bool(window), self.window_cache)
        traces = (Trace(self._taps.width) if self._taps else None for _ in range(count))
        self.slots: list[LlamaSlot] = [
            LlamaSlot(self, number, self.context, self._sequences, window, trace, self.states, self.images)
            for number, trace in enumerate(traces)
        ]

    def _settle(self, fed: list[LlamaSlot]) -> None:
        """Settling a recurrent state may lose tokens. A slot that is about to be `fed` reads them again."""
        held = [(slot, slot.tokens.copy()) for slot in fed if slot.is_unsettled]
        for slot in self.slots:
            if slot.is_unsettled:
                slot.settle()
        for slot, tokens in held:
            slot.feed(tokens[len(slot.tokens) :], 0)

    def _decode(
        self, batch: list[BatchToken], cancelled: Callable[[], bool] | None, cells: Cells | None = None
    ) -> None:
        """`cells` take the place of the batch's tokens and positions."""
        native = self._fill_batch(batch, cells)
        watched = len(batch) >= WATCHED_WIDTH
        # Without outputs, the last layer needs no more than its keys and values.
        is_unread = not (self._taps or self.placement.watcher or any(token.is_output for token in batch))
        with runtime.native_call(chatty=watched) as call, self.attached.only_filling_cache(is_unread):
            if is_whole := bool(cells and cells.is_whole):
                llama_cpp.llama_set_causal_attn(self.context, False)
            try:
                if watched:
                    status = self._watched_pass(native, lambda: bool(call.raised or (cancelled and cancelled())))
                else:
                    status = llama_cpp.llama_decode(self.context, native)
            finally:
                if is_whole:
                    llama_cpp.llama_set_causal_attn(self.context, True)
        if status == ABORTED:
            raise PassCancelledError
        if self.attached.refused:
            raise SetupError(
                f"{self.path} uses its weights or its KV cache in a way that edgespec's kernels lack. "
                "Use `Loading.kernels` stock."
            )
        if status != 0:
            raise SetupError(
                f"llama.cpp could not run {self.path}: {call.reason} (status {status}). "
                "If memory is short, lower `Loading.context_size`."
            )

    def _watched_pass(self, batch: object, should_stop: Callable[[], bool]) -> int:
        """A wide pass takes seconds on a small machine, so ggml asks between its nodes whether to stop."""
        callback = llama_cpp.ggml_abort_callback(lambda _: should_stop())
        llama_cpp.llama_set_abort_callback(self.context, callback, None)
        status: int = llama_cpp.llama_decode(self.context, batch)
        llama_cpp.llama_set_abort_callback(self.context, llama_cpp.ggml_abort_callback(), None)
        if status == ABORTED and self.cache.max_rollback is not None:
            self.slots[0].lose_state()  # only some of its layers have moved on
        return status

    def _logits(self, rows: int) -> Logits:
        if not rows:
            return np.empty((0, self.vocab_size), np.float32)
        return view(llama_cpp.llama_get_logits(self.context), rows, self.vocab_size)

    def _fill_batch(self, entries: list[BatchToken], cells: Cells | None) -> object:
        """Returns a llama_batch."""
        batch = self._batch
        batch.n_tokens = len(entries)
        tokens, positions, wanted = batch.token, batch.pos, batch.logits
        counts, sequences = batch.n_seq_id, batch.seq_id
        for index, entry in enumerate(entries):
            tokens[index], positions[index], wanted[index] = entry.token, entry.position, entry.is_output
            counts[index] = len(entry.sequences)
            for place, sequence in enumerate(entry.sequences):
                sequences[index][place] = sequence
        if not cells:
            return batch
        rows = cells.rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        places = cells.positions.ctypes.data_as(ctypes.POINTER(llama_cpp.llama_pos))
        return llama_cpp.llama_batch(len(entries), None, rows, places, counts, sequences, wanted)
