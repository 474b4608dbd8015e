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

    def __init__(self, logits_after=true_logits, context_size=1000):
        self.logits_after = logits_after
        self.context_size = context_size
        self.tokens = []

    def feed(self, tokens, outputs):
        self.tokens += tokens
        assert len(self.tokens) <= self.context_size and outputs <= len(tokens)
        ends = range(len(self.tokens) - outputs + 1, len(self.tokens) + 1)
        return np.array([self.logits_after(tuple(self.tokens[:end])) for end in ends])

    def truncate(self, length):
        del self.tokens[length:]
