"""edgespec train"""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgespec import EdgespecError, Loading, SettingsError
from edgespec.cli import aborts, files, options, terminal
from edgespec.settings import TRAINED_KINDS, check_range

if TYPE_CHECKING:
    from edgespec.training.train import Result

WORTHWHILE = 1.05


@click.command(
    epilog=options.examples(
        "train smollm2:360m --kind eagle -o eagle.gguf --minutes 45",
        "train smollm2:1.7b --kind distill --draft smollm2:135m -o tuned.gguf --prompts mine.jsonl",
    )
)
@options.model
@click.option("--kind", type=click.Choice(TRAINED_KINDS), help="What to train.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The GGUF file to write.")
@click.option("--draft", metavar="MODEL", shell_complete=options.complete_model, help="The draft that distill tunes.")
@click.option(
    "--prompts", type=options.TEXT_FILE, help="JSON Lines, as for bench, for MODEL to answer.  [default: built-in]"
)
@click.option("--text", "texts", type=options.TEXT_FILE, multiple=True, help="A file for MODEL to read. Repeatable.")
@click.option("--minutes", default=30.0, help="For writing the corpus, which takes at most half, and for fitting.")
@click.option("--tokens", default=500_000, help="The corpus grows no further than this.")
@click.option("--corpus-only", is_flag=True, help="Spend all the time on the corpus, for later runs of any kind.")
@click.option(
    "--work", type=click.Path(path_type=Path, file_okay=False), help="Where corpora are kept.  [default: in the store]"
)
@options.threads
def train(**flags: Any) -> None:  # noqa: ANN401 - click passes the flags by name
    """Fit a drafter to MODEL, and print its file's path. It needs torch; running the result does not.

    After an interruption, the same command goes on where it was.
    """
    check_usage(flags)

    from edgespec.cli import bench_runs
    from edgespec.machine import disk
    from edgespec.store import local

    if flags["output"]:
        disk.check_is_new(flags["output"])
    prompts = [prompt.messages for prompt in bench_runs.read_prompts(flags["prompts"])] if flags["prompts"] else []
    texts = [files.as_prompt(files.read_text_file(path)) for path in flags["texts"]]
    target, drafts = files.find_models(flags["model"], flags["draft"])

    from edgespec.training import train as training
    from edgespec.training.material import Material

    given = {name: flags[name] for name in ("kind", "output", "minutes", "tokens", "threads")}
    work = flags["work"] or training.usual_work_folder()
    order = training.Order(
        target=target, draft=next(iter(drafts), None), material=Material(prompts, texts), work=work, **given
    )
    aborts.report()
    with terminal.progress_bars() as progress:
        result = training.train(order, lambda message: terminal.tell(message, ""), progress)
    if result:
        report(result)
        if not local.remember(flags["output"]):
            terminal.notify("It could not be linked into the store, so --draft auto finds it only beside the model.")
        terminal.write(f"{flags['output']}\n")


def check_usage(flags: dict[str, Any]) -> None:
    Loading(threads=flags["threads"])
    check_range("--minutes", flags["minutes"], 0.01)
    check_range("--tokens", flags["tokens"], 100)
    kind, output = flags["kind"], flags["output"]
    if [bool(kind), bool(output)] != [not flags["corpus_only"]] * 2:
        raise SettingsError("Give --kind and -o, or else --corpus-only.")
    if (kind == "distill") != (flags["draft"] not in (None, "none")):
        raise SettingsError("--kind distill tunes the model that --draft names. Give both, or neither.")
    if not importlib.util.find_spec("torch"):
        raise EdgespecError("Training needs torch. Install it: pip install torch")


def report(result: "Result") -> None:
    trial, before = result.trial, result.acceptance_before
    first, *later = (f"{acceptance:.1%}" for acceptance in trial.acceptances)
    lines = [
        f"Acceptance on {trial.positions:,} held-out tokens: {first} at run time, {result.acceptance:.1%} in training"
        + ("." if before is None else f", and {before:.1%} before it."),
        f"The next guesses, after right ones: {' and '.join(later)}. A guess costs {trial.step_cost:.2f} of a pass.",
        f"Predicted speed-up, without other drafters: {trial.speed_up:.2f}x.",
    ]
    terminal.tell("\n".join(lines), "")
    if trial.speed_up < WORTHWHILE:
        terminal.notify("This draft will hardly pay on this machine. More --tokens and --minutes make it better.")
