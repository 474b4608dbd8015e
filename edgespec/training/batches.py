"""Examples, joined end to end as tensors."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgespec.training.corpus import Example, load


@dataclass(frozen=True)
class Batch:
    """Each row is a token that a drafter reads, and after which it is to guess."""

    tokens: Tensor
    states: Tensor  # the target's: at that token, or for a head at the one before
    top_ids: Tensor
    top_probs: Tensor
    positions: Tensor  # within the row's example
    remaining: Tensor  # rows after it there
    lengths: list[int]


def join(examples: Sequence[Example], lag: int, device: torch.device) -> Batch:
    """The states are `lag` tokens behind."""

    def column(parts: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(device)

    lengths = [len(example.tokens) - lag for example in examples]
    states = column([e.states[:length].view(np.int16) for e, length in zip(examples, lengths, strict=True)])
    return Batch(
        column([example.tokens[lag:] for example in examples]).long(),
        states.view(torch.bfloat16).float(),
        column([example.top_ids[lag:] for example in examples]).long(),
        column([example.top_probs[lag:] for example in examples]).float(),
        column([np.arange(length) for length in lengths]),
        column([np.arange(length)[::-1] for length in lengths]),
        lengths,
    )


def groups(files: Sequence[Path], tokens: int, with_states: bool) -> Iterator[list[Example]]:
    """Of about that many tokens each."""
    group: list[Example] = []
    for path in files:
        group.append(load(path, with_states))
        if sum(len(example.tokens) for example in group) >= tokens or path is files[-1]:
            yield group
            group = []


def shuffled_groups(files: Sequence[Path], tokens: int, with_states: bool, seed: int) -> Iterator[list[Example]]:
    """Without end."""
    rng = random.Random(seed)
    while True:
        yield from groups(rng.sample(files, len(files)), tokens, with_states)
