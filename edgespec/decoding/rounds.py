"""The one loop: draft, score, verify, commit, roll back. Plain decoding is the empty draft."""

from collections.abc import Generator
from dataclasses import dataclass

from edgespec.decoding.chain import ChainPlanner
from edgespec.decoding.tree import Node
from edgespec.decoding.verify import verify
from edgespec.model import Logits, Model, rewind
from edgespec.sampling import Sampler


@dataclass
class Counts:
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0


def score(target: Model, text: list[int], root: Node) -> Logits:
    nodes = root.walk()
    for row, node in enumerate(nodes):
        node.row = row
    return target.feed([*rewind(target, text), *(node.token for node in nodes[1:])], outputs=len(nodes))


def generate(
    target: Model, planner: ChainPlanner, prompt: list[int], sampler: Sampler, counts: Counts
) -> Generator[int, None, None]:
    """Yields tokens until the limit or the end of the context, or until it is closed.

    A token is committed, and counted, when it is yielded. However this ends, the target's cache then holds
    nothing but committed tokens.
    """
    text = list(prompt)
    end = min(target.context_size, len(prompt) + (sampler.settings.max_tokens or target.context_size))
    try:
        while len(text) < end:
            # The first token does not wait for a drafter to read the prompt.
            root = planner.plan(text, sampler, room=end - len(text) - 1) if counts.rounds else Node()
            logits = score(target, text, root)
            accepted, last = verify(root, logits, text, sampler)
            counts.rounds += 1
            counts.drafted += len(logits) - 1
            for node in accepted:
                text.append(node.token)
                counts.accepted += 1
                yield node.token
            text.append(last)
            yield last
    finally:
        rewind(target, text)
