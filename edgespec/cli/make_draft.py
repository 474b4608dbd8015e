"""edgespec make-draft"""

from pathlib import Path

import click

from edgespec import settings
from edgespec.cli import aborts, files, options, terminal

WORTHWHILE = 1.05


@click.command("make-draft", epilog=options.examples("make-draft model.gguf -o draft.gguf --drop 6 --type q4_0"))
@options.model
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The GGUF file to write.")
@click.option("--drop", type=int, help="How many layers to drop.  [default: a quarter]")
@click.option("--type", "kind", type=click.Choice(settings.WEIGHT_TYPES, case_sensitive=False), help="Requantise.")
@options.threads
def make_draft(model: str, output: Path, drop: int | None, kind: str | None, threads: int | None) -> None:
    """Cut a draft from MODEL itself, by dropping the layers that it misses least. Prints the draft's path."""
    settings.Loading(threads=threads)
    target, _ = files.find_models(model)

    from edgespec.selfdraft import make

    aborts.report()
    with terminal.progress_bars() as progress:
        report = make.make_draft(target, output, drop, kind, threads, progress, terminal.notify)
    terminal.tell(
        f"Dropped {len(report.dropped)} of {report.layers} layers: {', '.join(map(str, report.dropped))}.", ""
    )
    terminal.tell(
        f"Acceptance on held-out prompts: {report.acceptance:.0%}. A step costs {report.step_cost:.2f} "
        f"of the target's. Predicted speed-up: {report.gain:.2f}x.",
        "",
    )
    if report.gain < WORTHWHILE:
        terminal.notify("This draft will hardly pay on this machine. A small model of the same family does better.")
    terminal.write(f"{output}\n")
