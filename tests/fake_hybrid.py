"""A recurrent model whose state is the text that has really gone into it, under the real slots."""

import mmap

import numpy as np
from fakes import VOCAB, FakeModel

from edgespec.llama.cache.slot import LlamaSlot
from edgespec.model import CacheTraits, PassCancelledError

STATE_SIZE = 8192  # bytes


def packed(tokens, size):
    buffer = mmap.mmap(-1, size)
    buffer[: len(tokens)] = bytes(token + 1 for token in tokens)
    return buffer


def unpacked(buffer):
    return [byte - 1 for byte in buffer[:].rstrip(b"\0")]


class FakeStates:
    """As on our kernels, a state goes back only among the tokens with logits of its last pass."""

    is_in_sequence = False

    def __init__(self, slots):
        self.texts, self.floors, self.copies = [[] for _ in range(slots)], [0] * slots, 0

    def size(self, slot):
        return STATE_SIZE

    def least(self, slot, length):
        return self.floors[slot]

    def cut(self, slot, length):
        if 0 < length < self.floors[slot]:
            return False
        del self.texts[slot][length:]
        self.floors[slot] = min(self.floors[slot], length)
        return True

    def keep_branch(self, feed, row):
        lost, branch = feed.way_to(row)
        text = self.texts[feed.slot.number]
        text[len(text) - lost :] = branch

    def copy(self, slot, length):
        assert length >= self.floors[slot]
        self.copies += 1
        return packed(self.texts[slot][:length], STATE_SIZE)

    def load(self, slot, length, state):
        self.texts[slot], self.floors[slot] = unpacked(state), length
        return True


class FakeCells:
    """In place of llama.cpp's sequences."""

    window_cache = None

    def __init__(self, slots):
        self.texts, self.branches = [[] for _ in range(slots)], {}

    def cut(self, slot, length):
        del self.texts[slot][length:]
        return True

    def share(self, source, slot, length):
        self.texts[slot] = self.texts[source][:length]

    def keep_branch(self, slot, branch, start, end):
        self.texts[slot] = self.branches[slot][branch]

    def clear(self):
        self.texts = [[] for _ in self.texts]

    def drop_before(self, slot, position):
        pass

    def cut_open_branches(self):
        pass


class FakeSlot(LlamaSlot):
    def _sequence_size(self):
        return len(self.tokens) + 1

    def _write_sequence(self, buffer):
        buffer[:] = packed(self.model.cells.texts[self.number], len(buffer))
        return True

    def _read_sequence(self, buffer):
        self.model.cells.texts[self.number] = unpacked(buffer)
        return True


class FakeHybrid(FakeModel):
    cache = CacheTraits()

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        count = len(self.slots)
        self.states, self.cells = FakeStates(count), FakeCells(count)
        self.slots = [FakeSlot(self, number, 0, self.cells, 0, None, self.states, None) for number in range(count)]
        self.failure = None  # that stops the next pass halfway

    @property
    def tokens_read(self):
        return sum(len(feed.tokens) for feeds in self.passes for feed in feeds)

    def run(self, feeds, cancelled=None):
        if self.failure or (cancelled and cancelled()):
            failure, self.failure = self.failure or PassCancelledError, None
            for slot, tokens, *_ in feeds:
                self.cells.texts[slot.number] += tokens
                self.states.texts[slot.number] += tokens[:1]
                self.states.floors[slot.number], slot.is_unsettled = self.context_size + 1, True
            raise failure
        return super().run(feeds)

    def _read(self, feed):
        number = feed.slot.number
        state, cells = self.states.texts[number], self.cells.texts[number]
        assert cells == feed.slot.tokens and not feed.slot.is_unsettled
        state += feed.tokens
        cells += feed.tokens
        self.states.floors[number] = min(len(state) - feed.outputs, feed.committed or len(state))
        feed.slot.record(feed.tokens)
        texts = [state[:end] for end in range(len(state) - feed.outputs + 1, len(state) + 1)]
        for branch in feed.branches:
            texts.append([*texts[branch.parent], branch.token])
        self.cells.branches[number] = texts[feed.outputs :]
        return np.array(list(map(self.logits_after, texts)), np.float32).reshape(len(texts), VOCAB)
