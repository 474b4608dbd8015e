"""Jacobi iteration with a pool of n-grams, as in Lookahead Decoding.

A window of guesses at future positions rides along in the target's passes. Lane i sees the window's first level
up to i, and then its own later levels:

    text -- a0 -- a1 -- a2       level a
             \\     \\     \\
              b0    b1    b2     level b

The target's choice after b_i is c_i. Then (a_i, b_i, c_i) joins the pool, and b and c become the window.
"""

from collections.abc import Sequence

from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.drafters.recent import Recent
from edgespec.model import Logits, Slot
from edgespec.sampling.sampler import Sampler
from edgespec.tiles import text_only

LANES, LEVELS = 3, 2
MAX_ENTRIES = 32_768
CANDIDATES = 2
CHANCE = {2: 0.3, 1: 0.15}  # of the latest follower, when this many last tokens match


class Lookahead(Drafter):
    name = "lookahead"

    def __init__(self, pool: Recent[Path] | None = None) -> None:
        # From an n-gram's start to its followers, latest first. All requests share it.
        self._pool: Recent[Path] = Recent(MAX_ENTRIES) if pool is None else pool
        self._lanes: list[Path] = []  # each lane's tokens, oldest level first

    def for_slot(self, slot: Slot) -> Drafter:
        return Lookahead(self._pool)

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        ending = (*text[-LEVELS:], *path)
        for length, chance in CHANCE.items():
            if tokens := self._pool.get(ending[-length:]):
                return Guesses(tokens, tuple(chance / 2**rank for rank in range(len(tokens))))
        return Guesses()

    def riders(self, text: list[int]) -> Sequence[Path]:
        if not self._lanes:  # any start will do, and real text converges soonest
            seed = (text_only(text[-LANES * LEVELS :]) * LANES * LEVELS)[: LANES * LEVELS]
            self._lanes = [tuple(seed[lane * LEVELS : (lane + 1) * LEVELS]) for lane in range(LANES)]
        return [tip[:end] for lane, tip in enumerate(self._tips()) for end in range(lane + 1, len(tip) + 1)]

    def observe(self, text: list[int], paths: Sequence[Path], logits: Logits) -> None:
        rows = {path: row for row, path in enumerate(paths)}
        tips = self._tips()
        if not all(tip in rows for tip in tips):
            return
        for lane, tip in enumerate(tips):
            gram = (*self._lanes[lane], int(logits[rows[tip]].argmax()))
            for end in range(1, len(gram)):
                others = (token for token in self._pool.get(gram[:end], ()) if token != gram[end])
                self._pool.put(gram[:end], (gram[end], *others)[:CANDIDATES])
            self._lanes[lane] = gram[1:]

    def forget(self) -> None:
        self._pool.clear()
        self._lanes = []

    def _tips(self) -> list[Path]:
        first_level = tuple(lane[0] for lane in self._lanes)
        return [first_level[:index] + lane for index, lane in enumerate(self._lanes)]
