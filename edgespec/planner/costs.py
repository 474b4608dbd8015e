"""What a pass costs on this machine, learned from the passes themselves."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from edgespec.planner.rebuilds import Rebuilds

Clock = Callable[[], float]
MAX_WIDTH = 32  # tokens in a planned pass
WIDE = 128  # stands for all wider passes, which cost in proportion to their width
SHORT_CONTEXT = 1024  # costs are kept apart for each doubling of the context from here
TRUSTED = 5  # samples, after which a width's cost is believed
HEARSAY = 3  # samples that a cost counts for when it comes from another run, or another length of context
STALE = 100  # passes without a sample, after which it is doubted again
MEMORY = 30  # samples that a width's cost is averaged over
PADDED, PADDING_SHARE = 4, 1.3
REFRESH = 8  # passes for which a table of trusted costs stands
UNTRIED_SLOPE = 0.03  # of one token's cost, for each further token, until a wider pass has been seen
OPTIMISM = 0.7  # of the slope seen so far, beyond the widest pass seen; without it no wider one would be tried


def prior_of(size_read: Callable[[int], float]) -> list[float]:
    """A guess at the cost of each width, in passes of one token, from the weights that a pass of that width reads."""
    return [size_read(width) / size_read(1) + UNTRIED_SLOPE * (width - 1) for width in range(MAX_WIDTH + 1)]


DENSE = tuple(prior_of(lambda _: 1))


@dataclass
class Curve:
    """A pass takes level * shape[width] seconds.

    The level follows the machine's mood and the growing context within a few passes. The shape moves slowly, so a
    width measured in a bad minute is still comparable with the others.
    """

    level: float
    shape: dict[int, float] = field(default_factory=dict)
    samples: dict[int, int] = field(default_factory=dict)
    prior: Sequence[float] = DENSE  # the costs of untried widths follow its course, which bends if experts wake
    _first: dict[int, float] = field(default_factory=dict)  # samples that wait for a second
    _passes: int = 0
    _last_seen: dict[int, int] = field(default_factory=dict)
    _table: list[float] | None = None  # of the shape

    def record(self, width: int, seconds: float) -> None:
        if not self.trusts(width) or self._passes % REFRESH == 0:
            self._table = None
        seen, known = seconds / self.level, self.shape.get(width, math.inf)
        samples = self.samples[width] = min(self.samples.get(width, 0) + 1, MEMORY if self.trusts(width) else TRUSTED)
        self._passes = self._last_seen[width] = self._passes + 1
        # Noise only ever adds time, and a width that one hiccup made dear would never be tried again. A model's very
        # first pass is such a hiccup, since it maps the pages of its KV cache.
        if samples == 1:
            self._first[width] = seen
        elif samples <= 2:
            self.shape[width] = min(seen, known, self._first.pop(width, math.inf))
        else:
            surprise = min(max(seen / known, 0.7), 1.3)
            self.shape[width] *= surprise ** (1 / samples)
            self.level *= surprise**0.3

    def trusts(self, width: int) -> bool:
        return self.samples.get(width, 0) >= TRUSTED and self._passes - self._last_seen.get(width, 0) < STALE

    @property
    def widest(self) -> int:
        """Of the narrow passes seen twice; 0 if there was none."""
        return max(self.shape.keys() - {WIDE}, default=0)

    @property
    def narrowest(self) -> int:
        return min(self.shape)

    def table(self) -> list[float]:
        """Seconds by width, up to MAX_WIDTH. A narrow pass must have been seen."""
        return [self.level * cost for cost in self._shape_table()]

    def smooth_table(self) -> list[float]:
        """With each step between widths averaged over its neighbours.

        The noise in a wide pass's cost is as large as the cost of one more token, so its own steps are mostly luck.
        """
        table, narrowest = self.table(), self.narrowest
        smooth = table[: narrowest + 1]
        for width in range(narrowest + 1, MAX_WIDTH + 1):
            low, high = max(narrowest, width - 1 - width // 3), min(MAX_WIDTH, width + width // 3)
            smooth.append(smooth[-1] + (table[high] - table[low]) / (high - low))
        return smooth

    def _shape_table(self) -> list[float]:
        self._table = self._table or self._make_table()
        return self._table

    def _make_table(self) -> list[float]:
        widths = sorted(width for width in self.shape if width <= MAX_WIDTH)
        # No pass costs more than a wider one.
        shape = list(itertools.accumulate((self.shape[width] for width in reversed(widths)), min))[::-1]
        prior = self.prior
        if widths[0] > 1:
            widths, shape = [1, *widths], [shape[0] / prior[widths[0]], *shape]
        table = [shape[0]] * 2
        for (narrow, wide), (low, high) in zip(itertools.pairwise(widths), itertools.pairwise(shape), strict=True):
            scale = (high - low) / (prior[wide] - prior[narrow])
            table += [low + scale * (prior[width] - prior[narrow]) for width in range(narrow + 1, wide + 1)]
        widest = widths[-1]
        scale = OPTIMISM * ((shape[-1] - shape[0]) / (prior[widest] - 1) if widest > 1 else shape[0])
        # Tokens are never cheaper than in a prompt, which tells much about widths that have not been tried.
        per_token = self.shape.get(WIDE, 0) / WIDE
        for width in range(widest + 1, MAX_WIDTH + 1):
            rise = max(scale * (prior[width] - prior[widest]), UNTRIED_SLOPE * shape[0] * (width - widest))
            table.append(max(shape[-1] + rise, per_token * width))
        return table

    def cheap_width(self, rebuild: float) -> int:
        """To which a draft's steps are padded; 0 for none. A single token's cost must be known first."""
        is_cheap = self.seconds(PADDED) <= PADDING_SHARE * self.seconds(1) + rebuild
        return PADDED if self.samples.get(1, 0) >= TRUSTED and is_cheap else 0

    def seconds(self, width: int) -> float:
        if width <= MAX_WIDTH:
            return self.level * self._shape_table()[width]
        return width * (self.level * self.shape[WIDE] / WIDE if WIDE in self.shape else self.table()[-1] / MAX_WIDTH)


class Costs:
    """Of one model's passes, by width and length of context. The curves leave out what a change of shape costs."""

    def __init__(self, prior: Sequence[float] = DENSE) -> None:
        self.prior = prior
        self.curves: dict[int, Curve] = {}
        self.rebuilds = Rebuilds()
        self.steps = 1.0  # passes that a drafter's guess has taken lately

    @property
    def has_timed_reading(self) -> bool:
        """Whether the cost of a wide pass is known."""
        return any(WIDE in curve.shape for curve in self.curves.values())

    def count_steps(self, steps: int) -> None:
        self.steps += (steps - self.steps) / MEMORY

    def record(self, width: int, context: int, seconds: float) -> None:
        if seconds <= 0:
            return
        if width > MAX_WIDTH:
            width, seconds = WIDE, seconds * WIDE / width
        band = self._band(context)
        if band not in self.curves:
            # A new band starts from its neighbour's shape, which its own first samples soon replace.
            near = self.curve(context)
            curve = Curve(seconds, prior=self.prior)
            if near:
                curve.shape, curve.samples = near.shape.copy(), dict.fromkeys(near.shape, HEARSAY)
                curve.level = near.level * seconds / near.seconds(width)
            self.curves[band] = curve
        self.curves[band].record(width, seconds)

    def curve(self, context: int) -> Curve | None:
        """The nearest to this context; None until a narrow pass has been seen twice."""
        if (band := self._band(context)) in self.curves and self.curves[band].widest:
            return self.curves[band]
        known = [other for other, curve in self.curves.items() if curve.widest]
        return self.curves[min(known, key=lambda other: abs(other - band))] if known else None

    @staticmethod
    def _band(context: int) -> int:
        return (context // SHORT_CONTEXT).bit_length()
