"""Has several settings answer the same prompts in turns, and sums up their speeds."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from edgespec.message import Message
from edgespec.replies import Reply


@dataclass(frozen=True)
class Prompt:
    id: str
    category: str
    messages: tuple[Message, ...]


Runner = Callable[[Prompt], Reply]
Results = dict[str, list[list[Reply]]]  # [setting][prompt][repeat]


def alternate(
    runners: Mapping[str, Runner], prompts: Sequence[Prompt], repeats: int, progress: Callable[[str, int, int], None]
) -> Results:
    """All settings answer a prompt before the next one, each time in another order, so that drift hits them alike."""
    names = list(runners)
    results: Results = {name: [[] for _ in prompts] for name in names}
    for turn in range(repeats * len(prompts)):
        index, first = turn % len(prompts), turn % len(names)
        progress("Prompts", turn, repeats * len(prompts))
        for name in names[first:] + names[:first]:
            results[name][index].append(runners[name](prompts[index]))
    progress("Prompts", repeats * len(prompts), repeats * len(prompts))
    return results


def speed(replies: Sequence[Sequence[Reply]]) -> float | None:
    """The geometric mean, over prompts, of each prompt's median tokens a second. A one-token reply has no speed."""
    medians = [statistics.median(reply.stats.tokens_per_second for reply in repeats) for repeats in replies]
    return statistics.geometric_mean(timed) if (timed := [median for median in medians if median]) else None
