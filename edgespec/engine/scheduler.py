"""The one loop that generates tokens. Each step is one pass of the target, shared by all running requests."""

from dataclasses import dataclass, field
from typing import NamedTuple

from edgespec.decoding.round import Round
from edgespec.engine.admission import Admission
from edgespec.engine.caching.checkpoints import NEAR
from edgespec.engine.caching.prefix_cache import PrefixCache
from edgespec.engine.prefill import PAUSE, Prefill
from edgespec.engine.request import Request
from edgespec.errors import EdgespecError
from edgespec.model import MAX_OUTPUTS, Feed, PassCancelledError, Slot
from edgespec.planner.allocator import Allocator
from edgespec.planner.planner import Planner
from edgespec.planner.rebuilds import Shape, shape_of
from edgespec.planner.tree_builder import MAX_TREE
from edgespec.tiles import piece_length


class Activity(NamedTuple):
    running: int
    waiting: int
    preemptions: int  # so far


class LateCheckpoint(NamedTuple):
    """One that lies just before the end of a piece. The state can go back that far, so the pass need not be cut."""

    slot: Slot
    length: int
    message_ends: tuple[int, ...]


@dataclass
class Pass:
    rounds: dict[Request, Round] = field(default_factory=dict)  # of the requests that get tokens from it
    decoding: list[Round] = field(default_factory=list)  # those of the rounds that may have guesses
    pieces: list[Feed] = field(default_factory=list)  # of prompts that do not end in it
    prompt_tokens: int = 0
    context: int = 0  # cells that its attention reads
    allocator: Allocator | None = None
    checkpoint: LateCheckpoint | None = None
    scored: dict[Request, int] = field(default_factory=dict)  # rows of logits that score tokens of a prompt
    has_image = False  # whose cells take a pass of their own

    def feeds(self) -> list[Feed]:
        feeds = [*(round.feed() for round in self.rounds.values()), *self.pieces]
        for request, rows in self.scored.items():
            feeds = [f._replace(outputs=f.outputs + rows) if f.slot is request.slot else f for f in feeds]
        slot, length, _ = self.checkpoint or (None, None, None)
        return [feed._replace(committed=length) if feed.slot is slot else feed for feed in feeds]


