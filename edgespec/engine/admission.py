"""Decides which requests run, so that they never need more slots or cells than the KV cache has."""

from collections import deque

from edgespec.engine.caching.prefix_cache import PrefixCache, Resumption, cells_in
from edgespec.engine.request import Request
from edgespec.model import shared_length
from edgespec.planner.costs import Clock

HEADROOM = 16  # cells for each request's next tokens; without them a newcomer would be preempted at once
WORTH_A_WAIT = 8  # tokens of a common prefix that another request is about to read
LOOKAHEAD = 16  # waiting requests that are compared with the prompts that are being read


class Admission:
    def __init__(self, cache: PrefixCache, clock: Clock) -> None:
        self._cache, self._clock = cache, clock
        self.arrivals: deque[Request] = deque()  # any thread may append
        self.waiting: list[Request] = []  # in the order of arrival, after those that were preempted
        self.running: list[Request] = []  # in the order of admission
        self.saved: dict[Request, Resumption] = {}  # from which waiting requests will go on
        self.preemptions = 0

    @property
    def spare_cells(self) -> int:
        """That are left once the running requests have read all their texts."""
        return self._cache.model.cache_size - cells_in(self._cache.busy) - sum(r.unread for r in self.running)

    def update(self) -> None:
        """Before a pass."""
        while self.arrivals:
            if self.arrivals[0] not in self.waiting[-1:]:  # in this order, an interrupt loses no request
                self.waiting.append(self.arrivals[0])
            self.arrivals.popleft()
        for request in self.running:
            request.get_ready()
        self.retire()
        if self.waiting:
            self._admit()
            self._note_forks()
        # The newest gives way, so the oldest always finishes. It keeps its tokens, and reads them again later.
        while len(self.running) > 1 and self.spare_cells < 0:
            self.preemptions += 1
            self.set_aside(self.running[-1])

    def retire(self) -> None:
        """Frees the slots of requests that are over, or whose readers have left."""
        for request in [request for request in self.running if request.is_over or request.is_paused]:
            self.set_aside(request)
        if self.saved:
            self.saved = {request: saved for request, saved in self.saved.items() if not request.is_over}

    def set_aside(self, request: Request) -> None:
        if not request.is_over and request not in self.waiting:
            self.waiting.insert(0, request)
        self.running.remove(request)
        slot = request.slot
        request.leave()  # first, because this cuts off the guesses
        if slot and request.is_over:
            self._cache.release(slot)
        elif slot and (resumption := self._cache.set_aside(slot)):
            self.saved[request] = resumption

    def _admit(self) -> None:
        self.waiting = [request for request in self.waiting if not request.is_over]
        for request in self.waiting.copy():
            if len(self.running) == len(self._cache.model.slots):
                return
            if request.is_paused or self._follows_another(request):
                continue
            if request.scores:
                request.scores.recall()
            if self.running and not self._fits(request):
                return  # later ones wait too, or a long prompt might never get its turn
            self._start(request)

    def _start(self, request: Request) -> None:
        # An interrupt may have left a slot without a request.
        for slot in set(self._cache.busy) - {other.slot for other in self.running}:
            self._cache.release(slot)
        promised = sum(other.unread for other in self.running)
        resumption, places = self.saved.get(request), request.prompt.checkpoints
        acquired = self._cache.acquire(request.reusable_text, request.scope, promised, resumption, places)
        assert acquired
        request.begin(acquired, self._clock())
        self.running.append(request)
        self.waiting.remove(request)
        self.saved.pop(request, None)
        request.get_ready()
        self.retire()

    def _follows_another(self, request: Request) -> bool:
        """Whether a running request is still reading a prefix that this one can share."""
        return any(
            shared_length(other.text, request.text[:-1]) >= len(other.text) - other.unread + WORTH_A_WAIT
            for other in self.running
            if other.unread >= WORTH_A_WAIT and request.scope.may_use(other.scope)
        )

    def _note_forks(self) -> None:
        """A recurrent state can be shared only from a checkpoint, which its reader must take on the way."""
        for reader in self.running:
            if reader.slot and reader.slot.has_state and reader.unread >= WORTH_A_WAIT:
                followers = [other for other in self.waiting[:LOOKAHEAD] if other.scope.may_use(reader.scope)]
                reader.slot.forks |= {shared_length(reader.text, other.text[:-1]) for other in followers}

    def _fits(self, request: Request) -> bool:
        if request.runs_alone or self.running[0].runs_alone:
            return False
        text = request.reusable_text
        needed = self._cache.cells_needed(text, request.scope, self.saved.get(request)) + len(request.text) - len(text)
        return needed + HEADROOM * (len(self.running) + 1) <= self.spare_cells
