"""Flags that several commands share, and their way into the settings classes."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import click
from click.shell_completion import CompletionItem

from edgespec import settings
from edgespec.cli import files, terminal
from edgespec.errors import EdgespecError
from edgespec.progress import no_progress
from edgespec.settings import Loading, Sampling

if TYPE_CHECKING:
    from edgespec.engine import Engine

Command = TypeVar("Command", bound=Callable[..., None])
Settings = TypeVar("Settings", settings.Loading, settings.Sampling, settings.Speculation)


def group(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def settings_from(kind: type[Settings], flags: Mapping[str, Any]) -> Settings:
    """Flags are named after the fields that they set."""
    return kind(**{field.name: flags[field.name] for field in dataclasses.fields(kind) if field.name in flags})


def parse_methods(value: str) -> tuple[str, ...] | None:
    named = {"auto": None, "off": ()}
    return named[value] if value in named else tuple(dict.fromkeys(name.strip() for name in value.split(",")))


def parse_length(context: click.Context, option: click.Parameter, value: str) -> int | None:
    try:
        return None if value == "auto" else int(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is neither auto nor a whole number.", context, option) from None


def parse_workers(_context: click.Context, _option: click.Parameter, value: str | None) -> tuple[str, ...]:
    return () if value is None else tuple(name.strip() for name in value.split(","))


def read_template(_context: click.Context, _option: click.Parameter, path: Path | None) -> str | None:
    if path and not (source := files.read_text_file(path)).strip():
        raise EdgespecError(f"{path} is empty. Give a file with a Jinja chat template.")
    return source if path else None


def examples(*commands: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {c}" if "edgespec " in c else f"  edgespec {c}" for c in commands)


def complete_model(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Names if any begin like this; otherwise the shell completes a path."""
    from edgespec.store import catalog, local

    known = dict.fromkeys([*(model.name for model in local.models()), *catalog.entries()])
    names = [CompletionItem(name) for name in known if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]


TEXT_FILE = click.Path(path_type=Path, readable=False)  # files.py reads it, and explains what goes wrong
model = click.argument("model", shell_complete=complete_model)
threads = click.option("-t", "--threads", type=int, help="[default: one for each fast core]")
verbose = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=lambda _context, _option, value: terminal.show_llama_log() if value else None,
    help="Show llama.cpp's log.",
)
# fmt: off
sampling = group(
    click.option("--top-k", default=Sampling.top_k, help="Keep this many tokens; 0 keeps all."),
    click.option("--top-p", default=Sampling.top_p, help="Keep the likeliest tokens that add up to this."),
    click.option("--min-p", default=Sampling.min_p, help="Drop tokens below this share of the likeliest."),
    click.option("--repeat-penalty", default=Sampling.repeat_penalty, help="Divides the logits of the last 64 tokens."),
    click.option("--presence-penalty", default=Sampling.presence_penalty, help="Is taken from their logits once."),
    click.option("--frequency-penalty", default=Sampling.frequency_penalty, help="Is taken for each occurrence."),
    click.option("--seed", type=int, help="Makes sampled text repeatable."),
    click.option("--stop", multiple=True, metavar="TEXT", help="End the reply before this text. Repeatable."),
)
speculation = group(
    click.option("--draft-length", default="auto", metavar="auto|N", callback=parse_length,
                 help="Tokens to draft in each round."),
    click.option("--verify", type=click.Choice(settings.RULES), default="auto",
                 help="The rule that accepts sampled drafts. Both are exact."),
)
loading = group(
    click.option("-c", "--ctx-size", "context_size", type=int,
                 help="Tokens of context.  [default: 4096, or the model's own if smaller]"),
    threads,
    click.option("--cache-type", type=click.Choice(settings.CACHE_TYPES),
                 help="How keys and values are kept; q8_0 takes about half the memory.  [default: f16]"),
    click.option("--mmap", is_flag=True, help="Leave the model on disk, so that it can be larger than the memory."),
    click.option("--gpu-layers", type=int, help="Target layers to offload; -1 is all.  [default: all that fit]"),
    click.option("--draft-gpu-layers", type=int, help="Draft layers on the GPU.  [default: all that fit]"),
    click.option("--rpc", metavar="HOST:PORT,...", callback=parse_workers,
                 help="Spread the target over these workers; see `edgespec worker`."),
    click.option("--chat-template-file", "chat_template", type=TEXT_FILE, callback=read_template,
                 help="A Jinja template, in place of the model's own."),
)
# fmt: on


def open_engine(target: Path, draft: Path | Literal["auto"] | None, loading: Loading, quiet: bool = False) -> "Engine":
    # Imported here, so that --help and wrong usage do not wait for llama.cpp.
    from edgespec.engine import Engine

    with nullcontext(no_progress) if quiet else terminal.progress_bars(passing=True) as progress:
        return Engine(target, draft, loading, terminal.notify, progress)