class Scheduler:
    """One thread at a time may call `step`. Any thread may call `add`, `activity` and the lists of requests."""

    def __init__(self, cache: PrefixCache, planner: Planner) -> None:
        self._target, self._cache, self._planner, self._clock = cache.model, cache, planner, planner.clock
        self.admission = Admission(cache, planner.clock)
        self._prefill = Prefill()

    def add(self, request: Request) -> None:
        self.admission.arrivals.append(request)

    def step(self) -> None:
        """Plans one pass, runs it, and commits its tokens."""
        self.admission.update()
        running, began = self.admission.running.copy(), self._clock()
        plan = self._plan(running)
        if not (feeds := plan.feeds()):
            for request in running:
                request.wait_for_mask()
            return
        shape = shape_of(feeds)
        self._cache.make_room(shape.width)

        started = self._clock()
        try:
            logits = self._target.run(feeds, lambda: all(request.is_over for request in running))
        except PassCancelledError:
            return
        except EdgespecError as error:
            for request in running:
                request.error = error
            return
        if plan.checkpoint:
            self._cache.checkpoint_if_due(*plan.checkpoint)
        finished = self._clock()

        by_slot = {feed.slot: rows for feed, rows in zip(feeds, logits, strict=True)}
        for request, count in plan.scored.items():
            assert request.scores and request.slot
            request.scores.add(by_slot[request.slot][:count])
        for request, round in plan.rounds.items():
            request.commit(round, by_slot[round.slot][plan.scored.get(request, 0) :], finished)
        self._prefill.time_pass(plan.prompt_tokens, finished - started)
        if not plan.has_image:
            self._planner.time_pass(shape, plan.context, finished - started, bool(plan.decoding))
        if plan.allocator:
            self._planner.review(plan.allocator, plan.decoding)
        if len(running) == len(plan.decoding) == 1:
            self._planner.time_step(plan.allocator, self._clock() - finished + started - began)
        self.admission.retire()

    def run(self, request: Request) -> None:
        """Steps until the request is over. For a tool that has the scheduler to itself."""
        self.add(request)
        while not request.is_over:
            self.step()
        if request.error:
            raise request.error

    def requests(self) -> list[Request]:
        return [*self.admission.arrivals.copy(), *self.admission.waiting, *self.admission.running]

    def open_requests(self) -> list[Request]:
        return [request for request in self.requests() if not request.is_over]

    def activity(self) -> Activity:
        has_slots = [bool(request.slot) for request in set(self.open_requests())]
        return Activity(has_slots.count(True), has_slots.count(False), self.admission.preemptions)

    def set_all_aside(self) -> None:
        for request in self.admission.running[::-1]:
            self.admission.set_aside(request)
        self._cache.copy_awaited()

    def _plan(self, running: list[Request]) -> Pass:
        """First each reply's sure token, then pieces of prompts, and then guesses in the places that are left."""
        plan, readers, width = Pass(), [], 0
        # A cache with a limit can be rolled back only within a pass of one sure token and its guesses.
        most_unread = MAX_TREE if self._target.cache.max_rollback is None else 1
        for request in [request for request in running if request.has_mask(is_alone=len(running) == 1)]:
            if request.stats.rounds and request.unread <= min(most_unread, self._target.chunk // 2 - width):
                plan.rounds[request] = round = request.next_round()
                self._cache.checkpoint_if_due(round.slot, len(round.slot.tokens))
                plan.context += len(request.text)
                width += request.unread
            else:
                readers.append(request)
        plan.decoding = list(plan.rounds.values())
        others_wait = len(running) > 1 and any(request.stats.rounds for request in running)
        for request, count in self._prefill.cut(
            self._with_rows(readers), self._target.chunk - width, others_wait
        ).items():
            if request.scores:  # each of its tokens from some point on needs a row of logits
                unscored = request.scores.next - 1 - (len(request.text) - request.unread)
                count = min(count, unscored + MAX_OUTPUTS - len(running) - sum(plan.scored.values()))
            if count:
                self._add_piece(plan, request, count)
        width += plan.prompt_tokens
        if plan.decoding:
            rows = len(plan.rounds) + sum(plan.scored.values())
            places = min(MAX_OUTPUTS - rows, max(0, self._target.chunk - width), self.admission.spare_cells)
            plain = Shape(width, rows, len(plan.rounds) + len(plan.pieces))
            plan.allocator = self._planner.plan(plan.decoding, plain, plan.context, places, len(running) > 1)
        return plan

    def _with_rows(self, readers: list[Request]) -> list[Request]:
        """Those that need not wait for an image. All images together get as long as a piece of a prompt would."""
        for request in readers:
            request.report_reading()
        seconds = PAUSE / max(1, sum(bool(request.prompt.media) for request in readers))
        return [request for request in readers if request.has_rows(seconds)]

    def _add_piece(self, plan: Pass, request: Request, count: int) -> None:
        """The pass that ends a prompt gives the first token, which never waits for a drafter."""
        assert request.slot
        start = len(request.slot.tokens)
        if request.prompt.media:
            count = piece_length(request.text, start, count)
        before = self._cache.before_reading(request.slot, count, request.prompt.message_ends)
        can_go_back = request.slot.has_state and self._target.cache.can_fork and not request.slot.has_window
        if request.text[start] < 0:  # no checkpoint may cut a tile
            plan.has_image = True
        elif can_go_back and 0 < count - before <= NEAR and not plan.checkpoint:  # the states' log has room for one
            plan.checkpoint = LateCheckpoint(request.slot, start + before, request.prompt.message_ends)
        else:
            count = before
        if count == request.unread:
            plan.rounds[request] = request.next_round()
        else:
            plan.pieces.append(Feed(request.slot, request.text[start : start + count], 0))
        if request.scores and (rows := min(start + count + 1, len(request.text)) - request.scores.next) > 0:
            plan.scored[request] = rows
        plan.prompt_tokens += count
        plan.context += start + count
