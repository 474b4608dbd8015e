"""A model whose logits depend on all that its cache really holds, so that a rollback bug changes its text."""

import functools
import zlib

import numpy as np

from edgespec.chat.prompt import Prompt
from edgespec.decoding.round import Drafting
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.lookahead import Lookahead
from edgespec.drafters.lookup import Lookup
from edgespec.drafters.recycle import Recycle
from edgespec.engine.caching.prefix_cache import PrefixCache, cells_in
from edgespec.engine.request import Request
from edgespec.engine.scheduler import Scheduler
from edgespec.evaluation.function_model import FunctionModel
from edgespec.model import MAX_OUTPUTS
from edgespec.planner.costs import MAX_WIDTH, Curve
from edgespec.planner.experience import TARGET, Experience
from edgespec.planner.planner import Planner
from edgespec.replies import Stats
from edgespec.sampling.sampler import Sampler

VOCAB = 4


@functools.lru_cache(maxsize=100_000)
def true_logits(history):
    seed = [*history, len(history)] if len(history) < 16 else zlib.crc32(bytes(history))  # long seeds are slow
    return np.random.default_rng(seed).normal(0, 1, VOCAB).astype(np.float32)


def opposite_logits(history):
    return -true_logits(history)


def close_logits(history):
    return true_logits(history) + np.float32(0.7) * true_logits((*history, 99))


class FakeModel(FunctionModel):
    """It refuses a pass that llama.cpp would refuse."""

    def __init__(self, logits_after=true_logits, context_size=1000, slots=1):
        super().__init__(lambda text: logits_after(tuple(text)), VOCAB, context_size, slots)
        self.passes = []  # the feeds of each

    @property
    def branches_scored(self):
        return sum(len(feed.branches) for feeds in self.passes for feed in feeds)

    def run(self, feeds, cancelled=None):
        width = sum(feed.width for feed in feeds)
        assert 0 < width <= self.chunk and cells_in(self.slots) + width <= self.cache_size
        assert sum(feed.outputs + len(feed.branches) for feed in feeds) <= MAX_OUTPUTS
        assert len({feed.slot for feed in feeds}) == len(feeds)
        for slot, tokens, outputs, branches, _ in feeds:
            assert len(slot.tokens) + len(tokens) + len(branches) <= self.context_size and outputs <= len(tokens)
        self.passes.append(feeds)
        return super().run(feeds)


class RestlessPlanner(Planner):
    """On a machine whose costs change with every pass, so that its trees do too."""

    def __init__(self):
        super().__init__(Experience(), clock=lambda: 0.0)
        self._rng = np.random.default_rng(0)

    def plan(self, *arguments):
        slope = self._rng.choice([0, 0.03, 0.15])
        shape = {width: 1 + slope * (width - 1) for width in range(1, MAX_WIDTH + 1)}
        self.experience.costs[TARGET].curves[0] = Curve(1e9, shape)
        self.experience.forget_acceptance()
        return super().plan(*arguments)


class StopAfter:
    """A request's output."""

    def __init__(self, count):
        self._count, self.tokens = count, []

    def push(self, token):
        self.tokens.append(token.id)
        return len(self.tokens) == self._count


class FakeEngine:
    """The real scheduler, planner and drafters, on fake models."""

    def __init__(self, methods=(), length=None, draft_logits=opposite_logits, target=None, **caching):
        self.target = target = target or FakeModel()
        self.draft = FakeModel(draft_logits, target.context_size, len(target.slots))
        known = [DraftModel(PrefixCache(self.draft), VOCAB, size=0.01), Lookup(), Recycle(), Lookahead()]
        self._drafters, self._length = [drafter for drafter in known if drafter.name in methods], length
        self.cache = PrefixCache(target, **caching)
        self.scheduler = Scheduler(self.cache, RestlessPlanner())

    def request(self, prompt, sampling, coupled=True, stats=None, stop_after=None):
        drafting = Drafting(self._drafters, self._length) if self._drafters else Drafting()
        return Request(
            Prompt(tuple(prompt)), Sampler(sampling, coupled), drafting, StopAfter(stop_after), stats or Stats()
        )

    def run_together(self, requests):
        for request in requests:
            self.scheduler.add(request)
        while not all(request.is_over for request in requests):
            self.scheduler.step()
