"""One layer that drafts from the target's hidden states: EAGLE-3, or MTP from the target's file or from its own.

Both read pairs. Pair i is token i with the target's state at token i - 1. It gives logits for token i + 1, and a state
that stands in for the target's in pair i + 1. llama.cpp's common/speculative.cpp defines the two formats.

Some of these graphs cannot pick the rows that are outputs. So a step is one pass without outputs, for the pairs that
only the KV cache needs, and one with an output for each node of a tree. On our kernels the first computes nothing but
keys and values.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import llama_cpp
import numpy as np

from edgespec.kernels.shortlist import Shortlist
from edgespec.llama.context import LlamaModel
from edgespec.llama.files import architectures
from edgespec.llama.files.header import Header
from edgespec.llama.heads.head_context import ENCODE, HeadContext, as_row
from edgespec.llama.heads.head_formats import EAGLE
from edgespec.llama.heads.pairs import HeldPairs, Path, seen_of
from edgespec.llama.placement import Placement
from edgespec.model import MAX_OUTPUTS, Logits, States, shared_length
from edgespec.sampling.places import Ids

LANES = 4  # nodes of one slot's tree in a pass, at most


class Reading(NamedTuple):
    slot: int
    text: list[int]
    states: Sequence[States]  # the target's, of each token but the last


class Step(NamedTuple):
    """Asks what follows a text and then a path."""

    reading: Reading
    path: Path
    guessed: Sequence[States]  # the head's own state before each token of the path


class Output(NamedTuple):
    logits: Logits
    ids: Ids | None  # the tokens that they are for; None if that is all
    state: States


class Pair(NamedTuple):
    sequences: Sequence[int]
    position: int
    token: int
    state: States
    is_guessed: bool = False  # whether the state is the head's own


class Layer(HeadContext):
    first_pair = 0

    def __init__(self, file: Header, target: LlamaModel, placement: Placement, twin: HeadContext | None = None) -> None:
        lanes = 1 if file.architecture in architectures.WITH_UNFORKABLE_MTP else LANES
        super().__init__(file, target, placement, twin, lanes)
        llama_cpp.llama_set_embeddings_nextn(self._context, True, True)
        self.lanes = lanes
        self._held: dict[int, HeldPairs] = {}  # a slot is taken out while a pass may be interrupted

    def unread(self, slot: int, text: list[int]) -> int:
        """Pairs before the last."""
        return max(0, seen_of(text) - 1 - (self._held[slot].shared_with(text) if slot in self._held else 0))

    def read(self, reading: Reading, count: int) -> None:
        """The next pairs, and never the last."""
        end = seen_of(reading.text) - 1 - max(0, self.unread(reading.slot, reading.text) - count)
        held, pairs = self._follow(reading, end)
        self._fill_cache(pairs)
        self._held[reading.slot] = held

    def run(self, steps: Sequence[Step], shortlists: dict[int, Shortlist]) -> list[Output]:
        """A slot's steps are either the one after its text, or one for each of up to `lanes` paths."""
        taken: dict[int, dict[int, Path]] = defaultdict(dict)  # each slot's lanes, with the paths that they get
        books, unscored, scored = {}, [], []
        for step in steps:
            slot, end = step.reading.slot, seen_of(step.reading.text)
            if slot not in books:
                books[slot], pairs = self._follow(step.reading, end, rereads_last=not step.path)
            else:
                pairs = []
            if step.path:
                pairs += self._branch(step, books[slot], taken[slot])
            unscored += pairs[:-1]
            scored.append(pairs[-1])
        self._fill_cache(unscored)
        if shortlists:
            self._attached.shortlist.flags[:] = np.bitwise_or.reduce([shortlists[slot].flags for slot in books])
        outputs = []
        for step, (logits, state) in zip(steps, self._score(scored), strict=True):
            ids = shortlists[step.reading.slot].ids if shortlists else None
            outputs.append(Output(logits.copy() if ids is None else logits.take(ids), ids, state.copy()))
        for slot, held in books.items():
            held.paths = [taken[slot].get(lane, path) for lane, path in enumerate(held.paths)]
        self._held |= books
        return outputs

    def forget(self, slot: int) -> None:
        self._held.pop(slot, None)

    def _follow(self, reading: Reading, end: int, rereads_last: bool = False) -> tuple[HeldPairs, list[Pair]]:
        """Cuts the slot to what it shares with the text. Returns its books and its missing pairs, up to `end`."""
        slot, text, states = reading
        is_known, held = slot in self._held, self._held.pop(slot, None) or HeldPairs(self.lanes)
        sequences = range(slot * self.lanes, (slot + 1) * self.lanes)
        start = min(held.shared_with(text), end - rereads_last)
        if start == end == held.count == seen_of(text):
            return held, []
        for sequence, path in zip(sequences, held.paths, strict=True):
            if path or start < held.count or not is_known:
                llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1)
        held.text, held.count, held.paths = text, end, [()] * self.lanes
        pairs = []
        for position in range(max(start, self.first_pair), end):
            index = held.token_at(position)
            state = states[index - 1] if index else np.zeros_like(states[0])
            pairs.append(Pair(sequences, position, text[index], state))
        return held, pairs

    def _branch(self, step: Step, held: HeldPairs, taken: dict[int, Path]) -> list[Pair]:
        """Gives the path the free lane that loses least, with the cells that any lane has of it. Returns the rest."""
        first, path, depths = step.reading.slot * self.lanes, step.path, held.depths_on(step.path[:-1])
        free = (lane for lane in range(self.lanes) if lane not in taken)
        lane, known = min(free, key=lambda lane: (len(held.paths[lane]) - depths[lane], -depths[lane])), max(depths)
        fork = held.count + depths[lane]
        if depths[lane] < len(held.paths[lane]):
            llama_cpp.llama_memory_seq_rm(self._memory, first + lane, fork, -1)
        if depths[lane] < known:
            llama_cpp.llama_memory_seq_cp(
                self._memory, first + depths.index(known), first + lane, fork, held.count + known
            )
        held.paths[lane], taken[lane] = path[:known], path
        return [
            Pair([first + lane], held.count + depth, path[depth], step.guessed[depth], is_guessed=True)
            for depth in range(known, len(path))
        ]

    def _fill_cache(self, pairs: list[Pair]) -> None:
        for first in range(0, len(pairs), MAX_OUTPUTS):
            self._decode(pairs[first : first + MAX_OUTPUTS], wanted=False)

    def _score(self, pairs: list[Pair]) -> Iterator[tuple[Logits, States]]:
        """Each is valid until the next is asked for."""
        for first in range(0, len(pairs), MAX_OUTPUTS):
            self._decode(part := pairs[first : first + MAX_OUTPUTS], wanted=True)
            yield from zip(self._logits(len(part)), self._states(len(part)), strict=True)

    def _decode(self, pairs: list[Pair], wanted: bool) -> None:
        llama_cpp.llama_batch_ext_clear(self._batch)
        for (first, *others), position, token, state, _ in pairs:
            self._pair_with(index := self._add_token(first, token, position, wanted), state)
            for sequence in others:
                llama_cpp.llama_batch_ext_add_seq(self._batch, index, sequence)
        with self._attached.only_filling_cache(not wanted):
            self._process()


