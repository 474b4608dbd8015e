"""Everything that is shown. Generated text goes to stdout, the rest to stderr."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

# Control characters other than tab and newline, as escapes: a terminal would obey them.
VISIBLE = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


def console() -> Console:
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def tell(message: str, style: str = "dim") -> None:
    console().print(message.translate(VISIBLE), style=style)


def notify(message: str) -> None:
    tell(f"Note: {message}", "yellow")


def complain(message: str) -> None:
    tell(f"Error: {message}", "red")


def write(text: str) -> None:
    sys.stdout.write(text.translate(VISIBLE) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def show_llama_log() -> None:
    handler = logging.StreamHandler()
    handler.terminator = ""
    log = logging.getLogger("edgespec.llama")
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of a stage, how much of it is done, and its size. Each stage gets a bar."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bars = Progress(*columns, console=console(), auto_refresh=False, redirect_stdout=False)
    stages: dict[str, TaskID] = {}

    def update(stage: str, done: int, total: int) -> None:
        if stage not in stages:
            bars.start()  # not before: a download draws a bar of its own
            stages[stage] = bars.add_task(stage)
        bars.update(stages[stage], completed=done, total=total, refresh=True)

    try:
        yield update
    finally:
        if stages:
            bars.stop()
