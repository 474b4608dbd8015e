"""The one loop: draft, score, verify, commit, roll back. Plain decoding is the empty draft."""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from edgespec.decoding.tree import Node
from edgespec.decoding.verify import verify
from edgespec.drafters.base import Drafter
from edgespec.model import Branch, Logits, Model, rewind
from edgespec.replies import BONUS, PLAIN, RECOVERED, Stats
from edgespec.sampling.sampler import Sampler

Clock = Callable[[], float]


class Token(NamedTuple):
    id: int
    source: str  # the drafter whose guess was accepted, or RECOVERED, BONUS or PLAIN
    logits: Logits  # the target's at its position; valid until the next round


@dataclass(frozen=True)
class Outcome:
    """A round, once it is verified."""

    root: Node
    accepted: list[Node]
    last: int  # the recovered or bonus token
    context: int  # committed tokens before the round
    width: int  # tokens in the target's pass
    seconds: float  # that the pass took


class Planner(Protocol):
    @property
    def drafters(self) -> Sequence[Drafter]: ...

    def plan(self, text: list[int], sampler: Sampler, room: int, unread: int) -> Node:
        """A draft of at most `room` tokens. The pass must also read the last `unread` tokens of the text."""

    def review(self, outcome: Outcome) -> None: ...


def score(target: Model, unread: list[int], nodes: list[Node]) -> Logits:
    """One pass over a walk of the tree. The trunk stays in the cache.

    Branches do not, because their cells are out of order: an accepted one is read again with the next pass.
    """
    for row, node in enumerate(nodes):
        node.row = row
    trunk = [node.token for node in nodes[1:] if len(node.path) == node.row]
    parents = {child: node.row for node in nodes for child in node.children}
    branches = [Branch(node.token, parents[node]) for node in nodes[1 + len(trunk) :]]
    return target.feed(unread + trunk, outputs=1 + len(trunk), branches=branches)


def generate(
    target: Model,
    planner: Planner,
    prompt: list[int],
    sampler: Sampler,
    stats: Stats,
    clock: Clock = time.perf_counter,
) -> Generator[Token, None, None]:
    """Yields tokens until the limit or the end of the context, or until it is closed.

    A token is committed, and counted, when it is yielded. However this ends, the target's cache then holds
    nothing but committed tokens.
    """
    text = list(prompt)
    end = min(target.context_size, len(prompt) + (sampler.settings.max_tokens or target.context_size))
    try:
        while len(text) < end:
            unread = rewind(target, text)
            # The first token does not wait for a drafter to read the prompt.
            root = planner.plan(text, sampler, end - len(text) - 1, len(unread)) if stats.rounds else Node()
            nodes, started = root.walk(), clock()
            logits = score(target, unread, nodes)
            seconds = clock() - started
            accepted, last = verify(root, logits, text, sampler)

            for drafter in planner.drafters:
                drafter.observe(text, [node.path for node in nodes], logits)
            planner.review(Outcome(root, accepted, last, len(text), len(unread) + len(nodes) - 1, seconds))
            stats.rounds += 1
            stats.drafted += len(nodes) - 1
            *parents, end_of_path = root, *accepted
            for parent, node in zip(parents, accepted, strict=True):
                text.append(node.token)
                stats.accepted += 1
                yield Token(node.token, node.source, logits[parent.row])
            text.append(last)
            source = RECOVERED if end_of_path.children else BONUS if accepted else PLAIN
            yield Token(last, source, logits[end_of_path.row])
    finally:
        rewind(target, text)
