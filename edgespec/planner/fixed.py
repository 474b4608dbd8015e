"""Drafts a chain of a fixed length for each request that asks for one, whatever it costs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from edgespec.decoding.round import Round
from edgespec.decoding.tree import Node
from edgespec.drafters.base import Guesses
from edgespec.planner.costs import Costs
from edgespec.planner.draft_steps import DraftStep, DraftStepper

SURE = 10  # a margin at which a drafter takes any step that is likely to help


def draft_chains(rounds: Sequence[Round], places: int, stepper: DraftStepper, costs: Mapping[str, Costs]) -> int:
    """The chains grow evenly, until they are whole or have `places` tokens in all. Returns how many they have."""
    ends, drafted = {round: round.root for round in rounds}, 0
    while True:
        growing = [(r, end) for r, end in ends.items() if len(end.path) < min(r.room, r.drafting.length or 0)]
        if not (ends := dict(growing[: places - drafted])):
            return drafted
        for round, offers in gather_offers(ends, stepper, costs).items():
            end = ends.pop(round)
            if node := extend(round, end, offers):
                drafted += 1
                if not round.drafting.is_end(node.token):
                    ends[round] = node


def gather_offers(
    ends: Mapping[Round, Node], stepper: DraftStepper, costs: Mapping[str, Costs]
) -> dict[Round, dict[str, Guesses]]:
    offers: dict[Round, dict[str, Guesses]] = {round: {} for round in ends}
    steps = defaultdict(list)
    for round, end in ends.items():
        for drafter in round.drafters:
            offers[round][drafter.name] = Guesses() if drafter.size else round.ask(drafter, end)
            if drafter.size and (unread := drafter.unread(round.text, end.path)) is not None:
                steps[drafter.name].append(DraftStep(round, drafter, end, unread, SURE))
    for name, together in steps.items():
        for round, guesses in stepper.ask(together, costs[name]).items():
            offers[round][name] = guesses
    return offers


def extend(round: Round, end: Node, offers: Mapping[str, Guesses]) -> Node | None:
    """With the guess of the drafter that is surest."""
    if not (names := [name for name, guesses in offers.items() if guesses.tokens]):
        return None
    source = max(names, key=lambda name: offers[name].chances[0])
    draft_probs = offers[source].draft_probs
    return end.add(
        draft_probs.draw(round.sampler.draft_rng) if draft_probs else offers[source].tokens[0], source, draft_probs
    )
