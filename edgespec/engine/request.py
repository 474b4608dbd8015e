"""All that belongs to one reply while it is generated."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

from edgespec.chat.prompt import Prompt
from edgespec.decoding.round import Drafting, Round, Token
from edgespec.engine.scoring import PromptScores
from edgespec.errors import EdgespecError
from edgespec.model import UNSALTED, CacheScope, Logits, Slot, rewind, shared_length
from edgespec.replies import BONUS, PLAIN, RECOVERED, Stats
from edgespec.sampling.mask_threads import MaskPendingError, ThreadedConstraint
from edgespec.sampling.sampler import Sampler

PAUSED_AFTER = 8  # rounds whose tokens no reader has come for
# Seconds that one pass waits for a request's masks: beside other requests, and when only a newcomer could be held up.
PATIENCE, PATIENCE_ALONE = 0.02, 0.25
NO_TOKEN = -1  # that any text has


class Output(Protocol):
    """Where a request's tokens go."""

    def push(self, token: Token) -> bool:
        """Takes a committed token, and says whether the reply stops there."""


def depends_on_guesses(sampler: Sampler) -> bool:
    """Under the rejection rule a seed's text depends on the guesses, and so on what they share a pass with."""
    return not sampler.coupled and sampler.settings.seed is not None


@dataclass(eq=False)
class Request:
    """Only the thread that runs the scheduler changes it, but any thread may cancel it or read it."""

    prompt: Prompt
    sampler: Sampler
    drafting: Drafting
    output: Output
    stats: Stats = field(default_factory=Stats)
    on_reading: Callable[[int, int], None] | None = None  # hears how much of a long prompt is read, and its length
    # Is told the reply's length when the context is full, and may return a shorter prompt to go on from.
    make_room: Callable[[int], Prompt | None] | None = None
    scope: CacheScope = UNSALTED
    # Is told the reply's first token, and may return another prompt to begin again with, and its sampler.
    start_over: Callable[[Token], tuple[Prompt, Sampler] | None] | None = None
    scores: PromptScores | None = None  # until its prompt is read
    only_reads: bool = False

    text: list[int] = field(init=False)  # the prompt, and then the committed tokens
    slot: Slot | None = None  # while it runs
    finish_reason: str | None = None
    error: Exception | None = None
    is_cancelled: bool = False
    unseen_rounds: int | None = None  # since its reader last took a chunk; None for a reader that never leaves
    _started: float | None = None  # when it first got a slot
    _to_read: int = 0  # tokens of the prompt that is being read

    def __post_init__(self) -> None:
        self._set_text(self.prompt, [])

    @property
    def is_over(self) -> bool:
        return bool(self.finish_reason or self.error or self.is_cancelled)

    @property
    def is_paused(self) -> bool:
        return (self.unseen_rounds or 0) >= PAUSED_AFTER

    @property
    def runs_alone(self) -> bool:
        return depends_on_guesses(self.sampler)

    @property
    def unread(self) -> int:
        """Tokens of its text that its slot lacks."""
        return len(self.text) - len(self.slot.tokens if self.slot else ())

    @property
    def reusable_text(self) -> list[int]:
        """Its text, as far as the prefix cache may give it. The token before one that lacks a score must be read."""
        return [*self.text[: self.scores.next - 1], NO_TOKEN] if self.scores else self.text

    @contextmanager
    def failing_alone(self, failures: type[Exception]) -> Iterator[None]:
        """Such an error ends this request, and reaches its reader. Others, as from a signal handler, pass through."""
        try:
            yield
        except failures as error:
            self.error = self.error or error

    def begin(self, slot: Slot, now: float) -> None:
        rewind(slot, self.reusable_text)
        self.slot = slot
        self._to_read = self.unread
        slot.show(self.prompt.media)
        self.drafting.begin(slot)
        self.drafting.follow(self.prompt)
        if self._started is None:
            self._started, self.stats.prompt_tokens_read = now, self._to_read

    def get_ready(self) -> None:
        """For the next pass. Its slot then holds committed tokens only, and lacks at least the last."""
        assert self.slot
        if len(self.text) >= self.slot.model.context_size and not self.is_over:
            with self.failing_alone(Exception):
                self._shorten_prompt(self.slot.model.context_size)
        rewind(self.slot, self.reusable_text)
        self._to_read = max(self._to_read, self.unread)

    def leave(self) -> None:
        if self.slot:
            rewind(self.slot, self.text)
            self.slot.show(())
        self.drafting.release(self.text)
        self.slot = None
        if self.stats.rounds:  # its prompt has been read, and it may find that again when it goes on
            self.scope = self.scope._replace(reuses=True)

    def report_reading(self) -> None:
        """Of a prompt that takes several passes: a long one, or one with an image that the cache lacked."""
        has_image = any(placed.end > len(self.text) - self._to_read for placed in self.prompt.media)
        if self.on_reading and self.slot and (self._to_read > self.slot.model.chunk or has_image):
            with self.failing_alone(Exception):
                self.on_reading(self._to_read - self.unread, self._to_read)

    def has_rows(self, seconds: float) -> bool:
        """Whether its next tokens can be read now. If they are an image's, that is encoded for about so long."""
        assert self.slot
        with self.failing_alone(EdgespecError):
            token = self.text[len(self.slot.tokens)]
            return token >= 0 or self.slot.encode_image(token, seconds)
        return False

    def has_mask(self, is_alone: bool) -> bool:
        """Whether its next token can be chosen now. If not, it sits out this pass."""
        if not isinstance(masks := self.sampler.constraint, ThreadedConstraint):
            return True
        masks.be_patient(PATIENCE_ALONE if is_alone else PATIENCE)
        is_ready = masks.is_ready(self.text[self.sampler.prompt_length :])
        if not is_ready and not is_alone:
            masks.give_way()
        return is_ready

    def wait_for_mask(self) -> None:
        """For a moment, while no request has anything else to do."""
        if isinstance(masks := self.sampler.constraint, ThreadedConstraint):
            masks.wait(PATIENCE)

    def next_round(self) -> Round:
        assert self.slot
        limit = self.sampler.settings.max_tokens or self.slot.model.context_size
        room = min(self.slot.model.context_size - len(self.text), limit - self.drafting.generated) - 1
        unread = self.text[len(self.slot.tokens) :]
        return Round(self.slot, self.text.copy(), unread, self.sampler, self.drafting, room, lambda: self.is_cancelled)

    def commit(self, round: Round, logits: Logits, now: float) -> None:
        """Verifies the round, and takes its tokens until the reply ends."""
        stats, model, self._to_read = self.stats, round.slot.model, 0
        stats.prompt_seconds = stats.prompt_seconds or now - (self._started or 0)
        stats.rounds += 1
        stats.drafted += len(round.nodes) - 1
        stats.batch_invariant = model.batch_invariant
        if self.unseen_rounds is not None:
            self.unseen_rounds += 1
        self.error = self.error or round.error
        if scores := self.scores:
            self.scores = None
            scores.finish()
        if self.only_reads:
            self.finish_reason = "length"
            return
        with self.failing_alone(EdgespecError), suppress(MaskPendingError):  # the rest waits for a later round
            for token in () if self.error else round.tokens(logits):
                if self.start_over and self._starts_over(token):
                    break
                self._append(token)
                if self.finish_reason:
                    break
        round.keep_accepted()
        if len(self.text) >= model.context_size and not self.make_room and not self.is_over:
            self.finish_reason = "length"

    def _append(self, token: Token) -> None:
        try:
            self.stats.accepted += token.source not in (RECOVERED, BONUS, PLAIN)
            stops = self.output.push(token)
            self.text.append(token.id)
            self.drafting.generated += 1
            if stops or self.drafting.generated == self.sampler.settings.max_tokens:
                self.finish_reason = "stop" if stops else "length"
        except BaseException:  # its text and its output may now disagree
            self.error = EdgespecError("The reply was interrupted while another call was generating it. Ask again.")
            raise

    def _starts_over(self, first: Token) -> bool:
        start_over, self.start_over = self.start_over, None
        if not (again := start_over and start_over(first)):
            return False
        (prompt, self.sampler), stats = again, self.stats
        cached = min(len(self.text) - stats.prompt_tokens_read, shared_length(self.text, list(prompt.tokens)))
        stats.prompt_tokens_read, stats.prompt_seconds = len(prompt.tokens) - cached, 0.0
        self.make_room = None  # which would bring the first prompt back
        self._set_text(prompt, [])
        return True

    def _shorten_prompt(self, context_size: int) -> None:
        reply = self.text[self.sampler.prompt_length :]
        prompt = self.make_room(len(reply)) if self.make_room else None
        if prompt and len(prompt.tokens) + len(reply) < context_size:
            self._set_text(prompt, reply)
        else:
            self.finish_reason = "length"

    def _set_text(self, prompt: Prompt, reply: list[int]) -> None:
        self.prompt, self.text, self.sampler.prompt_length = prompt, [*prompt.tokens, *reply], len(prompt.tokens)
        if self.slot:
            self.slot.places, self.slot.forks = prompt.checkpoints, set()
            self.slot.show(prompt.media)
        self.drafting.follow(prompt)
