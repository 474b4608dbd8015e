"""What the target said and thought, on disk. Every kind of drafter learns from the same folder."""

import json
import os
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

VERSION = 1
TOP = 16  # of the target's likeliest tokens, at each position


@dataclass(frozen=True)
class Example:
    """Each array has a row for each token."""

    tokens: NDArray[np.int32]
    states: NDArray[np.uint16]  # the inputs of the tapped layers, as bfloat16: float16 would overflow
    top_ids: NDArray[np.int32]  # of the token that follows, likeliest first
    top_probs: NDArray[np.float16]  # all 0 within a prompt, which is not learned from

    @property
    def scored(self) -> NDArray[np.bool_]:
        return np.asarray(self.top_probs[:, 0] > 0)


def to_bfloat16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    return ((values.view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16)).astype(np.uint16)


def load(path: Path, with_states: bool = True) -> Example:
    with np.load(path) as arrays:
        states = arrays["states"] if with_states else np.empty((len(arrays["tokens"]), 0), np.uint16)
        return Example(arrays["tokens"], states, arrays["top_ids"], arrays["top_probs"])


class Corpus:
    """An example's file is named SIDE-NUMBER-SCORED.npz, and is there whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._manifest = folder, folder / "corpus.json"
        state = json.loads(self._manifest.read_bytes()) if self._manifest.exists() else {}
        self.seconds: float = state.get("seconds", 0.0)  # spent on writing it

    def files(self, side: str = "*") -> list[Path]:
        """`side` is "train" or "held"."""
        return sorted(self.folder.glob(f"{side}-*-*.npz"))

    def tokens(self, side: str = "*") -> int:
        return sum(int(path.stem.split("-")[2]) for path in self.files(side))

    def numbers(self) -> set[int]:
        return {int(path.stem.split("-")[1]) for path in self.files()}

    def add(self, number: int, held_out: bool, example: Example) -> None:
        with (scratch := self.folder / "unfinished").open("wb") as file:
            np.savez(file, **{field.name: getattr(example, field.name) for field in fields(example)})
        os.replace(scratch, self.folder / f"{'held' if held_out else 'train'}-{number:08}-{example.scored.sum()}.npz")

    def note(self, seconds: float) -> None:
        self.seconds = seconds
        (scratch := self.folder / "unfinished").write_text(json.dumps({"seconds": seconds}))
        os.replace(scratch, self._manifest)
