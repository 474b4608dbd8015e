"""How much of a long text a draft reads, and when. The clock is simulated, so nothing here is timed."""

import itertools

import numpy as np
import pytest
from helpers import AUTO, PLAIN, ask
from tiny_models import TOKENS, write_eagle

from edgespec.chat.prompt import Prompt
from edgespec.decoding.round import Drafting
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.draft_view import LONGEST
from edgespec.engine.caching.prefix_cache import PrefixCache
from edgespec.engine.request import Request
from edgespec.engine.scheduler import Scheduler
from edgespec.errors import EdgespecError
from edgespec.evaluation.function_model import FunctionModel
from edgespec.model import UNSALTED, CacheScope
from edgespec.planner.experience import Experience
from edgespec.planner.planner import CATCHING_UP, Planner
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Sampling
from scripts.planner.simulation import MACHINES, PASS, Clock, Times

VOCAB = 251


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB, length).tolist()


class Timed(FunctionModel):
    """Each token decides the next one, so a draft is right whatever it sees."""

    def __init__(self, clock, cost):
        super().__init__(lambda text: 5 * (np.arange(VOCAB) == (text[-1] + 1) % VOCAB), VOCAB, 1 << 14, slots=2)
        self._clock, self.cost, self.passes = clock, cost, []

    def run(self, feeds, cancelled=None):
        logits, width, seen = super().run(feeds), sum(feed.width for feed in feeds), len(feeds[0].slot.tokens)
        self.passes.append((width, seen))
        self._clock.spend(self.cost(width, seen))
        return logits


class Pair:
    """A target and a draft whose costs have been learned. `reading` and `attending` make the draft dearer."""

    def __init__(self, reading=1.0, attending=0.0):
        def draft_cost(width, seen):
            return 0.1 * MACHINES["knee"](width) * (reading if width > 32 else 1) * (1 + attending * seen / LONGEST)

        self.clock = Clock(seed=0)
        self.target = Timed(self.clock, lambda width, _: MACHINES["knee"](width))
        self.draft = Timed(self.clock, draft_cost)
        self.drafters = [DraftModel(PrefixCache(self.draft), VOCAB, size=0.1)]
        self.planner = Planner(Experience(), self.clock)
        self.scheduler = Scheduler(PrefixCache(self.target), self.planner)
        self.answer(prompt_of(200, seed=99), 100)

    def answer(self, prompt, tokens, length=None, scope=UNSALTED):
        self.draft.passes.clear()
        sampler, drafting = Sampler(Sampling(temperature=0, max_tokens=tokens), True), Drafting(self.drafters, length)
        self.scheduler.run(request := Request(Prompt(tuple(prompt)), sampler, drafting, Times(self.clock), scope=scope))
        assert request.text[len(prompt) :] == [(prompt[-1] + 1 + at) % VOCAB for at in range(tokens)]
        return request

    def idle(self, text):
        self.draft.passes.clear()
        read_while_idle(self.planner, Drafting(self.drafters, None), self.target.slots[0], text)

    @property
    def read(self):
        """Tokens of backlogs, since the last request began."""
        return sum(width for width, _ in self.draft.passes if width > 16)

    @property
    def seen(self):
        return max(seen for _, seen in self.draft.passes)


def read_while_idle(planner, drafting, slot, text):
    drafting.begin(slot)
    drafting.follow(Prompt(tuple(text)))
    pieces = sum(1 for _ in itertools.takewhile(bool, (planner.read_while_idle(drafting, text) for _ in range(100))))
    drafting.release(text)
    assert pieces < 100
    return pieces


def test_after_a_long_prompt_the_draft_reads_its_start_and_its_end_and_the_reply_is_nearly_as_fast():
    pair, prompt = Pair(), prompt_of(8000)
    short, long = (pair.answer(text, 128).output.times for text in (prompt_of(30, seed=1), prompt))
    assert 128 <= pair.read < 700 and long[-1] - long[0] < 1.25 * (short[-1] - short[0])
    assert max(np.diff(long)) * PASS < 2 * CATCHING_UP
    held = max((slot.tokens for slot in pair.draft.slots), key=len)
    assert held[:64] == prompt[:64] and held[-250:-130] in (prompt[end - 120 : end] for end in range(7980, 8001))


