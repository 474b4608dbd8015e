"""Whether two models number their tokens alike."""

import functools

import numpy as np

from edgespec.llama.files.header import Header

MAX_PADDING = 1024  # tokens that only one of two compatible vocabularies has
MAX_DIFFERING_SHARE = 0.01  # related models rename a few reserved tokens


@functools.lru_cache(256)
def differences(ours: bytes, theirs: bytes) -> tuple[int, int]:
    """Of two models' token_hashes: how many differ, and the first that does."""
    size = min(len(ours), len(theirs))
    differing = np.flatnonzero(np.frombuffer(ours[:size], np.int64) != np.frombuffer(theirs[:size], np.int64))
    return len(differing), int(differing[0]) if len(differing) else -1


def count_differing(target: Header, draft: Header) -> int:
    return differences(target.token_hashes, draft.token_hashes)[0]


def is_shared(target: Header, draft: Header) -> bool:
    shared, padding = min(target.vocab_size, draft.vocab_size), abs(target.vocab_size - draft.vocab_size)
    return shared > 0 and padding <= MAX_PADDING and count_differing(target, draft) <= MAX_DIFFERING_SHARE * shared


def first_difference(target: Header, draft: Header) -> str | None:
    """In words; None if the vocabularies agree."""
    if is_shared(target, draft):
        return None
    count, first = differences(target.token_hashes, draft.token_hashes)
    if not count:
        return f"the target has {target.vocab_size:,} tokens and the draft has {draft.vocab_size:,}"
    ours, theirs = (file.tokens[first].decode(errors="replace") for file in (target, draft))
    shared = min(target.vocab_size, draft.vocab_size)
    return f"token {first} is {ours!r} in the target and {theirs!r} in the draft ({count:,} of {shared:,} differ)"
