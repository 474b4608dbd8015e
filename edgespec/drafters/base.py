"""The contract between the planner and a way of guessing tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from edgespec.sampling import Distribution, Sampler

Path = tuple[int, ...]  # drafted tokens that follow the committed text


@dataclass(frozen=True)
class Guesses:
    """Candidates for one position, best first."""

    tokens: tuple[int, ...] = ()
    chances: tuple[float, ...] = ()  # of each being the target's token, in the drafter's own opinion
    # For the rejection rule, a drafter that has a distribution gives it. Tokens are then drawn from it, one for
    # each chance, and `tokens` only says which are likeliest.
    draft_probs: Distribution | None = None


class Drafter(ABC):
    name: str

    @abstractmethod
    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        """What follows `text` and then `path`. The drafter brings its own state up to date, and changes neither."""

    @abstractmethod
    def forget(self) -> None:
        """Drops all that it remembers of any text."""
