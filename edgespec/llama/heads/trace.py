"""The target's hidden states, kept for the heads that draft from them."""

import ctypes
import functools
from collections.abc import Sequence

import llama_cpp
import numpy as np

from edgespec.model import Feed, States

LAST_STATE = -1  # the tap for the state that the model itself hands to multi-token prediction


def view(pointer: "ctypes._Pointer[ctypes.c_float]", rows: int, width: int) -> States:
    """Of llama.cpp's memory, valid until its next pass."""
    return view_at(ctypes.addressof(pointer.contents), rows, width)


@functools.lru_cache(maxsize=256)
def view_at(address: int, rows: int, width: int) -> States:
    floats = (ctypes.c_float * width * rows).from_address(address)
    return np.frombuffer(memoryview(floats), np.float32).reshape(rows, width)


class Taps:
    """Reads the inputs of some layers, side by side, after each pass.

    A tap is a layer's number, or LAST_STATE. The number after the last layer stands for that layer's output.
    """

    def __init__(self, model: int, context: int, taps: Sequence[int]) -> None:
        self._context, self._taps = context, taps
        inner, last = llama_cpp.llama_model_n_embd(model), llama_cpp.llama_model_n_embd_out(model)
        self._widths = [last if tap == LAST_STATE else inner for tap in taps]
        self.width: int = sum(self._widths)
        for tap in taps:
            if tap == LAST_STATE:
                llama_cpp.llama_set_embeddings_nextn(context, True, False)
            else:
                llama_cpp.llama_set_embeddings_layer_inp(context, tap, True)

    def of_last_pass(self, tokens: int) -> States:
        parts = [
            llama_cpp.llama_get_embeddings_nextn(self._context)
            if tap == LAST_STATE
            else llama_cpp.llama_get_embeddings_layer_inp(self._context, tap)
            for tap in self._taps
        ]
        return np.hstack([view(part, tokens, width) for part, width in zip(parts, self._widths, strict=True)])


class Trace:
    """The tapped states of one slot: a row for each of its tokens.

    Slots that share a prefix share its rows, so all of them together have no more rows than the KV cache has cells.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._rows: list[States] = []  # each has memory of its own, which is freed when no slot has it any more
        self._start = 0  # of the last pass
        self._branches: dict[tuple[int, ...], States] = {}  # of that pass, by the tokens from its start

    def record(self, start: int, feed: Feed, states: States) -> None:
        tokens, outputs, branches = feed.tokens, feed.outputs, feed.branches
        self._rows[start:] = [row.copy() for row in states[: len(tokens)]]
        paths = [tuple(tokens[:end]) for end in range(len(tokens) - outputs + 1, len(tokens) + 1)] if branches else []
        for branch in branches:
            paths.append((*paths[branch.parent], branch.token))
        self._start, self._branches = start, dict(zip(paths[outputs:], states[len(tokens) :], strict=True))

    def cut(self, length: int) -> None:
        del self._rows[length:]
        if length <= self._start:
            self._branches = {}

    def share(self, source: "Trace", length: int) -> None:
        self._rows = source._rows[:length]

    def saved_size(self, length: int) -> int:
        return length * self._width * ctypes.sizeof(ctypes.c_float)

    def save(self, length: int) -> States:
        return np.array(self._rows[:length], np.float32).reshape(length, self._width)

    def restore(self, rows: States) -> None:
        self._rows = [row.copy() for row in rows]

    def take_branch(self, text: list[int], start: int) -> bool:
        """Says whether the last pass scored all the text from `start` on as a branch, and if so takes its rows."""
        paths = [tuple(text[self._start : position + 1]) for position in range(start, len(text))]
        if is_scored := all(path in self._branches for path in paths):
            self._rows[start:] = [self._branches[path].copy() for path in paths]
        return is_scored

    def before_last(self, text: list[int], cached: int, held: int) -> Sequence[States] | None:
        """The rows of all tokens but the last. The cache has `held` tokens, and the first `cached` are the text's."""
        # An accepted branch may not be in the cache yet, but its states were computed.
        is_known = cached >= len(text) - 1 or (cached == held and self.take_branch(text[:-1], cached))
        return self._rows[: len(text) - 1] if is_known else None
