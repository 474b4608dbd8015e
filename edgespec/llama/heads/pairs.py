"""Which pairs of one slot's text a head's layer holds in its KV cache. layer_head.py says what a pair is.

    tokens of the text   0 ... KEPT_START - 1 | dropped | ... n - 1
    positions            0 ... KEPT_START - 1 |           ... n - 1 - dropped | lane 0: a path of guesses
                                                                              | lane 1: another

The target's states already sum up the whole text, so a layer sees only its start, where attention tends to rest, and
its end. That bounds both its KV cache and what it reads of a long prompt. The middle is dropped half a window at a
time, so what the layer sees depends on the text alone.

A lane is a sequence of llama.cpp's. All lanes hold the text's pairs, and each goes on with a path of the tree.
"""

from edgespec.llama.heads.head_formats import PAIR_WINDOW
from edgespec.model import shared_length

KEPT_START = 32
Path = tuple[int, ...]


def dropped_of(text: list[int]) -> int:
    step = PAIR_WINDOW // 2
    return step * -(-max(0, len(text) - PAIR_WINDOW) // step)


def seen_of(text: list[int]) -> int:
    """How many of its pairs a layer sees."""
    return len(text) - dropped_of(text)


class HeldPairs:
    def __init__(self, lanes: int) -> None:
        self.text: list[int] = []
        self.count = 0  # of the pairs that it sees of that text
        self.paths: list[Path] = [()] * lanes

    def token_at(self, position: int) -> int:
        """Its index in the text."""
        return position if position < KEPT_START else position + dropped_of(self.text)

    def shared_with(self, text: list[int]) -> int:
        """How many of its pairs that text has at the same positions."""
        shared, dropped = shared_length(self.text, text), dropped_of(text)
        past_start = shared - dropped if dropped == dropped_of(self.text) else 0
        return min(self.count, max(min(shared, KEPT_START), past_start))

    def depths_on(self, path: Path) -> list[int]:
        """How far each lane follows it."""
        return [shared_length(list(own), list(path)) for own in self.paths]
