"""What the scheduler and the drafters need from a language model. llama/ implements it, and so do the tests' fakes."""

import bisect
import itertools
import mmap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.tiles import PlacedImage

Logits = NDArray[np.float32]
States = NDArray[np.float32]  # hidden ones
MAX_OUTPUTS = 48  # rows of logits in one pass; memory for them is reserved once


class PassCancelledError(Exception):
    """A pass was stopped halfway, as asked. The model can be used again."""


class Branch(NamedTuple):
    """A token that is scored beside a chain. It is kept only by `Slot.keep_branch`."""

    token: int
    parent: int  # the row of logits of the token that it follows


class Feed(NamedTuple):
    """One slot's part of a pass. It gets logits after the last `outputs` of its tokens, then after each branch."""

    slot: "Slot"
    tokens: Sequence[int]  # that are appended to the slot
    outputs: int
    branches: Sequence[Branch] = ()
    # A recurrent state can be cut back to just before the first token with logits, or to this length if that is less.
    committed: int | None = None

    @property
    def width(self) -> int:
        return len(self.tokens) + len(self.branches)

    def way_to(self, row: int) -> tuple[int, list[int]]:
        """For a branch's row of logits: how many of `tokens` lie past its fork, and the branch from there to it."""
        branch = []
        while row >= self.outputs:
            token, row = self.branches[row - self.outputs]
            branch.append(token)
        return self.outputs - 1 - row, branch[::-1]


@dataclass(frozen=True)
class CacheTraits:
    """What a model's KV cache can do. The defaults are those of ordinary attention."""

    can_fork: bool = True  # it can hold several slots, and the branches of a tree
    max_rollback: int | None = None  # tokens of the last pass that it can take back; None is any number


class CacheScope(NamedTuple):
    """Which of the texts that were read before may serve a request."""

    salt: str = ""  # only those that were read with the same one
    reuses: bool = True  # if not, none. Its own text still serves later requests

    def may_use(self, earlier: "CacheScope") -> bool:
        """What a request with that scope has read."""
        return self.reuses and self.salt == earlier.salt


UNSALTED = CacheScope()


class Model(Protocol):
    vocab_size: int
    context_size: int  # tokens in one slot, at most
    cache_size: int  # cells of the KV cache, which all slots share
    chunk: int  # tokens in one pass, at most
    cache: CacheTraits

    @property
    def slots(self) -> Sequence["Slot"]: ...

    @property
    def batch_invariant(self) -> bool:
        """Whether the last pass ran wholly on kernels whose results do not depend on what else is in it.

        Only then may `Slot.keep_branch` be called, which leaves cells out of order. Otherwise a branch is read again.
        """

    def run(self, feeds: Sequence[Feed], cancelled: Callable[[], bool] | None = None) -> list[Logits]:
        """One pass. The logits of each feed are valid until the next."""

    def expect(self, tokens: Sequence[int]) -> None:
        """Has a model that scores only part of its vocabulary score these too, until its KV cache is emptied."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A copy of a recurrent state. It never changes, so slots and saved copies that begin with its text share it."""

    length: int  # of that text
    state: mmap.mmap
    is_fork: bool = False  # whether it was taken because two texts were seen to part there


def size_of(checkpoints: Iterable[Checkpoint]) -> int:
    """In bytes. A shared one counts once."""
    return sum(len(checkpoint.state) for checkpoint in set(checkpoints))


@dataclass(eq=False)
class SavedSlot:
    """A copy of a slot, outside the KV cache."""

    tokens: list[int]
    state: mmap.mmap  # which goes straight back to the system when it is freed
    hidden: States | None  # for a head
    can_be_cut: bool
    salt: str = ""
    checkpoints: Sequence[Checkpoint] = ()  # the shortest first

    @property
    def checkpoint_lengths(self) -> list[int]:
        return [checkpoint.length for checkpoint in self.checkpoints]

    @property
    def own_size(self) -> int:
        """Its bytes, without the checkpoints."""
        return len(self.state) + (0 if self.hidden is None else self.hidden.nbytes)

    @property
    def size(self) -> int:
        return self.own_size + size_of(self.checkpoints)


