"""Sets each hybrid stand-in, and a dense one of about its size, beside llama-server. It prints Markdown tables.

prefill    tokens a second over llama-server's, on the prompt
plain      the same for the reply, without speculation
guessed    with a drafter that costs nothing: chains of three, 70% of the guesses right. llama-server decodes plainly
passes     what a chain and a tree of four tokens cost, in one-token passes
together   four requests at once over one, without speculation
memory     of the recurrent states, after a pass with one guess and after one with many

All four programs of a pair stay loaded, and take turns at each measure. llama-server runs in every setting in the first
round, and from then on in the one that was best for that measure. The exit status is 1 if guesses changed a text.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from edgespec.machine import cpu
from edgespec.settings import MAX_DRAFT_LENGTH
from scripts.measure import hybrid_runners
from scripts.measure.hybrid_runners import TIMED_PASSES, Peer
from scripts.standins.cache import stand_in
from scripts.standins.full_size import TWINS

MEASURES = "prefill", "plain", "guessed", "passes", "together", "memory"
PEERS = "plain", "plain-flash"
WORDS = 1000, 60_000  # token ids that every stand-in has
AGAINST = {"prefill": "prefill", "plain": "plain", "guessed": "plain"}  # the measure of llama-server for each of ours
Row = list[str]


class Entrant:
    """One model in both programs, and what each round measured."""

    def __init__(self, name: str, path: Path, args: argparse.Namespace, resources: ExitStack) -> None:
        prompt = np.random.default_rng(0).integers(*WORDS, args.prompt + 1).tolist()
        setup = path, prompt, args.tokens, args.threads
        self.name, self.ours = name, resources.enter_context(hybrid_runners.ours(*setup))
        settings = args.peers if set(args.measures) & set(AGAINST) else []
        self._servers = {setting: resources.enter_context(ExitStack()) for setting in settings}
        self._peers = {s: stack.enter_context(hybrid_runners.peer(*setup, s)) for s, stack in self._servers.items()}
        self.best: dict[str, str] = {}  # llama-server's setting for each measure
        self.own: dict[str, list[float]] = defaultdict(list)
        self.theirs: dict[str, list[float]] = defaultdict(list)

    def time_ours(self, measure: str) -> None:
        if measure == "passes":
            found = dict(zip(("chain", "tree"), self.ours.pass_costs(), strict=True))
        elif measure == "together":
            found = {measure: self.ours.at_once(4) / self.ours.at_once(1)}
        else:
            found = {measure: getattr(self.ours, measure)()}
        for name, value in found.items():
            self.own[name].append(value)
            log(f"{self.name}, edgespec, {name}: {value:.2f}")

    def time_theirs(self, measure: str) -> None:
        run = {"prefill": Peer.prefill, "plain": Peer.plain}[measure]
        speeds = {s: run(self._peers[s]) for s in ([self.best[measure]] if measure in self.best else self._peers)}
        self.best[measure] = max(speeds, key=speeds.get)
        self.theirs[measure].append(max(speeds.values()))
        for setting, speed in speeds.items():
            log(f"{self.name}, llama-server ({setting}), {measure}: {speed:.2f}")

    def stop_beaten_servers(self) -> None:
        for setting in set(self._servers) - set(self.best.values()):
            self._servers[setting].close()

    def ratios(self, figure: str) -> list[float]:
        """For each round."""
        return divided(self.own[figure], self.theirs[AGAINST[figure]]) if figure in AGAINST else self.own[figure]


def log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def divided(first: list[float], second: list[float]) -> list[float]:
    return [one / other for one, other in zip(first, second, strict=True)]


def run_round(pair: list[Entrant], measures: list[str], is_backwards: bool) -> None:
    """What is compared runs close together in time."""
    for stage in (["prefill"], ["plain", "guessed"], ["passes"], ["together"]):
        wanted = [measure for measure in stage if measure in measures]
        turns: list[tuple[Callable[[str], None], str]] = []
        for entrant in pair:
            turns += [(entrant.time_ours, measure) for measure in wanted]
            turns += [(entrant.time_theirs, AGAINST[measure]) for measure in wanted[:1] if measure in AGAINST]
        for run, measure in turns[:: -1 if is_backwards else 1]:
            run(measure)
    for entrant in pair:
        entrant.stop_beaten_servers()


def figure_rows(hybrid: Entrant, dense: Entrant) -> Iterable[Row]:
    def cell(entrant: Entrant, figure: str) -> str:
        ratio = f"{statistics.median(entrant.ratios(figure)):.2f}"
        if figure not in AGAINST:
            return ratio
        own, theirs = statistics.median(entrant.own[figure]), statistics.median(entrant.theirs[AGAINST[figure]])
        return f"{ratio} ({own:.1f} over {theirs:.1f}, {entrant.best[AGAINST[figure]]})"

    for figure in hybrid.own:
        shares = divided(hybrid.ratios(figure), dense.ratios(figure))
        share = f"**{statistics.median(shares):.2f}** ({min(shares):.2f} to {max(shares):.2f})"
        yield [f"{hybrid.name}, {dense.name}", figure, cell(hybrid, figure), cell(dense, figure), share]


def facts_row(entrant: Entrant, measures: list[str]) -> Row:
    ours, guessing, memory = entrant.ours, ["-", "-"], ["-", "-"]
    if ours.guessed_replies:
        reply = ours.guessed_replies[0]
        guessing = [f"{(len(reply.tokens) - 1) / (reply.stats.rounds - 1):.2f}", "yes" if ours.kept_its_text else "NO"]
    if "memory" in measures and ours.model.states:
        memory = [f"{ours.state_memory(guesses) / 2**20:.1f}" for guesses in (1, MAX_DRAFT_LENGTH)]
    return [entrant.name, str(len(ours.model.slots)), *guessing, *memory]


def markdown(head: Row, rows: list[Row]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m scripts.measure.hybrids", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=TWINS, default=list(TWINS))
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--prefill-rounds", type=int, default=3, help="the first ones, since it takes longest")
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--tokens", type=int, default=48, help="of a reply")
    parser.add_argument("--threads", type=int, default=cpu.usable_cores())
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    args = parser.parse_args()
    if min(args.rounds, args.prefill_rounds) < 1 or args.prompt < 32 or args.tokens < TIMED_PASSES:
        parser.error(f"Give at least 1 round, a prompt of 32 tokens, and a reply of {TIMED_PASSES}.")
    return args


def main() -> None:
    args, figures, facts, kept_texts = parse_arguments(), [], [], True
    for hybrid in args.models:
        paths = {name: stand_in(name) for name in (hybrid, TWINS[hybrid])}
        with ExitStack() as resources:
            pair = [Entrant(name, path, args, resources) for name, path in paths.items()]
            for turn in range(args.rounds):
                measures = [one for one in args.measures if one != "prefill" or turn < args.prefill_rounds]
                run_round(pair, measures, is_backwards=turn % 2 == 1)
            figures += figure_rows(*pair)
            facts += [facts_row(entrant, args.measures) for entrant in pair]
            kept_texts &= all(entrant.ours.kept_its_text for entrant in pair)
    rounds = f"{args.rounds} rounds, and at most {args.prefill_rounds} of prefill"
    print(f"Medians of {rounds}, on {args.threads} threads. Speeds are in tokens a second.\n")
    print(markdown(["Hybrid and twin", "Measure", "Hybrid", "Twin", "Hybrid over twin (range)"], figures), end="\n\n")
    memory = [f"MiB of states, {guesses}" for guesses in ("1 guess", f"{MAX_DRAFT_LENGTH} guesses")]
    print(markdown(["Stand-in", "Slots", "Tokens a pass, guessed", "The same text", *memory], facts))
    raise SystemExit(not kept_texts)


if __name__ == "__main__":
    main()
