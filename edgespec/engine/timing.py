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
    times = np.zeros((TURNS, len(passes)))
    for turn in times:
        for index, (model, width) in enumerate(passes):
            text = [token % model.vocab_size for token in range(max(1, min(CONTEXT, model.context_size - widest)))]
            model.feed(rewind(model, text)[:-1], 0)
            started = time.perf_counter()
            model.feed(text[-1:] * width, width)
            turn[index] = time.perf_counter() - started
    seconds = (np.median(times / times[:, :1], axis=0) * np.median(times[:, 0])).tolist()
    return {"target": seconds[:widest]} | ({"draft": seconds[widest:]} if draft else {})
