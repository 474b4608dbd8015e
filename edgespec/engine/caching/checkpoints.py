"""When a recurrent state is copied, and which of the copies are kept.

A state cannot be cut back, so a text serves a new prompt only up to its last checkpoint before they part. A slot gets
one shortly before each of its prompt's places, and before each fork, where another text was seen to part from it. Those
are the *needed* ones. *Spare* ones lie at intervals, for an edit that nobody foresaw, and for a pass that is cancelled.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence

from edgespec.model import Checkpoint, Slot

NEAR = 32  # tokens. A checkpoint that is no further before a place serves it
MARGIN = 8  # tokens before a place, at which a pass is cut. A text that parts there may respell the last few
INTERVAL = 512  # tokens. A copy costs about as much as reading four
AT_A_MESSAGE = 384  # tokens after a checkpoint, from which the end of a message gets the next
SPARE_SHARE, LEAST_SPARES = 0.25, 4  # of the capacity; and checkpoints
CARRIED_SHARE = 0.25  # of a saved copy's own size, that its spare checkpoints may add


def count_for(slots: int) -> int:
    """Checkpoints: all that one conversation needs, and for each further one its system prompt's and its last."""
    return 2 * slots + 4


def needed(slot: Slot) -> list[Checkpoint]:
    """The most valuable first."""
    forks = [checkpoint for checkpoint in slot.checkpoints if checkpoint.is_fork]
    found = [*map(slot.last_checkpoint, slot.places), *forks[:1], *forks[-1:], *slot.checkpoints[-1:]]
    return list(dict.fromkeys(filter(None, found)))


def needed_for_sent(slots: Iterable[Slot]) -> set[Checkpoint]:
    """Without those that only a text needs which was read while idle."""
    return {checkpoint for slot in slots for checkpoint in needed(slot) if checkpoint.length <= slot.sent}


def spares(slot: Slot) -> list[Checkpoint]:
    """The most valuable first. The last two lead, since they serve a step back to the turn before.

    The rest go by the tokens that each saves, times the chance that a text parts after it. Most part near their ends.
    """
    end, taken = len(slot.tokens), needed(slot)
    lengths = [0, *(checkpoint.length for checkpoint in slot.checkpoints), end]
    worth = {
        checkpoint: (length - before) * math.log((end - length + NEAR) / (end - after + NEAR))
        for checkpoint, before, length, after in zip(slot.checkpoints, lengths, lengths[1:], lengths[2:], strict=False)
        if checkpoint not in taken
    }
    last_two = list(worth)[-2:]
    return sorted(worth, key=lambda checkpoint: (checkpoint in last_two, worth[checkpoint]), reverse=True)


def within(checkpoints: list[Checkpoint], size: float) -> list[Checkpoint]:
    """As many of the first as have that many bytes."""
    return checkpoints[: bisect.bisect(list(itertools.accumulate(len(one.state) for one in checkpoints)), size)]


def to_carry(slot: Slot, room: float) -> list[Checkpoint]:
    """Those that go with a saved copy, which may take `room` bytes in all."""
    own = slot.saved_size()
    return within([*needed(slot), *within(spares(slot), CARRIED_SHARE * own)], room - own)


def trim(slots: Sequence[Slot], capacity: int) -> None:
    """To that many in all. `slots` are the latest used first. That one keeps what it needs, and the rest take turns."""
    first, *others = map(needed, slots)
    wanted = dict.fromkeys([*first, *filter(None, itertools.chain(*itertools.zip_longest(*others)))])
    spare = dict.fromkeys(checkpoint for slot in slots for checkpoint in spares(slot) if checkpoint not in wanted)
    sent_first = sorted(wanted, key=needed_for_sent(slots).__contains__, reverse=True)
    kept = set([*sent_first, *itertools.islice(spare, max(int(SPARE_SHARE * capacity), LEAST_SPARES))][:capacity])
    for slot in slots:
        slot.checkpoints = [checkpoint for checkpoint in slot.checkpoints if checkpoint in kept]


def covered(slot: Slot) -> int:
    """Tokens up to its last checkpoint."""
    return slot.checkpoints[-1].length if slot.checkpoints else 0


def would_serve(slot: Slot, read: int, lengths: Iterable[int]) -> bool:
    """Whether a checkpoint after `read` tokens would serve one of these, that none serves yet."""
    return any(read <= length <= read + NEAR and length > covered(slot) + NEAR for length in lengths)


def next_spare(slot: Slot, read: int, message_ends: Sequence[int]) -> int | None:
    """The length, from `read` on, at which one is due. None if a needed one follows soon after that."""
    last = covered(slot)
    index = bisect.bisect_left(message_ends, max(last + AT_A_MESSAGE, read))
    due = max(read, min([last + INTERVAL, *message_ends[index : index + 1]]))
    is_needless = any(due < place <= due + INTERVAL - AT_A_MESSAGE for place in (*slot.places, *slot.forks))
    return None if is_needless else due


def tokens_before_next(slot: Slot, message_ends: Sequence[int], count: int) -> int:
    """How many of `count` tokens the slot may read in one pass. An interval alone is not worth cutting that."""
    read = len(slot.tokens)
    stops = [place - MARGIN for place in (*slot.places, *slot.forks) if place - read > NEAR]
    if (spare := next_spare(slot, read, message_ends)) and read < spare < covered(slot) + INTERVAL:
        stops.append(spare)
    return min([count, *(stop - read for stop in stops)])
