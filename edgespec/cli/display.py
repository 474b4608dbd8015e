"""Shows a reply: streamed with a line of statistics, or as JSON."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from edgespec import Chunk, Reply, Stream
from edgespec.cli import terminal
from edgespec.cli.markdown import Highlighter
from edgespec.cli.screen import RESET, Screen, sgr
from edgespec.progress import Progress

# By a token's source. Any other drafter is bright green.
COLOURS = defaultdict(
    lambda: "92", draft="32", lookup="36", recycle="34", lookahead="35", recovered="31", bonus="33", plain=""
)


def as_json(reply: Reply) -> dict[str, object]:
    return {
        "text": reply.text,
        "content": reply.content,
        "reasoning_content": reply.reasoning_content,
        "tokens": reply.tokens,
        "prompt_tokens": reply.prompt_tokens,
        "finish_reason": reply.finish_reason,
        "stats": {
            "tokens_per_second": reply.stats.tokens_per_second,
            "prompt_tokens_per_second": reply.stats.prompt_tokens_per_second,
            "rounds": reply.stats.rounds,
            "drafted": reply.stats.drafted,
            "accepted": reply.stats.accepted,
            "kernels": reply.stats.kernels,
            "batch_invariant": reply.stats.batch_invariant,
        },
    }


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def summary(reply: Reply) -> str:
    stats = reply.stats
    if not stats.rounds:
        return "[interrupted while reading the prompt]"
    parts = [counted(len(reply.tokens), "token"), f"{reply.stats.tokens_per_second:.1f} tokens/s"]
    if stats.drafted:
        parts.append(f"{stats.accepted / stats.drafted:.0%} of {stats.drafted} drafted accepted")
    parts.append(f"{len(reply.tokens) / stats.rounds:.2f} tokens/pass")
    parts.append(f"{reply.stats.kernels} kernels{'' if reply.stats.batch_invariant else ' (not batch-invariant)'}")
    if reply.finish_reason != "stop":
        parts.append("limit reached" if reply.finish_reason else "interrupted")
    return f"[{', '.join(parts)}]"


class Display:
    """Of one reply: a bar while its prompt is read, then its text."""

    def __init__(self, markdown: bool, by_source: bool = False) -> None:
        styled = terminal.is_styled(sys.stdout)
        self._by_source = by_source and styled
        wanted = styled and markdown and not by_source
        self._screen = Screen(sys.stdout, Highlighter()) if wanted else None
        self._bars = ExitStack()
        self._bar: Progress | None = None
        self._in_line = False

    def reading(self, done: int, total: int) -> None:
        if not self._in_line:
            self._bar = self._bar or self._bars.enter_context(terminal.progress_bars(passing=True))
            self._bar(f"Reading {total:,} tokens", done, total)

    def show(self, stream: Stream) -> None:
        with self._ending(reply := stream.reply), stream:
            for chunk in stream:
                self._write(chunk)
        if self._by_source:
            legend = (
                f"{sgr(COLOURS[source])}{count} {source}{RESET}" for source, count in reply.stats.sources.most_common()
            )
            print(", ".join(legend), flush=True)

    def make_way(self) -> None:
        """For a message, which should not begin in the middle of a line."""
        self._hide_bar()
        if self._screen:
            self._screen.end_line()
        elif self._in_line and sys.stdout.isatty():
            terminal.write("\n")
        self._in_line = self._in_line and not sys.stdout.isatty()

    @contextmanager
    def _ending(self, reply: Reply) -> Iterator[None]:
        try:
            yield
        finally:
            self.make_way()
        if reply.finish_reason and not sys.stdout.isatty() and not reply.text.endswith("\n"):
            terminal.write("\n")

    def _write(self, chunk: Chunk) -> None:
        self._hide_bar()
        self._in_line = not chunk.text.endswith("\n") if chunk.text else self._in_line
        if self._screen:
            self._screen.write(chunk.text, more_at_once=not chunk.ends_round)
        elif self._by_source:
            print(sgr(COLOURS[chunk.source]), chunk.text.translate(terminal.VISIBLE), RESET, sep="", end="", flush=True)
        elif chunk.text:
            terminal.write(chunk.text)

    def _hide_bar(self) -> None:
        if self._bar:
            self._bars.close()
            self._bar = None
