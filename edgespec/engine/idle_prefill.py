"""Reads the start of the next prompt while no request is open, so that its first token comes sooner.

It runs only on a model whose keys and values do not depend on how a text is cut into passes, or on where its cells lie.
So it cannot change a text. caching/idle_slots.py keeps it from costing any request a prefix.
"""

import logging
from collections import deque
from contextlib import suppress
from functools import cached_property

from edgespec.cancellation import Cancelled
from edgespec.chat.prompt import Prompt
from edgespec.engine.caching.idle_slots import OPENING, IdleSlots
from edgespec.engine.caching.prefix_cache import PrefixCache, in_common
from edgespec.engine.driver import Driver
from edgespec.engine.next_turn import NextTurn
from edgespec.engine.request import Request
from edgespec.errors import EdgespecError
from edgespec.model import CacheScope, Feed, PassCancelledError, Slot, SlotPool, shared_length
from edgespec.planner.planner import Planner
from edgespec.planner.speculator import Speculator
from edgespec.tiles import piece_length

log = logging.getLogger("edgespec")

LEAST_FOR_A_DRAFT = 32  # tokens. Fewer add little to its first step, and would be timed as if they were one
ENCODING_SECONDS = 0.1  # of an image's, at a time. A request that arrives must wait for that


class Forecast:
    """A next turn in tokens."""

    def __init__(self, turn: NextTurn, cache: PrefixCache) -> None:
        self.prompt: Prompt = turn.forecast()
        self.text, self.scope = list(self.prompt.tokens), CacheScope(turn.cache_salt)
        self.retry, self.is_only_client = list(turn.retry()), turn.is_only_client
        self.written = [*self.retry, *turn.reply]  # as the last request left it in its slot
        self.fork = shared_length(self.text, self.written)
        # Among several clients, a conversation that has left the KV cache is not read again. It may never go on.
        self.least_cached = 0 if turn.is_only_client else self.fork - 1
        self.slots = IdleSlots(cache, self.retry if turn.is_only_client else None)

    def slots_for_draft(self, cache: SlotPool) -> IdleSlots:
        assert isinstance(cache, PrefixCache)
        return IdleSlots(cache, [] if self.is_only_client else None, LEAST_FOR_A_DRAFT)

    def is_superseded_by(self, later: "Forecast") -> bool:
        """Whether the client has gone on from the template's spelling of the reply, and needs the model's no more."""
        keeps_prompt = self.fork >= len(self.retry) - OPENING
        followed = shared_length(self.text, later.retry) if later.scope == self.scope else 0
        return keeps_prompt and followed > max(self.fork, len(self.text) - OPENING)


class Expected:
    """A next turn in the queue. Its template is rendered only when the engine is idle."""

    def __init__(self, turn: NextTurn, cache: PrefixCache) -> None:
        self.turn, self._cache = turn, cache

    @cached_property
    def forecast(self) -> Forecast:
        return Forecast(self.turn, self._cache)


