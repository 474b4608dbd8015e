"""What was measured of each architecture on our kernels. `python -m scripts.check.architectures` writes the data."""

import json
from dataclasses import dataclass
from pathlib import Path

DATA = Path(__file__).with_suffix(".json")  # only the architectures that fall short
REMARKS = {  # that a user must know, although the architecture runs
    "minimax-m3": "llama.cpp runs its sparse attention as dense attention in a KV cache for several sequences, as "
    "edgespec's is. That changes the replies once a text is longer than the blocks that its indexer would choose.",
}


@dataclass(frozen=True)
class Verdict:
    runs: bool = True
    has_guarantee: bool = True  # of the same text with and without speculation
    shares_passes: bool = True  # among several requests
    cause: str = ""  # of each no, as a clause


def verdict_on(architecture: str | None) -> Verdict:
    return Verdict(**json.loads(DATA.read_text("utf-8")).get(architecture, {}))
