"""Keeps a model from falling into an escape that it did not mean.

A key or a constant such as "größe" may be written "gr\\u00f6\\u00dfe". But a model that wanted another word finds all
allowed tokens unlikely, and a backslash the least so. It would then spell the word in escapes, which it reads badly.
"""

from collections.abc import Sequence

import numpy as np

from edgespec.model import Logits
from edgespec.sampling.sampler import Mask

MEANT = 0.05  # the model's own probability of an escape, from which it counts as meant


def without_stray_escapes(allowed: Mask, logits: Logits, backslashes: Sequence[int]) -> Mask:
    """`backslashes` are the tokens that have one. They are left out where the grammar overrules the model,
    unless they are the only way on, or the model gives them a fair chance itself.

    Not so in a free string, where a model that wants a new line should get its escape.
    """
    if allowed[: len(logits)][logits[: len(allowed)].argmax()] or np.count_nonzero(allowed) > len(allowed) // 2:
        return allowed
    others = allowed.copy()
    others[backslashes] = False
    weights = np.exp(logits - logits.max())
    escapes = [token for token in backslashes if allowed[token] and token < len(logits)]
    return others if others.any() and weights[escapes].sum() < MEANT * weights.sum() else allowed
