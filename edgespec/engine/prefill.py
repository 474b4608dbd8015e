"""Cuts prompts into pieces that ride in the passes of other requests without holding them up for long."""

from collections.abc import Sequence

from edgespec.engine.request import Request

PAUSE = 0.35  # seconds that a pass with a piece should take, while other requests wait for their next tokens
FIRST_PIECE, LEAST_PIECE = 16, 8  # tokens. A new prompt's speed is unknown, since it depends on how far in it starts
SHARE_OF_THE_OLDEST = 4  # it gets at least one part in this many, so that short prompts cannot starve it


class Prefill:
    def __init__(self) -> None:
        self._piece = FIRST_PIECE  # tokens of prompts, in a pass that others wait for
        self._timed: set[Request] = set()  # the readers for which that was measured

    def cut(self, readers: Sequence[Request], width: int, others_wait: bool) -> dict[Request, int]:
        """How many tokens each reads in this pass, which has room for `width`. Short prompts go first."""
        if not self._timed.issuperset(readers):
            self._piece = min(self._piece, FIRST_PIECE)
        self._timed = set(readers)
        if not readers:
            return {}
        left = min(width, self._piece) if others_wait else width
        counts = dict.fromkeys(readers, 0)
        counts[readers[0]] = min(readers[0].unread, left // SHARE_OF_THE_OLDEST)
        left -= counts[readers[0]]
        for reader in sorted(readers, key=lambda reader: reader.unread):
            more = min(left, reader.unread - counts[reader])
            counts[reader] += more
            left -= more
        return {reader: count for reader, count in counts.items() if count}

    def time_pass(self, tokens: int, seconds: float) -> None:
        """`tokens` of prompts were in it."""
        if tokens and seconds > 0:
            self._piece = max(LEAST_PIECE, int(tokens * PAUSE / seconds))
