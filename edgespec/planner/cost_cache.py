"""Keeps measured costs between runs. The files hold only timings, and any of them may be deleted."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from edgespec.machine import disk
from edgespec.planner.costs import DENSE, HEARSAY, MAX_WIDTH, WIDE, Costs, Curve
from edgespec.planner.rebuilds import Rebuilds

VERSION = 1
MAX_FILES = 200


class CostCache:
    def __init__(self, folder: Path, identity: object) -> None:
        """`identity` is all that the costs depend on: the machine, the file and the settings."""
        self._path = folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.json"

    def load(self, prior: Sequence[float] = DENSE) -> Costs:
        """What is missing, damaged or of another version is measured again."""
        costs = Costs(prior)
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            stored = json.loads(self._path.read_bytes())
            if stored["version"] == VERSION:
                costs.curves = {int(band): to_curve(seconds, prior) for band, seconds in stored["seconds"].items()}
                if 0 < (rebuild := float(stored.get("rebuild", 0))) < min(c.level for c in costs.curves.values()):
                    costs.rebuilds = Rebuilds(rebuild)
        return costs

    def save(self, costs: Costs) -> None:
        """A cache that cannot be written only costs a few rounds of the next run."""
        seconds = {
            band: {width: curve.level * shape for width, shape in curve.shape.items()}
            for band, curve in costs.curves.items()
            if curve.shape
        }
        stored = {"version": VERSION, "seconds": seconds, "rebuild": costs.rebuilds.seconds}
        with suppress(OSError):
            if seconds:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with disk.replacing(self._path, ".costs-") as file:
                    file.write(json.dumps(stored).encode())
                for old in sorted(self._path.parent.iterdir(), key=os.path.getmtime)[:-MAX_FILES]:
                    old.unlink()


def to_curve(stored: dict[str, float], prior: Sequence[float]) -> Curve:
    seconds = {int(width): float(value) for width, value in stored.items()}
    if not all(
        (1 <= width <= MAX_WIDTH or width == WIDE) and 1e-9 < value < math.inf for width, value in seconds.items()
    ):
        raise ValueError("not a cost")
    level = min(seconds.values())
    shape = {width: value / level for width, value in seconds.items()}
    return Curve(level, shape, dict.fromkeys(seconds, HEARSAY), prior)
