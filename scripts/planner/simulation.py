"""Runs the real planner and scheduler against recorded logits, on a simulated machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from edgespec.chat.prompt import Prompt
from edgespec.decoding.round import Drafting, Token
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.draft_view import BLOCKS, LEAST_BLOCKS, LONGEST
from edgespec.drafters.lookup import Lookup
from edgespec.drafters.recycle import Recycle
from edgespec.engine.caching.prefix_cache import PrefixCache
from edgespec.engine.request import Request
from edgespec.engine.scheduler import Scheduler
from edgespec.evaluation.function_model import FunctionModel
from edgespec.model import Feed, Logits
from edgespec.planner.experience import Experience
from edgespec.planner.planner import Planner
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
PASS = 0.04  # seconds, of the target over one token
NOISE = 0.08
SLOTS = 16
BLOCK = LONGEST // BLOCKS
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
        self.now = 0.0  # the seconds that the planner sees, with noise
        self.exact = 0.0  # the passes that a run is judged by
        self._rng = np.random.default_rng(seed)

    def __call__(self) -> float:
        return self.now

    def spend(self, passes: float) -> None:
        self.now += PASS * passes * self._rng.normal(1, NOISE)
        self.exact += passes


class Replayed(FunctionModel):
    """A model that knows the recorded texts, and tells them apart by their prompts.

    Off its text a draft answers as it did at the same position, since only its confidence matters there. A target
    says nothing of use, so `recycle` learns less than it would in a real run.
    """

    def __init__(self, vocab_size: int, cost: Callable[[int], float], clock: Clock, is_target: bool) -> None:
        super().__init__(self._logits_after, vocab_size, context_size=1 << 20, slots=SLOTS)
        self.passes: list[tuple[int, int]] = []  # the length of the first text after each, and its width
        self._cost, self._clock, self._is_target = cost, clock, is_target
        self._unlikely = np.linspace(-100, -101, vocab_size, dtype=np.float32)

    def play(self, recordings: Sequence[Recording]) -> None:
        self._recordings = [(recording, recording.text) for recording in recordings]

    def run(self, feeds: Sequence[Feed], cancelled: Callable[[], bool] | None = None) -> list[Logits]:
        logits, width = super().run(feeds), sum(feed.width for feed in feeds)
        self.passes.append((len(feeds[0].slot.tokens), width))
        self._clock.spend(self._cost(width))
        return logits

    def _logits_after(self, text: list[int]) -> Logits:
        recording, whole, dropped = self._find(text)
        tops = recording.target if self._is_target else recording.draft
        row = self._unlikely.copy()
        if not self._is_target or text == whole[: len(text)]:
            for token, logit in tops[min(len(text) + dropped - len(recording.prompt), len(tops) - 1)]:
                row[token] = logit
        return row

    def _find(self, text: list[int]) -> tuple[Recording, list[int], int]:
        """Its recording and that one's text, and how many tokens a draft has left out of it."""
        for recording, whole in self._recordings:
            if self._is_target or len(text) < LEAST_BLOCKS * BLOCK:
                if text[: len(recording.prompt)] == recording.prompt:
                    return recording, whole, 0
                continue
            for dropped in range(0, len(whole), BLOCK):
                if text[: 2 * BLOCK] == whole[:BLOCK] + whole[BLOCK + dropped : 2 * BLOCK + dropped]:
                    return recording, whole, dropped
        raise AssertionError("the text was not recorded")


@dataclass
class Times:
    """A request's output: when each token came."""

    clock: Clock
    times: list[float] = field(default_factory=list)

    def push(self, token: Token) -> bool:
        self.times.append(self.clock.exact)
        return False


class Simulation:
    """One engine's life on one machine. The draft has `draft_size` of the target's cost; 0 leaves it out."""

    def __init__(self, machine: str, vocab_size: int, draft_size: float = 0.11, seed: int = 0) -> None:
        self.clock, self.experience, cost = Clock(seed), Experience(), MACHINES[machine]
        self.target = Replayed(vocab_size, cost, self.clock, is_target=True)
        self.draft = Replayed(vocab_size, lambda width: draft_size * cost(width), self.clock, is_target=False)
        draft = DraftModel(PrefixCache(self.draft), vocab_size, draft_size)
        self.drafters = [draft] * bool(draft_size) + [Lookup(), Recycle()]

    def run(self, recording: Recording, length: int | None = None) -> tuple[float, Stats]:
        """The speed-up over plain decoding, from the first token to the last. Only costs carry over between runs."""
        speed, (stats,) = self.run_together([recording], length)
        return speed, stats

    def run_together(self, recordings: Sequence[Recording], length: int | None = None) -> tuple[float, list[Stats]]:
        """The same for several requests at once, from when all have their first token."""
        self.experience.forget_acceptance()
        for drafter in self.drafters:
            drafter.forget()
        for model in (self.target, self.draft):
            model.play(recordings)
        (cache := PrefixCache(self.target)).clear()
        scheduler, requests = Scheduler(cache, Planner(self.experience, self.clock)), []
        for recording in recordings:
            sampler = Sampler(Sampling(temperature=0, max_tokens=len(recording.target)), coupled=True)
            drafting = Drafting(self.drafters if length is None else self.drafters[:1], length)
            requests.append(Request(Prompt(tuple(recording.prompt)), sampler, drafting, Times(self.clock)))
            scheduler.add(requests[-1])
        while not all(request.is_over for request in requests):
            scheduler.step()
        if [request.text for request in requests] != [recording.text for recording in recordings]:
            raise AssertionError("speculation changed the text")
        self.times = sorted(time for request in requests for time in request.output.times)
        start = max(request.output.times[0] for request in requests)
        speed = sum(time > start for time in self.times) / (self.times[-1] - start)
        return speed, [request.stats for request in requests]
