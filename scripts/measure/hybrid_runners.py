"""The two programs that scripts.measure.hybrids times, each with one model loaded and one prompt.

Both keep a copy of their cache after the prompt, so that every reply starts from the same place without reading it.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from edgespec import Engine, Loading, Reply, Sampling, Speculation
from edgespec.engine.core import EngineCore
from edgespec.engine.loading.loader import Models
from edgespec.engine.stream import Multiplexer
from edgespec.model import Branch, Feed, SavedSlot, Slot
from scripts.llama_server import SERVER_SETTINGS, command_for, post, serving

PLAIN = Speculation(methods=())
RIGHT, CHAIN = 0.7, 3  # the share of the drafter's guesses that are right, and how many it makes for a pass
TIMED_PASSES, SHORT_PROMPT = 8, 8
SPARE_CELLS = 256


def drafter_for(prompt: Sequence[int], reply: Sequence[int]) -> Callable[[Sequence[int]], list[int]]:
    """It knows the reply. Its mistakes are at the same places for every model."""
    is_right = np.random.default_rng(0).permutation(len(reply)) < RIGHT * len(reply)
    guesses = [token if right else token ^ 1 for token, right in zip(reply, is_right, strict=True)]
    return lambda text: guesses[len(text) - len(prompt) :][:CHAIN]


class Ours:
    """Its speeds are in tokens a second."""

    def __init__(self, engine: Engine, models: Models, prompt: list[int], tokens: int) -> None:
        self._engine, self.model, self._prompt = engine, models.target, prompt
        self._greedy = Sampling(temperature=0, max_tokens=tokens)
        self._saved: SavedSlot | None = None
        self._plain: Reply | None = None
        self.guessed_replies: list[Reply] = []
        engine.generate(prompt[:32], Sampling(max_tokens=4), PLAIN)  # it brings the weights into memory

    def prefill(self) -> float:
        self._engine.forget()
        reply = self._engine.generate(self._prompt[:-1], Sampling(temperature=0, max_tokens=1), PLAIN)
        self._saved = max(self.model.slots, key=lambda slot: len(slot.tokens)).save()
        return reply.stats.prompt_tokens_per_second

    def plain(self) -> float:
        self.after_prompt()
        self._plain = self._engine.generate(self._prompt, self._greedy, PLAIN)
        return self._plain.stats.tokens_per_second

    def guessed(self) -> float:
        if not self._plain:
            self.plain()
        self.after_prompt()
        speculation = Speculation(methods=(), drafter=drafter_for(self._prompt, self._plain.tokens), draft_length=CHAIN)
        self.guessed_replies.append(reply := self._engine.generate(self._prompt, self._greedy, speculation))
        return reply.stats.tokens_per_second

    @property
    def kept_its_text(self) -> bool:
        return all(reply.tokens == self._plain.tokens for reply in self.guessed_replies)

    def pass_costs(self) -> tuple[float, float]:
        """Of a chain and of a tree of four tokens, in one-token passes. Each keeps two, as a usual round does."""
        slot, (first, *guesses) = self.after_prompt(), self._prompt[:4]

        def chain() -> None:
            slot.feed([first, *guesses], 4)
            slot.truncate(len(slot.tokens) - 2)

        def tree() -> None:
            self.model.run([feed := Feed(slot, [first], 1, list(map(Branch, guesses, (0, 0, 1))))])
            slot.keep_branch(feed, 2)

        def one() -> None:
            slot.feed([first], 1)

        before, of_chain, of_tree, after = map(seconds_of, (one, chain, tree, one))
        return 2 * of_chain / (before + after), 2 * of_tree / (before + after)

    def at_once(self, count: int) -> float:
        """Of that many requests in all, while each of them decodes. Their prompts are short, and differ."""
        self._engine.forget()
        replies, steps = [], []
        with Multiplexer[None]() as reader:
            for first in range(count):
                reader.add(
                    stream := self._engine.stream(self._prompt[first:][:SHORT_PROMPT], self._greedy, PLAIN), None
                )
                replies.append(stream.reply)
            while len(reader.streams) == count and len(steps) <= 2 * TIMED_PASSES:
                list(reader.step())
                if all(reply.tokens for reply in replies):
                    steps.append((time.perf_counter(), sum(len(reply.tokens) for reply in replies)))
        (began, had), (ended, have) = steps[1], steps[-1]  # the first such pass builds the graph
        return (have - had) / (ended - began)

    def state_memory(self, guesses: int) -> int:
        """The bytes that a hybrid's states and their log hold after a pass with so many guesses."""
        self.after_prompt().feed(self._prompt[: 1 + guesses], 1 + guesses)
        return self.model.states.memory

    def after_prompt(self) -> Slot:
        """The slot that holds all of the prompt but its last token."""
        if not self._saved:
            self.prefill()
        self._engine.forget()
        self.model.slots[0].restore(self._saved)
        return self.model.slots[0]


def seconds_of(work: Callable[[], None]) -> float:
    """The median. A first pass is left out, as it builds the graph."""
    work()
    times = []
    for _ in range(TIMED_PASSES):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


@contextmanager
def ours(model: Path, prompt: list[int], tokens: int, threads: int) -> Iterator[Ours]:
    loading = Loading(context_size=len(prompt) + tokens + SPARE_CELLS, threads=threads)
    with Engine(EngineCore(models := Models(model, None, loading, print))) as engine:
        if engine.parallel < 4:
            raise SystemExit(f"{model} has no four slots here. That needs edgespec's kernels, and more free memory.")
        yield Ours(engine, models, prompt, tokens)


class Peer:
    """llama-server in one of its settings."""

    def __init__(self, url: str, prompt: list[int], tokens: int) -> None:
        self._url, self._prompt, self._tokens, self._has_read = url, prompt, tokens, False
        self._complete(prompt[:32], 4, cached=False)

    def prefill(self) -> float:
        speed = self._complete(self._prompt[:-1], 1, cached=False)["prompt_per_second"]
        self._has_read = bool(post(f"{self._url}/slots/0?action=save", {"filename": "prompt"}))
        return speed

    def plain(self) -> float:
        if not self._has_read:
            self.prefill()
        post(f"{self._url}/slots/0?action=restore", {"filename": "prompt"})
        timings = self._complete(self._prompt, self._tokens, cached=True)
        return (timings["predicted_n"] - 1) / timings["predicted_ms"] * 1e3

    def _complete(self, prompt: list[int], tokens: int, cached: bool) -> dict[str, float]:
        request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "cache_prompt": cached}
        return post(f"{self._url}/completion", request)["timings"]


@contextmanager
def peer(model: Path, prompt: list[int], tokens: int, threads: int, setting: str) -> Iterator[Peer]:
    """Without checkpoints, which would cost it one more pass over a hybrid's prompt."""
    command = command_for(model, threads, len(prompt) + tokens + SPARE_CELLS) + SERVER_SETTINGS[setting]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving([*command, "--ctx-checkpoints", "0", "--slot-save-path", folder]) as url,
    ):
        yield Peer(url, prompt, tokens)