class EagleLayer(Layer):
    first_pair = 1

    def _pair_with(self, index: int, state: States) -> None:
        self._check_width(llama_cpp.llama_batch_ext_set_embd_token(self._batch, index, as_row(state)))

    def _decode(self, pairs: list[Pair], wanted: bool) -> None:
        fused = iter(self._fuse([pair.state for pair in pairs if not pair.is_guessed]))
        super()._decode([pair if pair.is_guessed else pair._replace(state=next(fused)) for pair in pairs], wanted)

    def _fuse(self, states: list[States]) -> list[States]:
        """The encoder makes one state of the three layers'."""
        if not states:
            return []
        llama_cpp.llama_batch_ext_clear(self._batch)
        unused = llama_cpp.llama_memory_seq_pos_max(self._memory, 0) + 1
        for offset, state in enumerate(states):
            self._add_state(0, state, unused + offset, wanted=True)
        self._process(ENCODE)
        return list(self._states(len(states)).copy())


class MtpLayer(Layer):
    context_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP

    def use_layer(self, index: int) -> None:
        llama_cpp.llama_set_nextn_layer_offset(self._context, index)


class LayerHead:
    """Where a file has several layers for MTP, layer d makes guess d of a path, and the last one makes the rest.

    Each layer has a context of its own. In a shared one, a pair might lie in different cells for different layers.
    """

    def __init__(self, file: Header, target: LlamaModel, placement: Placement) -> None:
        self._layers: list[Layer] = []
        with ExitStack() as resources:
            if file.architecture == EAGLE:
                self._layers.append(resources.enter_context(closing(EagleLayer(file, target, placement))))
            for index in range(file.count("nextn_predict_layers")):
                layer = MtpLayer(file, target, placement, twin=self._layers[0] if index else None)
                self._layers.append(resources.enter_context(closing(layer)))
                layer.use_layer(index)
            self._resources = resources.pop_all()
        first = self._layers[0]
        self.path, self.placement, self.kernels, self.lanes = file.path, first.placement, first.kernels, first.lanes
        # Each text has its own shortlist, so that its guesses neither depend on other texts nor show anything of them.
        common = placement.common_tokens if self.kernels != "stock" else None
        slots = range(len(target.slots))
        self._shortlists = {slot: Shortlist(file.vocab_size, common) for slot in slots} if common else {}
        self._listed: dict[int, list[int]] = {}  # the text of each shortlist

    def unread(self, slot: int, text: list[int]) -> int:
        """The pairs that it must read before the text's last one."""
        return self._layers[0].unread(slot, text)

    def read(self, reading: Reading, count: int) -> None:
        """That many of those."""
        for layer in self._layers:
            layer.read(reading, count)

    def run(self, steps: Sequence[Step]) -> list[Output]:
        """A slot's steps are either the one after its text, or one for each of up to `lanes` paths."""
        by_layer: dict[Layer, list[int]] = defaultdict(list)
        for index, step in enumerate(steps):
            by_layer[self._layers[min(len(step.path), len(self._layers) - 1)]].append(index)
            self._list(step.reading.slot, step.reading.text)
        outputs: dict[int, Output] = {}
        for layer, indices in by_layer.items():
            outputs |= zip(indices, layer.run([steps[index] for index in indices], self._shortlists), strict=True)
        return [outputs[index] for index in range(len(steps))]

    def forget(self, slot: int) -> None:
        self._listed.pop(slot, None)
        for layer in self._layers:
            layer.forget(slot)

    def close(self) -> None:
        self._resources.close()

    def _list(self, slot: int, text: list[int]) -> None:
        if not self._shortlists or self._listed.get(slot) is text:
            return
        listed = self._listed.pop(slot, [])
        if not listed or shared_length(listed, text) < len(listed):
            self._shortlists[slot].clear()
            listed = []
        self._shortlists[slot].add(text[len(listed) :])
        self._listed[slot] = text
