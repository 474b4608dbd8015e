"""A model whose logits depend on all that its cache really holds, so that a rollback bug changes its text."""

import functools

import numpy as np

VOCAB = 4


@functools.lru_cache(maxsize=100_000)
def true_logits(history):
    return np.random.default_rng([*history, len(history)]).normal(0, 1, VOCAB).astype(np.float32)


def opposite_logits(history):
    return -true_logits(history)


def close_logits(history):
    return true_logits(history) + np.float32(0.7) * true_logits((*history, 99))


class FakeModel:
    vocab_size = VOCAB
    max_rollback = None

    def __init__(self, logits_after=true_logits, context_size=1000):
        self.logits_after = logits_after
        self.context_size = context_size
        self.tokens = []
        self.branches_scored = 0

    def feed(self, tokens, outputs, branches=()):
        self.tokens += tokens
        self.branches_scored += len(branches)
        assert len(self.tokens) + len(branches) <= self.context_size and outputs <= len(tokens)
        histories = [tuple(self.tokens[:end]) for end in range(len(self.tokens) - outputs + 1, len(self.tokens) + 1)]
        for branch in branches:
            histories.append((*histories[branch.parent], branch.token))
        return np.array([self.logits_after(history) for history in histories])

    def truncate(self, length):
        del self.tokens[length:]

    def expect(self, tokens):
        pass
