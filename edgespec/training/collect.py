"""Has the target answer prompts and read texts, many side by side, and keeps its states and probabilities."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from edgespec.chat.prompt import Prompt
from edgespec.decoding.round import Drafting, Token
from edgespec.drafters.forced import Forced
from edgespec.engine.caching.prefix_cache import PrefixCache
from edgespec.engine.request import Request
from edgespec.engine.scheduler import Scheduler
from edgespec.llama.context import LlamaModel
from edgespec.llama.tokens.vocabulary import Vocabulary
from edgespec.model import MAX_OUTPUTS, States
from edgespec.planner.experience import Experience
from edgespec.planner.planner import Planner
from edgespec.progress import Progress
from edgespec.sampling.sampler import Distribution, Mask, Sampler, softmax, top_ids
from edgespec.settings import Sampling
from edgespec.training.corpus import TOP, Corpus, Example, to_bfloat16

REPLY_TOKENS = 224
HELD_OUT_EVERY = 25  # sources
OVERTIME = 60  # seconds, to get an example for each side
# With a temperature, so that a prompt that comes again gets another answer. Held-out answers are greedy.
ANSWERING = Sampling(temperature=0.7, top_k=TOP, top_p=1, min_p=0, max_tokens=REPLY_TOKENS)

# The tokens of a prompt or of a passage, or None if it is too long; and whether it is to be answered.
Source = tuple[Callable[[], list[int] | None], bool]


@dataclass
class Task:
    number: int  # even for a source's own task, odd for one about its answer
    held_out: bool
    tokens: list[int]
    answers: bool


def tasks_from(sources: Sequence[Source], done: set[int]) -> Iterator[Task]:
    """Prompts for training come round again. Passages and held-out prompts come once."""
    for turn in itertools.count():
        any_usable = False
        for index, (encode, answers) in enumerate(sources):
            number, held_out = 2 * (turn * len(sources) + index), index % HELD_OUT_EVERY == 0
            if turn and (held_out or not answers):
                continue
            if number in done:
                any_usable = True
            elif tokens := encode():
                any_usable = True
                yield Task(number, held_out, tokens, answers)
        if not any_usable:
            return


@dataclass
class Dictation:
    """A constraint that makes the reply spell a passage. Its tokens are then sure guesses, and each one is scored."""

    passage: list[int]
    vocab_size: int

    def allowed(self, reply: list[int]) -> Mask | None:
        if len(reply) >= len(self.passage):
            return None
        mask = np.zeros(self.vocab_size, np.bool_)
        mask[self.passage[len(reply)]] = True
        return mask


@dataclass(eq=False)
class Recording:
    """The output of a task's request."""

    task: Task
    vocabulary: Vocabulary
    tops: list[Distribution] = field(default_factory=list)  # after the prompt, and after each token of the reply
    states: list[States] = field(default_factory=list)

    def __post_init__(self) -> None:
        task = self.task
        if task.answers:
            sampling = replace(ANSWERING, temperature=0) if task.held_out else replace(ANSWERING, seed=task.number)
            self.request = Request(Prompt(tuple(task.tokens)), Sampler(sampling, coupled=True), Drafting(), self)
        else:
            sampling = Sampling(temperature=0, max_tokens=len(task.tokens))
            sampler = Sampler(sampling, True, Dictation(task.tokens[1:], self.vocabulary.size))
            self.request = Request(Prompt(tuple(task.tokens[:1])), sampler, Drafting([Forced()], MAX_OUTPUTS - 1), self)
        self.first_scored = len(self.request.text) - 1

    @property
    def is_worth_keeping(self) -> bool:
        return len(self.tops) > 1

    def push(self, token: Token) -> bool:
        assert self.request.slot
        if (states := self.request.slot.states_before_last([*self.request.text, token.id])) is not None:
            self.states += states[len(self.states) :]
        ids = top_ids(token.logits, TOP)
        self.tops.append(Distribution(ids, softmax(token.logits[ids])))
        return self.task.answers and self.vocabulary.is_end(token.id)

    def example(self) -> Example:
        length = self.first_scored + len(self.tops)  # an interrupt may have added states, and no more
        ids, probs = np.zeros((length, TOP), np.int32), np.zeros((length, TOP), np.float16)
        for row, top in enumerate(self.tops, self.first_scored):
            ids[row, : len(top.ids)], probs[row, : len(top.ids)] = top.ids, top.probs
        states = np.array(self.states[:length]) if self.states else np.empty((length, 0), np.float32)
        return Example(np.array(self.request.text[:length], np.int32), to_bfloat16(states), ids, probs)


class Collector:
    def __init__(
        self,
        model: LlamaModel,
        vocabulary: Vocabulary,
        corpus: Corpus,
        follow_up: Callable[[str, int], list[int] | None],
    ) -> None:
        """`follow_up` may make a new prompt from a reply and a seed."""
        self._vocabulary, self._corpus, self._follow_up = vocabulary, corpus, follow_up
        self._scheduler, self._slots = Scheduler(PrefixCache(model), Planner(Experience())), len(model.slots)
        self._running: list[Recording] = []
        self._waiting: deque[Task] = deque()
        self._sides = {path.name.startswith("held") for path in corpus.files()}
        self._kept = corpus.tokens()

    def run(self, tasks: Iterator[Task], tokens: int, seconds: float, progress: Progress) -> None:
        """Until the corpus has that many tokens or has taken that long, and has something on both sides."""
        started = time.monotonic() - self._corpus.seconds
        try:
            while self._fill(tasks):
                self._step()
                scored = self._kept + sum(len(recording.tops) for recording in self._running)
                share = max(scored / tokens, (time.monotonic() - started) / seconds)
                progress("Writing text", min(1000, int(1000 * share)), 1000)
                is_overdue = time.monotonic() - started > seconds + OVERTIME
                if is_overdue or (share >= 1 and self._has_both_sides()):
                    break
        finally:
            for recording in self._running:
                self._keep(recording)
            self._corpus.note(time.monotonic() - started)

    def _has_both_sides(self) -> bool:
        return len(self._sides | {one.task.held_out for one in self._running if one.is_worth_keeping}) == 2

    def _fill(self, tasks: Iterator[Task]) -> bool:
        """A passage can fill a pass alone. Nothing joins it, so an interruption finds only one half read."""
        while len(self._running) < self._slots and all(recording.task.answers for recording in self._running):
            if not (task := self._waiting.popleft() if self._waiting else next(tasks, None)):
                break
            self._running.append(recording := Recording(task, self._vocabulary))
            self._scheduler.add(recording.request)
        return bool(self._running)

    def _step(self) -> None:
        self._scheduler.step()
        for recording in [recording for recording in self._running if recording.request.is_over]:
            task, request = recording.task, recording.request
            if request.error:
                raise request.error
            self._running.remove(recording)
            self._keep(recording)
            reply = b"".join(map(self._vocabulary.piece, request.text[len(task.tokens) :])).decode(errors="ignore")
            if task.answers and task.number % 2 == 0 and (prompt := self._follow_up(reply, task.number)):
                self._waiting.append(Task(task.number + 1, task.held_out, prompt, answers=True))

    def _keep(self, recording: Recording) -> None:
        self._kept += len(recording.tops)
        if recording.is_worth_keeping:
            self._corpus.add(recording.task.number, recording.task.held_out, recording.example())
            self._sides.add(recording.task.held_out)
