"""Chooses the layers that a model misses least."""

from collections.abc import Callable, Collection, Sequence

RECHECKED = 3  # layers tried again before each further drop


def evaluations(candidates: int, drops: int) -> int:
    return candidates + sum(min(RECHECKED, candidates - done) for done in range(1, drops))


def choose_layers(candidates: Sequence[int], drops: int, agreement: Callable[[Collection[int]], float]) -> list[int]:
    """Greedy, one layer at a time.

    Layers stand in for each other, so a layer's harm must be measured with the earlier drops in place. Harm rarely
    shrinks, so only the layers that did least harm when last tried are tried again.
    """
    kept_share = {layer: agreement([layer]) for layer in candidates}  # of the agreement before the drop
    scores, dropped = dict(kept_share), []
    while True:
        dropped.append(best := max(scores, key=scores.__getitem__))
        del kept_share[best]
        if len(dropped) == drops:
            return sorted(dropped)
        before = max(scores[best], 1e-9)
        hopeful = sorted(kept_share, key=kept_share.__getitem__, reverse=True)[:RECHECKED]
        scores = {layer: agreement([*dropped, layer]) for layer in hopeful}
        kept_share.update({layer: score / before for layer, score in scores.items()})
