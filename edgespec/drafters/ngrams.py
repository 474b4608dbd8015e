"""Guesses what a draft model will say next, so that its step can score that too."""

from collections.abc import Sequence

ORDERS = (3, 2, 1)
MAX_ENTRIES = 65_536  # at about 130 bytes each


class NGrams:
    def __init__(self) -> None:
        self._next: dict[tuple[int, ...], int] = {}  # what last followed each run of tokens

    def learn(self, tokens: Sequence[int], count: int) -> None:
        """From the last `count` of the tokens."""
        if len(self._next) > MAX_ENTRIES:
            self._next.clear()
        recent = tuple(tokens[-count - ORDERS[0] :])
        for at in range(max(1, len(recent) - count), len(recent)):
            for order in ORDERS:
                self._next[recent[max(0, at - order) : at]] = recent[at]

    def continuation(self, tokens: Sequence[int], count: int) -> list[int]:
        """Where nothing is known, it repeats the last token."""
        recent = tuple(tokens[-ORDERS[0] :])
        for _ in range(count):
            known = (self._next[key] for order in ORDERS if (key := recent[-order:]) in self._next)
            recent += (next(known, recent[-1]),)
        return list(recent[len(recent) - count :])

    def clear(self) -> None:
        self._next.clear()
