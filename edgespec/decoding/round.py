"""One request's part in a pass: a tree of guesses is scored and verified. Plain decoding is the empty tree."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from edgespec.chat.prompt import Prompt
from edgespec.decoding.tree import Node
from edgespec.decoding.verify import verify
from edgespec.drafters.base import Drafter, Guesses
from edgespec.model import Branch, Feed, Logits, Slot
from edgespec.replies import BONUS, PLAIN, RECOVERED
from edgespec.sampling.sampler import Sampler

FALLBACKS_AFTER = 4  # rounds in which no costly drafter was asked


class Token(NamedTuple):
    id: int
    source: str  # the drafter whose guess was accepted, or RECOVERED, BONUS or PLAIN
    logits: Logits  # the target's at its position; valid until the next pass


@dataclass(eq=False)
class Drafting:
    """How one request's tokens are guessed, and what the planner remembers about it. The default is plain decoding."""

    methods: Sequence[Drafter] = ()  # the engine's drafters that it uses, the most reliable first
    length: int | None = 0  # of a chain; None lets the planner grow a tree
    is_end: Callable[[int], bool] = lambda _: False
    notify: Callable[[str], None] = lambda _: None
    drafters: Sequence[Drafter] = ()  # its own, one for each method, while it has a slot
    generated: int = 0  # tokens
    unassisted: int = 0  # rounds in a row without a costly drafter

    def begin(self, slot: Slot) -> None:
        self.drafters = [method.for_slot(slot) for method in self.methods]
        if self.length is not None or not any(method.size for method in self.methods):
            self.unassisted = FALLBACKS_AFTER

    def follow(self, prompt: Prompt) -> None:
        for drafter in self.drafters:
            drafter.follow(prompt)

    def drop(self, drafter: Drafter, text: list[int], error: Exception) -> None:
        """For the rest of the reply."""
        self.methods = [method for method in self.methods if method.name != drafter.name]
        self.drafters = [other for other in self.drafters if other is not drafter]
        drafter.release(text)
        self.notify(f"The drafter `{drafter.name}` failed, and this reply goes on without it. {error}")

    def release(self, text: list[int]) -> None:
        for drafter in self.drafters:
            drafter.release(text)
        self.drafters = ()

    def taking_part(self) -> list[Drafter]:
        return [d for d in self.drafters if not d.is_fallback or self.unassisted >= FALLBACKS_AFTER]


@dataclass(eq=False)
class Round:
    slot: Slot
    text: list[int]  # the committed tokens before it
    unread: list[int]  # the end of the text, which the slot lacks
    sampler: Sampler
    drafting: Drafting
    room: int  # for guesses
    is_cancelled: Callable[[], bool]
    root: Node = field(default_factory=Node)
    nodes: list[Node] = field(default_factory=list)  # that the pass scores
    decided: list[tuple[Node, int]] = field(default_factory=list)  # each verified node, with the token after it
    error: Exception | None = None  # that a drafter raised. It ends this request, and no other

    def __post_init__(self) -> None:
        self.drafters = self.drafting.taking_part()

    def ask(self, drafter: Drafter, node: Node) -> Guesses:
        try:
            return Guesses() if self.error else drafter.propose(self.text, node.path, self.sampler)
        except drafter.failures as error:
            self.fail(drafter, error)
            return Guesses()

    def fail(self, drafter: Drafter, error: Exception) -> None:
        """A model or a head only makes the reply faster, so the reply can do without it."""
        if not drafter.size:
            self.error = error
        elif drafter in self.drafters:
            self.drafters = [other for other in self.drafters if other is not drafter]
            self.drafting.drop(drafter, self.text, error)

    def feed(self) -> Feed:
        """A walk of the tree. Its trunk stays in the slot."""
        self.nodes = nodes = self.root.walk()
        for row, node in enumerate(nodes):
            node.row = row
        trunk = [node.token for node in nodes[1:] if len(node.path) == node.row]
        parents = {child: node.row for node in nodes for child in node.children}
        branches = [Branch(node.token, parents[node]) for node in nodes[1 + len(trunk) :]]
        self._feed = Feed(self.slot, self.unread + trunk, 1 + len(trunk), branches)
        return self._feed

    def keep_accepted(self) -> None:
        """After `tokens`. Where the model cannot keep an accepted branch, the next pass reads it again."""
        if self.decided and (row := self.decided[-1][0].row) >= self._feed.outputs and self.slot.model.batch_invariant:
            self.slot.keep_branch(self._feed, row)

    def tokens(self, logits: Logits) -> Iterator[Token]:
        """The accepted guesses, and then the target's own token. Each is verified only when it is asked for."""
        paths = [node.path for node in self.nodes]
        for drafter in self.drafters:
            drafter.observe(self.text, paths, logits)
        node = self.root
        for outcome in verify(node, logits, self.text, self.sampler):
            if isinstance(outcome, Node):
                token = Token(outcome.token, outcome.source, logits[node.row])
            else:
                token = Token(outcome, RECOVERED if node.children else BONUS if node.path else PLAIN, logits[node.row])
            self.decided.append((node, token.id))
            yield token
            node = node.child(token.id) or node
