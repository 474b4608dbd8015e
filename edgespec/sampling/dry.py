"""DRY, "don't repeat yourself": penalises a token that would extend a repetition, the more the longer that is."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from edgespec.model import Logits
from edgespec.sampling.places import Ids, locate
from edgespec.settings import Sampling

# For each token that has a breaker or its beginning: the tokens that would have to follow, for each such breaker.
Breakers = dict[int, set[tuple[int, ...]]]
LARGEST_PENALTY = 1e30
LONGEST_TAIL, LONGEST_REPETITION = 20, 4096  # tokens


def find_breakers(texts: Sequence[str], pieces: Sequence[bytes], encode: Callable[[str], list[int]]) -> Breakers:
    breakers: Breakers = defaultdict(set)
    for text in texts:
        whole = text.encode(errors="replace")
        tails = {text[:cut].encode(errors="replace"): text[cut:] for cut in range(1, len(text))}
        encoded = {head: tuple(encode(tail)[:LONGEST_TAIL]) for head, tail in tails.items()}
        for token in (token for token, piece in enumerate(pieces) if whole[0] in piece):
            if whole in pieces[token]:
                breakers[token].add(())
            else:
                breakers[token].update(tail for head, tail in encoded.items() if pieces[token].endswith(head))
    return dict(breakers)


def penalize_repetitions(
    logits: Logits, window: Sequence[int], settings: Sampling, breakers: Breakers, ids: Ids | None = None
) -> Logits:
    lengths = repetitions(window, min(since_breaker(window, breakers), LONGEST_REPETITION))
    logits = logits.copy()
    found, places = locate(lengths, logits, ids)
    for (token, length), place in zip(itertools.compress(lengths.items(), found), places, strict=True):
        if length >= settings.dry_allowed_length and () not in breakers.get(token, ()):
            growth = (length - settings.dry_allowed_length) * math.log(settings.dry_base)
            logits[place] -= settings.dry_multiplier * math.exp(min(growth, math.log(LARGEST_PENALTY)))
    return logits


def since_breaker(window: Sequence[int], breakers: Breakers) -> int:
    """The tokens after the last breaker. No repetition reaches across one."""
    for start in range(len(window), 0, -1):
        tails = breakers.get(window[start - 1], ())
        if found := [len(tail) for tail in tails if tuple(window[start : start + len(tail)]) == tail]:
            return len(window) - start - max(found)
    return len(window)


def repetitions(window: Sequence[int], longest: int) -> dict[int, int]:
    """For each token, the length of the longest end of the window that it has followed before."""
    tokens, lengths = np.array(window), dict[int, int]()
    places = np.arange(len(tokens))  # of the tokens that may follow such an end
    for length in range(1, longest + 1):
        places = places[places >= length]
        if not len(places := places[tokens[places - length] == tokens[-length]]):
            break
        lengths |= dict.fromkeys(tokens[places].tolist(), length)
    return lengths