class IdlePrefill:
    """It has no thread, and does nothing unless a front end calls `step`. One thread at a time may do that."""

    def __init__(self, driver: Driver, cache: PrefixCache, speculator: Speculator, planner: Planner) -> None:
        self._driver, self._cache, self._target = driver, cache, cache.model
        self._speculator, self._planner = speculator, planner
        self._queue: deque[Expected] = deque(maxlen=len(self._target.slots))  # older ones have lost their slots
        self._earlier: deque[Forecast] = deque(maxlen=2 * len(self._target.slots))
        self.tokens_read = 0  # by the target, so far

    def expect(self, turn: NextTurn) -> None:
        """From any thread. An only client's turn replaces what it expected before."""
        if turn.is_only_client:
            self.withdraw()
        self._queue.append(Expected(turn, self._cache))

    def withdraw(self) -> None:
        """From any thread: no turn is expected any more. A pass that has begun goes on, since a request may need it."""
        self._queue.clear()

    def step(self) -> bool:
        """Runs a pass of the target, or else the drafters'. False if nothing is expected, or if a request is open."""
        try:
            expected = self._queue[0]
        except IndexError:
            return False
        try:
            has_more = self._work_on(expected)
        except Cancelled:
            return False
        except (EdgespecError, MemoryError):  # the request will meet that too, and has somebody to tell
            has_more = False
        except Exception as error:  # nobody asked for this work, so a fault in it must not end a chat or be repeated
            log.warning("The next turn could not be read ahead: %r", error)
            has_more = False
        if not has_more:
            with suppress(ValueError):
                self._queue.remove(expected)
        return True

    def _work_on(self, expected: Expected) -> bool:
        with self._driver.while_idle():
            if not self._target.batch_invariant:
                return False
            forecast = expected.forecast
        with self._driver.idle_turn():
            cached = max(in_common(slot, forecast.text, forecast.scope) for slot in self._target.slots)
            if not (self._is_expected(expected) and forecast.text and cached >= forecast.least_cached):
                return False
            if not forecast.is_only_client and forecast not in self._earlier:
                self._give_up_superseded(forecast)
            return self._read_piece(forecast) or self._let_drafters_read(expected)

    def _is_expected(self, expected: Expected) -> bool:
        return expected in self._queue.copy()

    def _give_up_superseded(self, latest: Forecast) -> None:
        """Or else a conversation whose replies are respelled would fill every slot, and leave none to fork into."""
        for earlier in [earlier for earlier in self._earlier if earlier.is_superseded_by(latest)]:
            latest.slots.give_up(earlier.written, earlier.scope)
            self._earlier.remove(earlier)
        self._earlier.append(latest)

    def _read_piece(self, forecast: Forecast) -> bool:
        """Says whether to go on."""
        if not (slot := forecast.slots.acquire(forecast.text, forecast.scope, places=forecast.prompt.checkpoints)):
            return False
        start = len(slot.tokens)
        forecast.least_cached = min(forecast.least_cached, start)
        count = min(self._target.chunk, len(forecast.text) - start)
        count = self._cache.before_reading(slot, count, forecast.prompt.message_ends)
        count = count and piece_length(forecast.text, start, count)
        if count and forecast.text[start] < 0:
            if not (forecast.is_only_client and forecast.slots.make_room(count)):
                return False
            if slot.media != forecast.prompt.media:
                slot.show(forecast.prompt.media)
            if not slot.encode_image(forecast.text[start], ENCODING_SECONDS):
                return True
        while count and not forecast.slots.make_room(count):
            count //= 2
        if not count:
            return False
        piece = forecast.text[start : start + count]
        try:
            self._target.run([Feed(slot, piece, 0)], lambda: self._is_in_the_way(slot, piece))
        except PassCancelledError:
            return True
        finally:
            slot.truncate(len(slot.tokens))  # which settles it after a pass that was stopped
        self.tokens_read += count
        if not self._target.batch_invariant:  # only its first pass shows that
            slot.drop_unsent()
            return False
        return True

    def _let_drafters_read(self, expected: Expected) -> bool:
        """Once the target has all of the text. Says whether they were interrupted."""
        forecast, speculation = expected.forecast, expected.turn.speculation
        slot = forecast.slots.holder(forecast.text, forecast.scope)
        if not slot or speculation.verify == "rejection":  # under that rule, a seed's text depends on the guesses
            return False
        drafting = self._speculator.drafting(speculation, scope=forecast.scope)
        drafting.methods = [method for method in drafting.methods if method.size]  # the others would remember the text
        drafting.begin(slot)
        try:
            for drafter in drafting.drafters:
                drafter.swap_pool(forecast.slots_for_draft)
            drafting.follow(forecast.prompt)
            while self._is_expected(expected) and not (
                self._driver.is_wanted or self._driver.scheduler.open_requests()
            ):
                if not self._planner.read_while_idle(drafting, forecast.text):
                    return False
            return True
        finally:
            drafting.release(forecast.text)

    def _is_in_the_way(self, slot: Slot, piece: list[int]) -> bool:
        requests = self._driver.scheduler.open_requests()
        return self._driver.is_wanted or not all(has_use_for(request, slot, piece) for request in requests)


def has_use_for(request: Request, slot: Slot, piece: list[int]) -> bool:
    """Whether it would have to read most of the slot's next piece itself. A state serves only if all of it is right."""
    shared = shared_length([*slot.tokens, *piece], request.text[:-1]) if request.scope.may_use(slot.scope) else 0
    return shared - len(slot.tokens) >= (len(piece) if slot.has_state else len(piece) / 2)
