"""Times the steps of a model's layer for MTP, with its shortlist and without, beside the passes of the model itself.

A pass of the model comes before each round of steps, so that the layer's weights are as cold as in a reply.
With one thread it takes the thread's own time, which other programs disturb less.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import median

import numpy as np

from edgespec.cli import files
from edgespec.drafters.base import Drafter, Question
from edgespec.drafters.layer import LayerDrafter
from edgespec.engine.loading.loader import Models
from edgespec.llama.heads.layer_head import LayerHead
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Loading, Sampling

SAMPLERS = {
    "greedy": Sampler(Sampling(temperature=0), True),
    "default": Sampler(Sampling(), True),
    "penalties": Sampler(Sampling(presence_penalty=1.5), True),
    "no top-k": Sampler(Sampling(top_k=0), True),
}
NEW_TOKENS = 3  # of a round


class Timer:
    def __init__(self, threads: int) -> None:
        self._clock = time.thread_time if threads == 1 else time.perf_counter
        self.seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    @contextmanager
    def timing(self, work: str, column: str) -> Iterator[None]:
        started = self._clock()
        yield
        self.seconds[work][column].append(self._clock() - started)


def time_steps(timer: Timer, column: str, drafter: Drafter, text: list[int]) -> None:
    steps = {"first step of a round": [()], "next step, 1 node": [(1,)]}
    steps |= {f"next step, {count} nodes": [(10 * count + n,) for n in range(count)] for count in (2, 4)}
    for work, (path, *companions) in steps.items():
        with timer.timing(work, column):
            drafter.prepare([Question(drafter, text, path, SAMPLERS["greedy"], 1, tuple(companions))], 0)
    for name, sampler in SAMPLERS.items():
        with timer.timing(f"sampler, {name}", column):
            drafter.guess(text, (), sampler)


def measure(models: Models, whole: LayerHead, prompt: int, rounds: int) -> Timer:
    slot, timer = models.target.slots[0], Timer(models.target.placement.threads)
    drafters = {"shortlist": models.speculator.drafters["mtp"], "whole": LayerDrafter("mtp", whole, slot, 1)}
    tokens = np.random.default_rng(0).integers(0, min(models.target.vocab_size, 16_000), prompt + NEW_TOKENS * rounds)
    with timer.timing(f"reading {prompt} tokens", "model"):
        slot.feed(tokens[: prompt - 1].tolist(), 0)
    for column, drafter in drafters.items():
        with timer.timing(f"reading {prompt} tokens", column):
            drafter.read_ahead(tokens[:prompt].tolist(), prompt)
    for index, end in enumerate(range(prompt + NEW_TOKENS, len(tokens) + 1, NEW_TOKENS)):
        text, column = tokens[:end].tolist(), list(drafters)[index % 2]
        slot.feed(text[len(slot.tokens) : -2], 0)
        with timer.timing("next step, 1 node", "model"):
            [logits] = slot.feed(text[-2:-1], 1)
        for name, sampler in SAMPLERS.items():
            with timer.timing(f"sampler, {name}", "model"):
                sampler.choose(logits, text)
        time_steps(timer, column, drafters[column], text)
    return timer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--prompt", type=int, default=512, help="its number of tokens")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    loading = Loading(context_size=args.prompt + NEW_TOKENS * args.rounds + 8, threads=args.threads, parallel=1)
    with closing(Models(files.find_models(args.model)[0], None, loading, print)) as models:
        if "mtp" not in models.speculator.drafters:
            parser.error(f"{args.model} has no layer for MTP")
        with closing(LayerHead(models.file, models.target, replace(models.target.placement, taps=()))) as whole:
            timer = measure(models, whole, args.prompt, args.rounds)
    columns = "shortlist", "whole", "model"
    print(f"{'Median milliseconds':<24}", *(f"{column:>10}" for column in columns))
    for work, seconds in timer.seconds.items():
        print(f"{work:<24}", *(f"{1e3 * median(seconds[c]):10.2f}" if c in seconds else " " * 10 for c in columns))


if __name__ == "__main__":
    main()
