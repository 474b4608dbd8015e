"""Finds tokens in a row of logits. A draft's row may be shorter than the vocabulary, or hold only a shortlist of it."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from edgespec.model import Logits

Ids = NDArray[np.intp]


def locate(tokens: Collection[int] | Ids, logits: Logits, ids: Ids | None) -> tuple[NDArray[np.bool_], Ids]:
    """Which of the tokens have a logit, and the places of those.

    `ids` are the tokens that the logits are for, in rising order. None stands for 0, 1, 2 and so on.
    """
    wanted = tokens if isinstance(tokens, np.ndarray) else np.fromiter(tokens, np.intp)
    if ids is None:
        found = wanted < len(logits)
        return found, wanted[found]
    places = ids.searchsorted(wanted)
    found = ids.take(places, mode="clip") == wanted
    return found, places[found]
