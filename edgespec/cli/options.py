"""Flags that several commands share, and their way into the settings classes."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from edgespec import settings
from edgespec.cli import terminal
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


threads = click.option("-t", "--threads", type=int, help="[default: one for each core]")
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
    click.option("--cache-type", type=click.Choice(settings.CACHE_TYPES), default=Loading.cache_type,
                 help="How keys and values are kept; q8_0 takes about half the memory."),
    click.option("--gpu-layers", default=Loading.gpu_layers, help="Target layers on the GPU; -1 is all."),
    click.option("--draft-gpu-layers", default=Loading.draft_gpu_layers, help="Draft layers on the GPU."),
)
# fmt: on


def exit_on_abort(message: str) -> None:
    terminal.complain(f"llama.cpp stopped: {message}. The model's file is damaged or not supported; try another.")
    os._exit(1)


def report_aborts() -> None:
    from edgespec.llama import runtime

    runtime.on_abort(exit_on_abort)


def open_engine(target: Path, draft: Path | None, loading: Loading) -> "closing[Engine]":
    # Imported here, so that --help and wrong usage do not wait for llama.cpp.
    from edgespec.engine import Engine

    report_aborts()
    return closing(Engine(target, draft, loading, terminal.notify))
