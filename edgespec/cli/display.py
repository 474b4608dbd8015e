"""Shows a reply: streamed with a line of statistics, or as JSON."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

from edgespec import Chunk, Reply, Sampling, Stream
from edgespec.chat.prompt import Prompt
from edgespec.cli import terminal
from edgespec.cli.markdown import Highlighter, Line, dimmed
from edgespec.cli.screen import RESET, Screen, sgr
from edgespec.progress import Progress

# By a token's source. Any other drafter is bright green.
COLOURS = defaultdict(
    lambda: "92", draft="32", lookup="36", recycle="34", lookahead="35", recovered="31", bonus="33", plain=""
)


def can_be_inline(prompt: Prompt, sampling: Sampling) -> bool:
    """Whether the reply's text will have its reasoning. That of a reply under a schema is the answer alone."""
    return not prompt.form or prompt.form.keeps_reasoning_inline(sampling)


def as_json(reply: Reply, is_inline: bool) -> dict[str, object]:
    return {
        "text": reply.text if is_inline else reply.content,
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
        when = " before the answer" * bool(reply.reasoning_content and not reply.content)
        parts.append(("limit reached" if reply.finish_reason else "interrupted") + when)
    return f"[{', '.join(parts)}]"


class Pane:
    """Streamed text on stdout or stderr. It is styled only where the terminal shows styles."""

    def __init__(self, output: TextIO, style: Callable[[str, bool], Line] | None) -> None:
        self._output = output
        self._screen = Screen(output, style) if style and terminal.is_styled(output) else None
        self.in_line = False

    def write(self, text: str, more_at_once: bool, colour: str = "") -> None:
        self.in_line = not text.endswith("\n") if text else self.in_line
        if self._screen:
            self._screen.write(text, more_at_once)
        elif colour:
            print(sgr(colour), text.translate(terminal.VISIBLE), RESET, sep="", end="", file=self._output, flush=True)
        elif text:
            terminal.write(text, self._output)

    def end_line(self) -> None:
        if self._screen:
            self._screen.end_line()
        elif self.in_line:
            terminal.write("\n", self._output)
        self.in_line = False


class Display:
    """Of one reply: a bar while its prompt is read, then its reasoning on stderr, and its answer on stdout.

    If it `is_inline`, stdout gets all that the model wrote, with the marks around the reasoning. If it
    `hides_reasoning`, a terminal gets only a heading in its place.
    """

    def __init__(self, markdown: bool, is_inline: bool, by_source: bool = False, hides_reasoning: bool = False) -> None:
        self._hides_reasoning = hides_reasoning
        self._is_inline, self._by_source = is_inline, by_source and terminal.is_styled(sys.stdout)
        self._answer = Pane(sys.stdout, Highlighter().style if markdown and not by_source else None)
        self._reasoning = Pane(sys.stderr, dimmed)
        self._is_reasoning = False
        self._bars = ExitStack()
        self._bar: Progress | None = None

    def reading(self, done: int, total: int) -> None:
        if not self._answer.in_line and not self._reasoning.in_line:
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
        self._reasoning.end_line()
        if sys.stdout.isatty():
            self._answer.end_line()

    @contextmanager
    def _ending(self, reply: Reply) -> Iterator[None]:
        try:
            yield
        finally:
            self.make_way()
        text = reply.text if self._is_inline else reply.content
        if reply.finish_reason and not sys.stdout.isatty() and not text.endswith("\n"):
            terminal.write("\n")

    def _write(self, chunk: Chunk) -> None:
        self._hide_bar()
        thoughts, answer = ("", chunk.text) if self._is_inline else (chunk.reasoning_content, chunk.content)
        if thoughts:
            self._turn_to(is_reasoning=True)
        if self._is_reasoning and not self._hides_reasoning:  # also without text, so that the end of a round is drawn
            self._reasoning.write(thoughts, not chunk.ends_round)
        if answer:
            self._turn_to(is_reasoning=False)
        if not self._is_reasoning:
            self._answer.write(answer, not chunk.ends_round, COLOURS[chunk.source] if self._by_source else "")

    def _turn_to(self, is_reasoning: bool) -> None:
        """The headings tell the two apart where there are no styles."""
        if is_reasoning != self._is_reasoning:
            self._is_reasoning = is_reasoning
            self.make_way()
            if not self._hides_reasoning:
                terminal.tell("[reasoning]" if is_reasoning else "[end of reasoning]")
            elif is_reasoning and sys.stderr.isatty():
                terminal.tell("[reasoning, hidden]")

    def _hide_bar(self) -> None:
        if self._bar:
            self._bars.close()
            self._bar = None