class Slot:
    """One text in a model's KV cache. This class keeps the books, and a subclass moves the real keys and values."""

    has_state = False  # a recurrent one, which goes back further than the last pass only by a checkpoint
    has_window = False  # a sliding one, whose older cells a saved copy lacks

    def __init__(self, model: Model, number: int) -> None:
        self.model, self.number = model, number
        self.tokens: list[int] = []
        self.scope = UNSALTED  # of the request that has it, or had it last
        # A label for each token's cell. Slots that share a prefix have the same labels there, and others nowhere.
        self.cells: list[int] = []
        self._labels = itertools.count(number << 48)
        self.checkpoints: list[Checkpoint] = []  # the shortest first
        self.places: Sequence[int] = ()  # lengths that later prompts are likely to share, the most valuable first
        self.forks: set[int] = set()  # lengths that other texts were seen to share
        self.unsent_from: int | None = None  # where the tokens begin that were read while idle, for no request
        self.media: Sequence[PlacedImage] = ()  # of the prompt that it is reading

    @property
    def sent(self) -> int:
        """How many of its tokens belong to a request. The rest are never saved, and are the first to make way."""
        return len(self.tokens) if self.unsent_from is None else self.unsent_from

    def feed(self, tokens: Sequence[int], outputs: int, branches: Sequence[Branch] = ()) -> Logits:
        """Reads any number of tokens, in passes that hold nothing else."""
        # The first pass is the short one, so that all outputs come from the last.
        chunk = self.model.chunk
        last = max(0, len(tokens) - (chunk - len(branches)))
        for end in reversed(range(last, 0, -chunk)):
            self.model.run([Feed(self, tokens[max(0, end - chunk) : end], 0)])
        if not tokens:
            return np.empty((0, self.model.vocab_size), np.float32)
        return self.model.run([Feed(self, tokens[last:], outputs, branches)])[0]

    def show(self, media: Sequence[PlacedImage]) -> None:
        """The images of the text that it is going to read; none once it has."""
        self.media = media

    def encode_image(self, token: int, seconds: float) -> bool:
        """Works on the image whose cell comes next, for about that long. Says whether a pass can read the cell now."""
        return True

    def record(self, tokens: Sequence[int]) -> None:
        """The model calls this once it has read them."""
        self.cells[len(self.tokens) :] = itertools.islice(self._labels, len(tokens))
        self.tokens += tokens

    def truncate(self, length: int) -> None:
        """Cuts it to `length` tokens, or to fewer if it cannot be cut there."""
        while self.checkpoints and self.checkpoints[-1].length > length:
            self.checkpoints.pop()
        del self.tokens[length:]
        del self.cells[length:]
        if self.unsent_from is not None:
            self.unsent_from = min(self.unsent_from, length)

    def drop_unsent(self, wanted: int = 0) -> None:
        """Unless they are among its first tokens, which are now `wanted` by a request."""
        if self.unsent_from is not None:
            self.truncate(max(self.unsent_from, wanted))
            self.unsent_from = None

    def keep_branch(self, feed: Feed, row: int) -> None:
        """Right after the pass that read `feed`: the slot's text now ends with the branch that has this row."""
        lost, branch = feed.way_to(row)
        Slot.truncate(self, len(self.tokens) - lost)
        self.record(branch)

    def can_cut_to(self, length: int) -> bool:
        return True

    def reach(self, length: int) -> int:
        """How many tokens it would keep if it were cut to `length`."""
        return length if self.can_cut_to(length) else 0

    def would_lose(self, length: int, cells: int) -> bool:
        """Whether a pass of that many cells, for any slot, would take away what it needs to be cut to `length`."""
        return False

    def share(self, source: "Slot", length: int) -> None:
        """Drops its own tokens, and takes the first `length` of another slot. Their cells are not copied.

        `length` is one that the source can `reach`. It stays empty if there is no memory to copy a recurrent state.
        """
        self.cells, self.tokens = source.cells[:length], source.tokens[:length]
        self.checkpoints = [checkpoint for checkpoint in source.checkpoints if checkpoint.length <= length]

    def last_checkpoint(self, length: int) -> Checkpoint | None:
        """Of at most that many tokens."""
        index = bisect.bisect(self.checkpoints, length, key=lambda checkpoint: checkpoint.length)
        return self.checkpoints[index - 1] if index else None

    def add_checkpoint(self, length: int, is_fork: bool = False) -> None:
        """Remembers a recurrent state as it was after that many tokens, if it can be cut there and there is memory."""

    def checkpoint(self) -> None:
        """Adds one for all its tokens, in place of the one that the last such call made."""

    def states_before_last(self, text: list[int]) -> Sequence[States] | None:
        """The hidden states of each token but the last, for a head. None if it has not kept them all."""
        return None

    def saved_size(self) -> int:
        """The bytes that `save` would copy."""
        return 0

    def save(self, checkpoints: Iterable[Checkpoint] = ()) -> SavedSlot | None:
        """With these of its checkpoints. None if no copy can be made, as for want of memory."""
        return None

    def restore(self, saved: SavedSlot) -> None:
        raise NotImplementedError


class SlotPool(Protocol):
    """Hands a model's slots to requests; see engine/caching/prefix_cache.py."""

    model: Model

    def longest_shared(self, text: list[int], scope: CacheScope) -> int:
        """With any cached text that the scope allows."""

    def acquire(self, text: list[int], scope: CacheScope, *, places: Sequence[int] = ()) -> Slot | None: ...

    def release(self, slot: Slot) -> None:
        """It must hold no guesses, since it may be saved."""

    def before_reading(self, slot: Slot, count: int) -> int:
        """Takes a checkpoint if one is due, and says how many of `count` committed tokens the next pass may read."""

    def make_room(self, cells: int) -> bool: ...

    def clear(self) -> None: ...


class ParallelHeads(Protocol):
    count: int

    def predict(self, state: States, token: int) -> Logits:
        """A row for each of the next positions, from the last token and the state before it."""


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of the longest common prefix."""
    # Comparing slices runs at C speed, and the lists mostly differ only near their ends.
    low, high = 0, min(len(first), len(second))
    middle = high - 32
    while high - low > 32:
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle)
        middle = (low + high) // 2
    return next((index for index in range(low, high) if first[index] != second[index]), high)


def rewind(slot: Slot, text: list[int]) -> list[int]:
    """Cuts the slot to what it shares with `text`, and returns the rest of `text`: at least its last token."""
    slot.truncate(min(shared_length(slot.tokens, text), len(text) - 1))
    return text[len(slot.tokens) :]
