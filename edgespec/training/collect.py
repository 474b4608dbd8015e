"""Has the target answer prompts and read texts, many side by side, and keeps its states and probabilities."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from edgespec.llama.context import LlamaModel
from edgespec.llama.placement import MAX_OUTPUTS
from edgespec.llama.sequences import Slot
from edgespec.llama.vocabulary import Vocabulary
from edgespec.model import Logits, States
from edgespec.progress import Progress
from edgespec.sampling.sampler import Distribution, softmax, top_ids
from edgespec.training.corpus import TOP, Corpus, Example, to_bfloat16

REPLY_TOKENS = 224
HELD_OUT_EVERY = 25  # sources
OVERTIME = 60  # seconds, to get an example for each side
TEMPERATURE = 0.7  # so that a prompt that comes again gets another answer. Held-out answers are greedy

# The tokens of a prompt or of a passage, or None if it is too long; and whether it is to be answered.
Source = tuple[Callable[[], list[int] | None], bool]


@dataclass
class Task:
    number: int  # even for a source's own task, odd for one about its answer
    held_out: bool
    tokens: list[int]
    answers: bool
    states: list[States] = field(default_factory=list)
    tops: list[Distribution] = field(default_factory=list)  # for the last tokens that were read

    def __post_init__(self) -> None:
        self.first_scored = len(self.tokens) - 1 if self.answers else 0
        self.rng = np.random.default_rng(self.number)

    @property
    def is_worth_keeping(self) -> bool:
        return len(self.tops) > 1

    def example(self) -> Example:
        length = self.first_scored + len(self.tops)  # an interrupted pass may have added states, and no more
        ids, probs = np.zeros((length, TOP), np.int32), np.zeros((length, TOP), np.float16)
        for row, top in enumerate(self.tops, self.first_scored):
            ids[row, : len(top.ids)], probs[row, : len(top.ids)] = top.ids, top.probs
        return Example(
            np.array(self.tokens[:length], np.int32), to_bfloat16(np.array(self.states[:length])), ids, probs
        )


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


class Collector:
    def __init__(
        self,
        model: LlamaModel,
        vocabulary: Vocabulary,
        corpus: Corpus,
        follow_up: Callable[[str, int], list[int] | None],
    ) -> None:
        """`follow_up` may make a new prompt from a reply and a seed."""
        self._model, self._vocabulary, self._corpus, self._follow_up = model, vocabulary, corpus, follow_up
        self._length = model.context_size // model.placement.sequences
        self._running: dict[int, Task] = {}  # by sequence
        self._waiting: deque[Task] = deque()
        self._sides = {path.name.startswith("held") for path in corpus.files()}
        self._scored = corpus.tokens()

    def run(self, tasks: Iterator[Task], tokens: int, seconds: float, progress: Progress) -> None:
        """Until the corpus has that many tokens or has taken that long, and has something on both sides."""
        started = time.monotonic() - self._corpus.seconds
        try:
            while self._fill(tasks):
                self._step()
                share = max(self._scored / tokens, (time.monotonic() - started) / seconds)
                progress("Writing text", min(1000, int(1000 * share)), 1000)
                is_overdue = time.monotonic() - started > seconds + OVERTIME
                if is_overdue or (share >= 1 and self._has_both_sides()):
                    break
        finally:
            for task in self._running.values():
                self._keep(task)
            self._corpus.note(time.monotonic() - started)

    def _has_both_sides(self) -> bool:
        return len(self._sides | {task.held_out for task in self._running.values() if task.is_worth_keeping}) == 2

    def _fill(self, tasks: Iterator[Task]) -> bool:
        for sequence in set(range(self._model.placement.sequences)) - set(self._running):
            if task := self._waiting.popleft() if self._waiting else next(tasks, None):
                self._running[sequence] = task
        return bool(self._running)

    def _step(self) -> None:
        """One pass: a prompt or a passage alone, or else the next token of every answer.

        llama.cpp would cut a pass that mixes the two into many.
        """
        unread = {sequence: range(len(task.states), len(task.tokens)) for sequence, task in self._running.items()}
        # The shortest comes first, so that an interruption finds only one passage half read.
        if readers := [sequence for sequence in unread if len(unread[sequence]) > 1]:
            reader = min(readers, key=lambda sequence: len(unread[sequence]))
            start, stop = unread[reader].start, unread[reader].stop
            last_with_room = max(start, self._running[reader].first_scored) + MAX_OUTPUTS
            unread = {reader: range(start, min(stop, last_with_room, start + self._model.placement.chunk))}
        silent: list[Slot] = []
        scored: list[Slot] = []
        for sequence, positions in sorted(unread.items()):
            task = self._running[sequence]
            for position in positions:
                slots = scored if position >= task.first_scored else silent
                slots.append(Slot(task.tokens[position], position, [sequence]))
        logits, states = self._model.run_side_by_side(silent + scored, len(scored))
        for slot, state in zip(silent + scored, states, strict=True):
            self._running[slot.sequences[0]].states.append(state.copy())
        for slot, row in zip(scored, logits, strict=True):
            self._advance(slot.sequences[0], row)

    def _advance(self, sequence: int, logits: Logits) -> None:
        task, ids = self._running[sequence], top_ids(logits, TOP)
        task.tops.append(Distribution(ids, softmax(logits[ids])))
        self._scored += 1
        if task.answers:
            token = Distribution(ids, softmax(logits[ids], 0 if task.held_out else TEMPERATURE)).draw(task.rng)
            if not self._vocabulary.is_end(token) and len(task.tops) < REPLY_TOKENS and len(task.tokens) < self._length:
                task.tokens.append(token)
        if task.first_scored + len(task.tops) == len(task.tokens):
            self._keep(self._running.pop(sequence))
            self._model.free_sequence(sequence)
            reply = b"".join(map(self._vocabulary.piece, task.tokens[task.first_scored + 1 :])).decode(errors="ignore")
            if task.answers and task.number % 2 == 0 and (prompt := self._follow_up(reply, task.number)):
                self._waiting.append(Task(task.number + 1, task.held_out, prompt, answers=True))

    def _keep(self, task: Task) -> None:
        if task.is_worth_keeping:
            self._corpus.add(task.number, task.held_out, task.example())
            self._sides.add(task.held_out)
