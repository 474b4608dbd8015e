"""The contract between the planner and a way of guessing tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from edgespec.chat.prompt import Prompt
from edgespec.errors import EdgespecError
from edgespec.model import Logits, Slot, SlotPool
from edgespec.sampling.places import Ids
from edgespec.sampling.sampler import Distribution, NoChoiceError, Sampler

Path = tuple[int, ...]  # drafted tokens that follow the committed text
CANDIDATES = 4  # of a model's guess
MODESTY = 1.5  # the target leaves a draft's candidates this many times as often as the draft itself would


class Guesses(NamedTuple):
    """Candidates for one position, best first."""

    tokens: tuple[int, ...] = ()
    chances: tuple[float, ...] = ()  # of each being the target's token, in the drafter's own opinion
    # For the rejection rule, a drafter that has a distribution gives it. Tokens are then drawn from it, one for
    # each chance, and `tokens` only says which are likeliest.
    draft_probs: Distribution | None = None


class Question(NamedTuple):
    drafter: "Drafter"
    text: list[int]
    path: Path
    sampler: Sampler
    margin: float  # the chance of reaching the node, in multiples of the chance at which a step of this drafter pays
    companions: tuple[Path, ...] = ()  # further nodes of the tree that are worth a place in the same step


class Window(NamedTuple):
    """A part of a text that a drafter could guess from."""

    dropped: int  # tokens that it would leave out
    seen: int
    unread: int  # of those that it would see


class Drafter(ABC):
    """The planner grows a tree one node at a time, and asks each drafter what may follow the node.

    An engine keeps one drafter of each method. Each request that runs gets its own from that one's `for_slot`.
    """

    name: str
    # The work of one guess, as a share of a pass of the target. It stands in until guesses have been timed.
    # A drafter of size 0 is asked at every node; any other only where its guess is likely to pay.
    size = 0.0
    reads_cheaply = False  # whether a token of a backlog costs it far less than one more token of a step
    nodes_in_a_step = 1  # of one request's tree, that `prepare` can score in one pass
    # A fallback knows little that a costly drafter does not, and is left out while one of those is at work.
    is_fallback = False
    # What its `guess` may raise. That drops a costly drafter from the request, and ends the request of any other.
    # Anything else goes to the thread that runs the scheduler.
    failures: type[Exception] = EdgespecError

    @abstractmethod
    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        """What follows `text` and then `path`. The drafter brings its own state up to date, and changes neither."""

    def propose(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        """Its guesses, less those that a schema or a grammar rules out."""
        try:
            guesses = self.guess(text, path, sampler)
            if not guesses.tokens or not sampler.constraint or (allowed := sampler.allowed([*text, *path])) is None:
                return guesses
        except NoChoiceError:  # this matters only if the target accepts the path, and then verification meets it too
            return Guesses()
        kept = [index for index, token in enumerate(guesses.tokens) if allowed[token]]
        tokens, chances = tuple(guesses.tokens[i] for i in kept), tuple(guesses.chances[i] for i in kept)
        return Guesses(tokens, chances, guesses.draft_probs)

    def for_slot(self, slot: Slot) -> "Drafter":
        """The drafter for the request in this slot of the target. One that follows no single text can serve all."""
        return self

    def swap_pool(self, swap: Callable[[SlotPool], SlotPool]) -> None:  # noqa: B027 - for one that has a pool of slots
        """Between `for_slot` and `follow`: until its release, it takes slots from what `swap` makes of its pool."""

    def follow(self, prompt: Prompt) -> None:  # noqa: B027 - optional
        """After `for_slot`, and again if the request's prompt is replaced."""

    def release(self, text: list[int]) -> None:  # noqa: B027 - optional
        """Its request has left the slot, with this text."""

    def forget(self) -> None:  # noqa: B027 - one that serves a single reply has no need
        """Drops all that it remembers of any text."""

    def prepare(self, questions: Sequence[Question], width: int) -> int:
        """May do a step of the work of several requests' drafters of its method in one pass, and returns its width.

        It is called until it returns 0, and each is then asked to guess. A pass of `width` tokens costs little more
        than one of a single token.
        """
        return 0

    def windows(self, text: list[int]) -> Sequence[Window]:
        """For the planner to choose from. One that need not read all of a text offers some as the text grows."""
        return ()

    def use_window(self, text: list[int], window: Window) -> None:  # noqa: B027 - for one that offers windows
        """One that it has just offered. A drafter that is never told must go by the text alone."""

    def seen(self, text: list[int]) -> int:
        """How many tokens of the text a step attends to."""
        return len(text)

    def unread(self, text: list[int], path: Path) -> int | None:
        """How many tokens `guess` would have to read first: 0 if it knows its answer, and None if it has none."""
        return 1

    def read_ahead(self, text: list[int], count: int) -> int:
        """Reads up to `count` of the tokens that `guess` would have to read first, and returns how many."""
        return 0

    def riders(self, text: list[int]) -> Sequence[Path]:
        """Paths whose logits it would learn from, if the pass has room for them. Each comes after its parent."""
        return ()

    def observe(self, text: list[int], paths: Sequence[Path], logits: Logits) -> None:  # noqa: B027 - optional
        """Is shown each pass: logits[i] is the target's after `text` and paths[i], whether that was accepted or not."""


def guesses_from(logits: Logits, history: list[int], sampler: Sampler, ids: Ids | None = None) -> Guesses:
    """For a drafter that computes logits of its own, for all tokens or for those `ids`."""
    if sampler.coupled:
        return modest_guesses(*sampler.preferences(logits, history, ids=ids))
    drawn = sampler.distribution(logits, history, ids)
    return modest_guesses(drawn.ids[:CANDIDATES].tolist(), drawn.probs[:CANDIDATES].tolist(), drawn)


def modest_guesses(tokens: list[int], probs: list[float], draft_probs: Distribution | None = None) -> Guesses:
    """From a model's ranking."""
    covered = sum(probs[:CANDIDATES])
    total = covered + MODESTY * (1 - covered)
    return Guesses(tuple(tokens[:CANDIDATES]), tuple([prob / total for prob in probs[:CANDIDATES]]), draft_probs)
