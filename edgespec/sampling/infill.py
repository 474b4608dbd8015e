"""llama.cpp's sampler for completing code: it stops early, and offers only what it is fairly sure of."""

from collections.abc import Callable

import numpy as np

from edgespec.sampling.sampler import Distribution

LEAST_CHANCE = 0.2
MERGED = 256  # of the likeliest tokens, since the work grows with the square of their number


def narrow(
    choices: Distribution, piece: Callable[[int], bytes], is_end: Callable[[int], bool], end_of_turn: int
) -> Distribution:
    ids: list[int] = choices.ids[:MERGED].tolist()
    chances: list[float] = choices.probs[:MERGED].tolist()
    ends = {place for place, token in enumerate(ids) if is_end(token)}
    ending = sum(chances[place] for place in ends)
    if 3 * ending * len(choices.ids) > 1 - ending:
        return only(choices, sorted(ends))
    merge_prefixes(list(map(piece, ids)), chances)
    texts = [place for place, chance in enumerate(chances) if chance >= LEAST_CHANCE and place not in ends]
    if not texts:
        return Distribution.certain(end_of_turn) if end_of_turn >= 0 else choices
    least = (ending + sum(chances[place] for place in texts)) / (len(texts) + 1)
    return only(choices, sorted({*ends, *(place for place in texts if chances[place] >= least)}))


def merge_prefixes(pieces: list[bytes], chances: list[float]) -> None:
    """Where one token begins another, the likelier gets the chances of both."""
    for short, start in enumerate(pieces):
        for long, whole in enumerate(pieces):
            if start and short != long and chances[short] and chances[long] and whole.startswith(start):
                winner, loser = (long, short) if chances[long] > chances[short] else (short, long)
                chances[winner], chances[loser] = chances[winner] + chances[loser], 0


def only(choices: Distribution, places: list[int]) -> Distribution:
    probs = choices.probs[places]
    return Distribution(choices.ids[places], probs / np.sum(probs))