def test_it_reads_less_where_reading_is_dear_or_the_reply_is_short_and_nothing_where_none_pays():
    def read(tokens, **costs):
        (pair := Pair(**costs)).answer(prompt_of(3000), tokens)
        return pair.read

    assert read(128, reading=0.04) > 2 * read(128) and read(128, reading=0.04) > 2 * read(30, reading=0.04) > 0
    assert read(5) == 0


def test_a_window_stays_short_where_attention_makes_steps_dear():
    def seen(attending):
        (pair := Pair(attending=attending)).answer(prompt_of(900), 1000)
        pair.answer(prompt_of(3000, seed=1), 1800)
        return np.mean([seen for _, seen in pair.draft.passes])

    assert seen(attending=4) < 800 and seen(attending=0) > 1000


def test_the_next_turn_reads_only_what_is_new_unless_that_is_long_or_it_may_not_share():
    pair = Pair()
    text = pair.answer(prompt_of(5000), 128).text
    text = pair.answer(text + prompt_of(70, seed=1), 128).text
    assert 60 <= pair.read <= 80
    text = pair.answer(text + prompt_of(1200, seed=2), 128).text
    assert 128 <= pair.read < 700
    for scope in (CacheScope("salt"), CacheScope("salt", reuses=False)):
        pair.answer(text, 128, scope=scope)
        assert pair.draft.passes[0] == (64, 64)


def test_a_chain_of_fixed_length_sees_the_same_whatever_was_read_before():
    """Under the rejection rule, a seed's text depends on the guesses."""
    used, fresh, prompt = Pair(reading=5), Pair(), prompt_of(3000)
    used.answer(prompt, 128)
    for pair in (used, fresh):
        pair.answer(prompt, 10, length=3)
    assert used.seen == fresh.seen > LONGEST / 2


def test_what_was_read_while_idle_is_not_read_again():
    pair, prompt = Pair(), prompt_of(5000)
    pair.idle(prompt[:-100])
    assert 400 < pair.read < 600
    pair.idle(prompt[:-5])
    assert 80 < pair.read < 100
    assert pair.answer(prompt, 128).stats.accepted > 64 and pair.read == 0 and pair.seen > 600


def test_a_draft_that_fails_while_idle_only_stops_reading(monkeypatch):
    def fail(*_):
        raise EdgespecError("no memory")

    pair = Pair()
    with monkeypatch.context() as patch:
        patch.setattr(pair.draft, "run", fail)
        pair.idle(prompt_of(500))
    assert pair.answer(prompt_of(500), 50).stats.accepted


@pytest.mark.parametrize("kind", ["llama", "granite4-h", "foreign", "eagle"])
def test_real_drafts_read_while_idle_and_leave_a_long_texts_reply_as_it_is(tiny, engine, kernels, tmp_path, kind):
    drafts = {
        "foreign": lambda: tiny(tokens=[*TOKENS[:-50], *reversed(TOKENS[-50:])]),
        "eagle": lambda: write_eagle(tmp_path / "head.gguf"),
    }
    model = engine(tiny(), drafts.get(kind, lambda: tiny(kind))(), context_size=512, parallel=1, always_plans=True)
    prompt, models = model.encode("one two three, " * 40)[:300], model.models
    plain = ask(model, prompt, PLAIN, max_tokens=60, ignore_eos=True)
    pieces = [read_while_idle(models.planner, models.speculator.drafting(AUTO), model.slot, prompt) for _ in range(2)]
    assert pieces[0] > 2 and pieces[1] <= (kind == "foreign")  # whose last word is not settled
    assert ask(model, prompt, AUTO, max_tokens=60, ignore_eos=True).tokens == plain.tokens
