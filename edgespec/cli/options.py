"""Flags that several commands share, and their way into the settings classes."""

import dataclasses
import importlib.util
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from edgespec import settings
from edgespec.chat.options import EFFORTS, ChatOptions
from edgespec.cli import files, terminal
from edgespec.drafters.registry import METHODS
from edgespec.errors import EdgespecError
from edgespec.settings import Sampling

Command = TypeVar("Command", bound=Callable[..., None])
Settings = TypeVar("Settings", settings.Loading, settings.Sampling, settings.Speculation, ChatOptions)


def group(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def settings_from(kind: type[Settings], flags: Mapping[str, Any]) -> Settings:
    """Flags are named after the fields that they set."""
    if kind is settings.Loading and "lora_files" in flags:
        flags = {**flags, "lora": dict.fromkeys(flags["lora_files"], 1.0) | flags["lora_scaled"] or None}
    return kind(**{field.name: flags[field.name] for field in dataclasses.fields(kind) if field.name in flags})


def given_flags() -> set[str]:
    """The names of those that the user gave."""
    context = click.get_current_context()
    return {name for name in context.params if context.get_parameter_source(name) != ParameterSource.DEFAULT}


def with_flags(error: EdgespecError) -> str:
    """Its message, with the flag in place of each field of the settings that it names."""
    kinds = settings.Loading, settings.Sampling, settings.Speculation
    flags = {field.name: f"--{field.name.replace('_', '-')}" for kind in kinds for field in dataclasses.fields(kind)}
    flags |= {"temperature": "--temp", "context_size": "--ctx-size", "methods": "--spec", "methods=()": "--spec off"}
    flags |= {name: f"--{name.replace('_', '-')}" for name in ("draft", "reasoning_budget", "chat_template_kwargs")}
    flags |= {"cache_dir_bytes": "--cache-dir-size", "dry_sequence_breakers": "--dry-sequence-breaker"}
    return re.sub("`([^` ]+)`", lambda match: flags.get(match[1], match[0]), str(error))


def parse_methods(value: str) -> tuple[str, ...] | None:
    named = {"auto": None, "off": ()}
    return named[value] if value in named else tuple(dict.fromkeys(name.strip() for name in value.split(",")))


def parse_length(context: click.Context, option: click.Parameter, value: str) -> int | None:
    try:
        return None if value == "auto" else int(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is neither auto nor a whole number.", context, option) from None


def parse_layers(_context: click.Context, option: click.Parameter, value: str | None) -> int | None:
    try:
        return None if value in (None, "auto") else -1 if value == "all" else int(str(value))
    except ValueError:
        raise click.BadParameter(f"{value!r} is not auto, all or a whole number.", param=option) from None


def none_for(*words: int) -> Callable[[click.Context, click.Parameter, int | None], int | None]:
    """llama.cpp's way of saying that there is no such number."""
    return lambda _context, _option, value: None if value in words else value


def parse_breakers(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    given = tuple(text.replace(r"\n", "\n") for text in texts if text != "none")
    return given if texts else tuple(Sampling.dry_sequence_breakers)


def parse_scaled(_context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[Path, float]:
    try:
        return {Path(path): float(scale) for path, scale in (text.rsplit(":", 1) for text in texts)}
    except ValueError:
        raise click.BadParameter("Write it as FILE:SCALE, such as style.gguf:0.5.", param=option) from None


def parse_workers(_context: click.Context, _option: click.Parameter, value: str | None) -> tuple[str, ...]:
    return () if value is None else tuple(name.strip() for name in value.split(","))


def read_template(_context: click.Context, _option: click.Parameter, path: Path | None) -> str | None:
    if path and not (source := files.read_text_file(path)).strip():
        raise EdgespecError(f"{path} is empty. Give a file with a Jinja chat template.")
    # Blank lines after the last statement are the editor's, and would end up in every prompt.
    return re.sub(r"%}\s+\Z", "%}", source) if path else None


def read_schema(_context: click.Context, _option: click.Parameter, path: Path | None) -> object:
    try:
        if path and not isinstance(schema := json.loads(files.read_text_file(path)), dict):
            raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        raise EdgespecError(f'{path} is not a JSON schema: {error}. A small one is {{"type": "object"}}') from error
    return schema if path else None


def parse_variables(_context: click.Context, option: click.Parameter, text: str | None) -> object:
    try:
        if not isinstance(variables := json.loads(text or "{}"), dict):
            raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f'{error}. An example is {{"enable_thinking": false}}', param=option) from error
    return variables


def check_plot(_context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Before the work that it is to show."""
    if path and path.suffix.lower() not in (".png", ".svg"):
        raise click.BadParameter(f"{path} must end in .png or .svg.", param=option)
    if path and not os.access(path if path.exists() else path.parent, os.W_OK):
        raise EdgespecError(f"Cannot write {path}. Check that its folder exists, and its permissions.")
    if path and not importlib.util.find_spec("matplotlib"):
        raise EdgespecError("--plot needs matplotlib. Install it: pip install matplotlib")
    return path


def examples(*commands: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {c}" if "edgespec " in c else f"  edgespec {c}" for c in commands)


def complete_model(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Names if any begin like this; otherwise the shell completes a path."""
    from edgespec.store import catalog, local

    known = dict.fromkeys([*(model.name for model in local.models()), *catalog.entries()])
    names = [CompletionItem(name) for name in known if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]


SWITCHES = {"auto": None, "on": True, "off": False}
TEXT_FILE = click.Path(path_type=Path, readable=False)  # files.py reads it, and explains what goes wrong
model = click.argument("model", shell_complete=complete_model)
threads = click.option("-t", "--threads", type=int, callback=none_for(-1), help="[default: one for each fast core]")
verbose = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=lambda _context, _option, value: terminal.show_llama_log() if value else None,
    help="Show llama.cpp's log.",
)
# fmt: off
draft = click.option("--draft", default="auto", metavar="MODEL|auto|none", shell_complete=complete_model,
                     help="Any small chat model, or a head; auto takes the best on this machine.")
methods = click.option("--spec", "methods", default="auto", metavar="auto|off|METHOD,...",
                       callback=lambda _context, _option, value: parse_methods(value),
                       help=f"How to guess tokens: {', '.join(METHODS)}.")
parallel = click.option("--parallel", type=int, metavar="N",
                        help="Requests that run at once.  [default: 8, or fewer if memory is short]")
kernels = click.option("--kernels", type=click.Choice(settings.KERNELS), default="auto",
                       help="stock uses llama.cpp's own.")
plot = click.option("--plot", type=click.Path(path_type=Path, dir_okay=False), callback=check_plot,
                    help="Draw the results in this .png or .svg file.")
constraints = group(
    click.option("--json-schema-file", "json_schema", type=TEXT_FILE, callback=read_schema,
                 help="Replies are JSON that follows this schema."),
    click.option("--grammar-file", "grammar", type=TEXT_FILE, help="Replies follow this GBNF grammar.",
                 callback=lambda _context, _option, path: path and files.read_text_file(path)),
)
reasoning = group(
    click.option("--reasoning", type=click.Choice(list(SWITCHES)), default="auto",
                 callback=lambda _context, _option, value: SWITCHES.get(value),
                 help="Whether a model that can reason does; auto leaves it to its template."),
    click.option("--reasoning-effort", type=click.Choice(list(EFFORTS)), help="How much it reasons."),
    click.option("--reasoning-budget", type=int, metavar="N", help="End the reasoning after this many tokens.",
                 callback=none_for(-1)),
    click.option("--chat-template-kwargs", metavar="JSON", callback=parse_variables,
                 help="Further variables for the chat template."),
)
reasoning_format = click.option("--reasoning-format", type=click.Choice(["auto", "deepseek", "none"]), default="auto",
                                help="auto and deepseek keep reasoning apart from the answer; none leaves it in.")
cache_dir = group(
    click.option("--cache-dir", type=click.Path(path_type=Path, readable=False), metavar="DIR",
                 help="Keep prompts that were read here, for later runs. The files hold their text."),
    click.option("--cache-dir-size", "cache_dir_bytes", type=click.IntRange(1), metavar="MIB",
                 default=settings.Loading.cache_dir_bytes >> 20, help="At most this much in --cache-dir.",
                 callback=lambda _context, _option, value: value and value << 20),
)
sampling = group(
    click.option("--top-k", default=Sampling.top_k, help="Keep this many tokens; 0 keeps all."),
    click.option("--top-p", default=Sampling.top_p, help="Keep the likeliest tokens that add up to this."),
    click.option("--min-p", default=Sampling.min_p, help="Drop tokens below this share of the likeliest."),
    click.option("--repeat-penalty", default=Sampling.repeat_penalty, help="Divides the logits of recent tokens."),
    click.option("--presence-penalty", default=Sampling.presence_penalty, help="Is taken from their logits once."),
    click.option("--frequency-penalty", default=Sampling.frequency_penalty, help="Is taken for each occurrence."),
    click.option("--repeat-last-n", default=Sampling.repeat_last_n, help="Tokens that count as recent; -1 is all."),
    click.option("--typical-p", "--typical", "typical_p", default=Sampling.typical_p, help="1 is off."),
    click.option("--top-n-sigma", "--top-nsigma", "top_n_sigma", default=Sampling.top_n_sigma,
                 help="Keep logits within this many standard deviations of the best; -1 is off."),
    click.option("--xtc-probability", default=Sampling.xtc_probability, help="How often XTC removes likely tokens."),
    click.option("--xtc-threshold", default=Sampling.xtc_threshold, help="From which XTC calls a token likely."),
    click.option("--dry-multiplier", default=Sampling.dry_multiplier, help="DRY's penalty for a repetition; 0 is off."),
    click.option("--dry-base", default=Sampling.dry_base, help="By which it grows with each further token."),
    click.option("--dry-allowed-length", default=Sampling.dry_allowed_length, help="Tokens that may repeat freely."),
    click.option("--dry-penalty-last-n", default=Sampling.dry_penalty_last_n, help="Tokens that DRY sees; -1 is all."),
    click.option("--dry-sequence-breaker", "dry_sequence_breakers", multiple=True, metavar="TEXT|none",
                 callback=parse_breakers, help='Ends a repetition. Repeatable.  [default: \\n : " *]'),
    click.option("-s", "--seed", type=int, callback=none_for(-1), help="Makes sampled text repeatable; -1 is random."),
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
                 help="Tokens of context; 0 is the model's own.  [default: that, within the memory]"),
    threads,
    click.option("--cache-type", type=click.Choice(settings.CACHE_TYPES),
                 help="How keys and values are kept; q8_0 takes about half the memory.  [default: f16]"),
    click.option("--mmap", is_flag=True, help="Leave the model on disk, so that it can be larger than the memory."),
    click.option("-ngl", "--gpu-layers", "--n-gpu-layers", "gpu_layers", metavar="auto|all|N", callback=parse_layers,
                 help="Target layers to offload; -1 is all.  [default: all that fit]"),
    click.option("-ngld", "--draft-gpu-layers", metavar="auto|all|N", callback=parse_layers,
                 help="Draft layers on the GPU.  [default: all that fit]"),
    click.option("--rpc", metavar="HOST:PORT,...", callback=parse_workers,
                 help="Spread the target over these workers; see `edgespec worker`."),
    click.option("--lora", "lora_files", multiple=True, type=TEXT_FILE, help="A LoRA adapter in GGUF. Repeatable."),
    click.option("--lora-scaled", multiple=True, metavar="FILE:SCALE", callback=parse_scaled, help="One with a scale."),
    click.option("--chat-template-file", "chat_template", type=TEXT_FILE, callback=read_template,
                 help="A Jinja template, in place of the model's own."),
)
generation = group(
    click.option("-n", "--max-tokens", "--predict", "--n-predict", "max_tokens", type=int, callback=none_for(-1, -2),
                 help="End a reply after this many tokens; -1 is no limit."),
    click.option("--temp", "--temperature", "temperature", default=Sampling.temperature, help="0 is greedy."),
    sampling, methods, speculation, loading, kernels,
)
# fmt: on
