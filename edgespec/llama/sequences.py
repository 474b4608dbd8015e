"""Lays a chain and its branches out as llama.cpp sequences that share their prefix, and cuts them again.

Sequence 0 is the text. Each leaf of a branch borrows another sequence for one pass. Those keep the committed
text between passes, so that each pass shares only the few tokens that are new.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import llama_cpp

from edgespec.model import Branch

MAX_SEQUENCES = 16


@dataclass
class Slot:
    token: int
    position: int
    sequences: list[int]


def lay_out(tokens: Sequence[int], start: int, outputs: int, branches: Sequence[Branch]) -> list[Slot]:
    """A token belongs to every sequence whose leaf it leads to."""
    slots = [Slot(token, start + index, [0]) for index, token in enumerate(tokens)]
    parents = list(range(-1, len(tokens) - 1))
    for branch in branches:
        parents.append(len(tokens) - outputs + branch.parent)
        slots.append(Slot(branch.token, slots[parents[-1]].position + 1, []))
    leaves = sorted(set(range(len(tokens), len(slots))) - set(parents))
    for sequence, index in enumerate(leaves, 1):
        while index >= 0:
            slots[index].sequences.append(sequence)
            index = parents[index]
    return slots


class Sequences:
    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._shared: dict[int, int] = {}  # for each borrowed sequence, how much of sequence 0 it holds

    def share(self, sequence: int, length: int) -> None:
        shared = self._shared.setdefault(sequence, 0)
        if shared < length:
            llama_cpp.llama_memory_seq_cp(self._memory, 0, sequence, shared, length)
            self._shared[sequence] = length

    def cut_branches(self, length: int) -> bool:
        """Leaves borrowed sequences only what they share of the first `length` tokens."""
        self._shared = {sequence: min(shared, length) for sequence, shared in self._shared.items()}
        return all(llama_cpp.llama_memory_seq_rm(self._memory, *entry, -1) for entry in self._shared.items())

    def cut(self, length: int) -> bool:
        return self.cut_branches(length) and bool(llama_cpp.llama_memory_seq_rm(self._memory, 0, length, -1))

    def clear(self) -> None:
        self._shared = {}
        llama_cpp.llama_memory_clear(self._memory, False)
