"""The contract between the planner and a way of guessing tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from edgespec.model import Logits
from edgespec.sampling.sampler import Distribution, NoChoiceError, Sampler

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
    """The planner grows a tree one node at a time, and asks each drafter what may follow the node."""

    name: str
    # The work of one guess, as a share of a pass of the target. It stands in until guesses have been timed.
    # A drafter of size 0 is asked at every node; any other only where its guess is likely to pay.
    size = 0.0
    # An understudy knows little that a costly drafter does not, and is left out while one of those is at work.
    is_understudy = False

    @abstractmethod
    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        """What follows `text` and then `path`. The drafter brings its own state up to date, and changes neither."""

    def propose(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        """Its guesses, less those that a schema or a grammar rules out."""
        try:
            guesses = self.guess(text, path, sampler)
        except NoChoiceError:  # among the tokens that it scores
            return Guesses()
        if not guesses.tokens or not sampler.constraint or (allowed := sampler.allowed([*text, *path])) is None:
            return guesses
        kept = [index for index, token in enumerate(guesses.tokens) if allowed[token]]
        tokens, chances = tuple(guesses.tokens[i] for i in kept), tuple(guesses.chances[i] for i in kept)
        return Guesses(tokens, chances, guesses.draft_probs)

    def forget(self) -> None:  # noqa: B027 - one that serves a single reply has no need
        """Drops all that it remembers of any text."""

    def unread(self, text: list[int], path: Path) -> int | None:
        """How many tokens `guess` would have to read first; None if it cannot guess there."""
        return 1

    def riders(self, text: list[int]) -> Sequence[Path]:
        """Paths whose logits it would learn from, if the pass has room for them. Each comes after its parent."""
        return ()

    def observe(self, text: list[int], paths: Sequence[Path], logits: Logits) -> None:  # noqa: B027 - optional
        """Is shown each pass: logits[i] is the target's after `text` and paths[i], whether that was accepted or not."""
