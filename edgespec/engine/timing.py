"""Times passes of loaded models, for reports. The planner learns its costs from real rounds instead."""

import time

import numpy as np

from edgespec.model import Model, rewind

CONTEXT = 128  # tokens before each pass
TURNS = 9
WIDEST = 33


def time_passes(target: Model, draft: Model | None, widest: int) -> dict[str, list[float]]:
    """Median seconds. The passes take turns, because a machine's speed drifts."""
    passes = [(target, width) for width in range(1, widest + 1)] + ([(draft, 1)] if draft else [])
    for model in filter(None, (target, draft)):
        for other in model.slots[1:]:  # they might leave too few cells
            other.truncate(0)
    times, rng = np.zeros((TURNS, len(passes))), np.random.default_rng(0)
    for turn in times:
        for index, (model, width) in enumerate(passes):
            text = [token % model.vocab_size for token in range(max(1, min(CONTEXT, model.context_size - widest)))]
            slot = model.slots[0]
            slot.feed(rewind(slot, text)[:-1], 0)
            slot.checkpoint()  # or a recurrent model might read the context again for each pass
            tokens = rng.integers(model.vocab_size, size=width).tolist()  # equal ones would wake the same experts
            started = time.perf_counter()
            slot.feed(tokens, width)
            turn[index] = time.perf_counter() - started
    seconds = (np.median(times / times[:, :1], axis=0) * np.median(times[:, 0])).tolist()
    return {"target": seconds[:widest]} | ({"draft": seconds[widest:]} if draft else {})
