"""Turns the text after a flag into a setting's value. Most of these are click's callbacks."""

import importlib.util
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import click

from edgespec.chat.messages import is_text
from edgespec.cli import files
from edgespec.errors import EdgespecError
from edgespec.settings import Sampling

SWITCHES = {"auto": None, "on": True, "off": False}
BAN = 100.0  # the largest bias


class Choice(click.Choice[str]):
    """Also takes other words for its choices, which the help leaves out."""

    def __init__(self, choices: Iterable[str], synonyms: Mapping[str, str | None]) -> None:
        super().__init__(list(choices))
        self._synonyms = synonyms

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return self._synonyms[value] if value in self._synonyms else super().convert(value, param, ctx)  # type: ignore[return-value]


def as_in_llama_cpp(field: str, value: object) -> object:
    """It has numbers for "no limit" and "random", where Sampling has None or 0."""
    if field == "top_k" and isinstance(value, int):
        return max(value, 0)
    return None if value in {"seed": (-1, 2**32 - 1), "max_tokens": (-1, -2)}.get(field, ()) else value


def parse_number(_context: click.Context, option: click.Parameter, value: int | None) -> object:
    return as_in_llama_cpp(str(option.name), value)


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


def parse_biases(_context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[int, float]:
    biases: defaultdict[int, float] = defaultdict(float)
    for text in texts:
        if not (match := re.fullmatch(r"([0-9]{1,9})([+-])(inf|[0-9]*\.?[0-9]+)", text, re.IGNORECASE)):
            raise click.BadParameter("Write it as TOKEN+BIAS or TOKEN-BIAS, such as 15043-2.", param=option)
        biases[int(match[1])] += float(f"{match[2]}{BAN if match[3].isalpha() else match[3]}")
    return dict(biases)


def listed(texts: Iterable[str], file_of: Callable[[str], str] = str) -> list[str]:
    """Commas part the items, unless they are in a file's name."""
    return [item for text in texts for item in ([text] if os.path.exists(file_of(text)) else text.split(","))]


def parse_adapters(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[Path, float]:
    return dict.fromkeys(map(Path, listed(texts)), 1.0)


def parse_scaled(_context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[Path, float]:
    items = listed(texts, lambda text: text.rpartition(":")[0])
    try:
        return {Path(path): float(scale) for path, scale in (item.rsplit(":", 1) for item in items)}
    except ValueError:
        raise click.BadParameter("Write it as FILE:SCALE, such as style.gguf:0.5.", param=option) from None


def parse_workers(_context: click.Context, _option: click.Parameter, value: str | None) -> tuple[str, ...]:
    return () if value is None else tuple(name.strip() for name in value.split(","))


def check_text(_context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    if text and not is_text(text):
        raise click.BadParameter("it holds bytes that are not UTF-8. Set the terminal to UTF-8.", param=option)
    return text


def read_text(_context: click.Context, _option: click.Parameter, path: Path | None) -> str | None:
    return files.read_text_file(path) if path else None


def read_prompt(_context: click.Context, _option: click.Parameter, path: Path | None) -> str | None:
    return files.as_prompt(files.read_text_file(path)) if path else None


def parse_template(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    if text is not None and "{" not in text:
        advice = "Leave it out to use the model's own, or give --chat-template-file."
        raise click.BadParameter(f"it takes a template in Jinja, and not a name. {advice}", param=option)
    return check_text(context, option, text)


def read_template(_context: click.Context, _option: click.Parameter, path: Path | None) -> str | None:
    if path and not (source := files.read_text_file(path)).strip():
        raise EdgespecError(f"{path} is empty. Give a file with a Jinja chat template.")
    # Blank lines after the last statement are the editor's, and would end up in every prompt.
    return re.sub(r"%}\s+\Z", "%}", source) if path else None


def json_object(text: str) -> object:
    """Raises ValueError."""
    try:
        if not isinstance(value := json.loads(text), dict):
            raise ValueError("it is not an object")
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    return value


def parse_schema(context: click.Context, option: click.Parameter, text: str | None) -> object:
    try:
        return None if check_text(context, option, text) is None else json_object(str(text))
    except ValueError as error:
        advice = 'A small schema is {"type": "object"}. For a file, use --json-schema-file.'
        raise click.BadParameter(f"{error}. {advice}", param=option) from error


def read_schema(_context: click.Context, _option: click.Parameter, path: Path | None) -> object:
    try:
        return json_object(files.read_text_file(path)) if path else None
    except ValueError as error:
        raise EdgespecError(f'{path} is not a JSON schema: {error}. A small one is {{"type": "object"}}') from error


def parse_variables(_context: click.Context, option: click.Parameter, text: str | None) -> object:
    try:
        return json_object(text or "{}")
    except ValueError as error:
        raise click.BadParameter(f'{error}. An example is {{"enable_thinking": false}}', param=option) from error


def check_plot(_context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Before the work that it is to show."""
    if path and path.suffix.lower() not in (".png", ".svg"):
        raise click.BadParameter(f"{path} must end in .png or .svg.", param=option)
    if path and not os.access(path if path.exists() else path.parent, os.W_OK):
        raise EdgespecError(f"Cannot write {path}. Check that its folder exists, and its permissions.")
    if path and not importlib.util.find_spec("matplotlib"):
        raise EdgespecError("--plot needs matplotlib. Install it: pip install matplotlib")
    return path
