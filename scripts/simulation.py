"""Runs the real planner and round against recorded logits, on a simulated machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgespec.decoding.round import generate
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.lookup import Lookup
from edgespec.drafters.recycle import Recycle
from edgespec.model import Branch, Logits
from edgespec.planner.adaptive import AutoPlanner
from edgespec.planner.allocator import Limits
from edgespec.planner.experience import Experience
from edgespec.planner.fixed import ChainPlanner
from edgespec.replies import Stats
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Sampling

# What a pass of each width costs, in one-token passes.
MACHINES: dict[str, Callable[[int], float]] = {
    "flat": lambda width: max(1.0, width / 16),
    "knee": lambda width: max(1 + 0.02 * (width - 1), 0.22 + 0.17 * width),  # memory-bound up to five tokens
    "staircase": lambda width: 1 + 0.7 * ((width - 1) // 4),
    "steep": lambda width: 1 + 0.45 * (width - 1),  # like the stock kernels
    "linear": float,
}
NOISE = 0.08
Top = Sequence[tuple[int, float]]  # the best tokens at a position, with their logits


@dataclass(frozen=True)
class Recording:
    category: str
    prompt: list[int]
    target: list[Top]  # before each token of the target's greedy reply
    draft: list[Top]

    @property
    def text(self) -> list[int]:
        return self.prompt + [top[0][0] for top in self.target]


class Clock:
    def __init__(self, seed: int) -> None:
        self.now = 0.0  # what the planner sees, with noise
        self.exact = 0.0  # what a run is judged by
        self._rng = np.random.default_rng(seed)

    def __call__(self) -> float:
        return self.now

    def spend(self, seconds: float) -> None:
        self.now += seconds * self._rng.normal(1, NOISE)
        self.exact += seconds


class Replayed:
    """A model that knows the recorded text.

    Off that text a draft answers as it did at the same position, since only its confidence matters there. A target
    says nothing of use, so `recycle` learns less than it would in a real run.
    """

    context_size = 1 << 20
    max_rollback = None

    def __init__(
        self, vocab_size: int, size: float, cost: Callable[[int], float], clock: Clock, is_target: bool
    ) -> None:
        self.vocab_size, self.tokens, self.passes = vocab_size, [], []
        self._size, self._cost, self._clock, self._is_target = size, cost, clock, is_target

    def play(self, recording: Recording) -> None:
        self._text, self._start = recording.text, len(recording.prompt)
        self._tops = recording.target if self._is_target else recording.draft

    def feed(self, tokens: Sequence[int], outputs: int, branches: Sequence[Branch] = ()) -> Logits:
        self.tokens += tokens
        self.passes.append((len(self.tokens), len(tokens) + len(branches)))
        self._clock.spend(self._size * self._cost(len(tokens) + len(branches)))
        texts = [self.tokens[:end] for end in range(len(self.tokens) - outputs + 1, len(self.tokens) + 1)]
        for branch in branches:
            texts.append([*texts[branch.parent], branch.token])
        logits = np.tile(np.linspace(-100, -101, self.vocab_size, dtype=np.float32), (len(texts), 1))
        for row, text in zip(logits, texts, strict=True):
            if not self._is_target or text == self._text[: len(text)]:
                for token, logit in self._tops[min(len(text) - self._start, len(self._tops) - 1)]:
                    row[token] = logit
        return logits

    def truncate(self, length: int) -> None:
        del self.tokens[length:]

    def checkpoint(self) -> None: ...

    def expect(self, tokens: Sequence[int]) -> None: ...


class Simulation:
    """One engine's life on one machine. The draft has `draft_size` of the target's cost; 0 leaves it out."""

    def __init__(self, machine: str, vocab_size: int, draft_size: float = 0.11, seed: int = 0) -> None:
        self.clock, self.experience, self._cost = Clock(seed), Experience(), MACHINES[machine]
        self.target = Replayed(vocab_size, 1, self._cost, self.clock, is_target=True)
        self.draft = Replayed(vocab_size, draft_size, self._cost, self.clock, is_target=False)
        self.drafters = [DraftModel(self.draft, vocab_size, draft_size)] * bool(draft_size) + [Lookup(), Recycle()]

    def run(self, recording: Recording, length: int | None = None) -> tuple[float, Stats]:
        """The speed-up over plain decoding, from the first token to the last. Only costs carry over between runs."""
        self.experience.forget_acceptance()
        for drafter in self.drafters:
            drafter.forget()
        for model in (self.target, self.draft):
            model.play(recording)
        planner = AutoPlanner(self.drafters, self.experience, Limits(lambda _: False), self.clock)
        if length is not None:
            planner = ChainPlanner(self.drafters[:1], length, lambda _: False)
        sampler, counts = Sampler(Sampling(temperature=0, max_tokens=len(recording.target)), True), Stats()
        tokens, self.times = [], []
        for token in generate(self.target, planner, recording.prompt, sampler, counts, self.clock):
            tokens.append(token.id)
            self.times.append(self.clock.exact)
        if recording.prompt + tokens != recording.text:
            raise AssertionError("speculation changed the text")
        return (len(tokens) - 1) / (self.times[-1] - self.times[0]), counts
