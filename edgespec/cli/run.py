"""edgespec run"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import click

from edgespec import settings
from edgespec.cli import files, options, terminal
from edgespec.errors import EdgespecError, SettingsError
from edgespec.settings import Loading, Sampling, Speculation


def read_prompt(prompt: str | None, file: Path | None) -> str | None:
    """The one prompt to answer, or None for a chat."""
    if prompt is not None and file:
        raise SettingsError("--prompt and --file both give the prompt. Leave one of them out.")
    if prompt is None:
        if not file and sys.stdin and sys.stdin.isatty():
            return None
        if file:
            prompt = files.read_text_file(file)
        else:
            prompt = files.read_text(sys.stdin.buffer, "The piped input") if sys.stdin else ""
        # Blank lines around the text are the editor's, not the author's.
        lines = prompt.split("\n")
        filled = [number for number, line in enumerate(lines) if line.strip()]
        prompt = "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""
    if not prompt.strip():
        raise EdgespecError("The prompt is empty. Give text with -p, -f or a pipe, or run on a terminal to chat.")
    return prompt


def check_is_text(option: str, *values: str | None) -> None:
    if any(re.search("[\ud800-\udfff]", value or "") for value in values):
        raise SettingsError(f"{option} holds bytes that are not UTF-8. Set the terminal to UTF-8.")


@click.command()
@click.argument("model")
@click.option("--draft", metavar="MODEL|none", help="A small model with the same vocabulary.")
@click.option("-p", "--prompt", metavar="TEXT", help="Answer this, and exit.")
@click.option("-f", "--file", type=click.Path(path_type=Path, readable=False), help="Answer this UTF-8 file, and exit.")
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@click.option("-n", "--max-tokens", type=int, help="End a reply after this many tokens.")
@click.option("--temp", "temperature", default=Sampling.temperature, help="Temperature; 0 is greedy.")
@options.sampling
@click.option(
    "--spec",
    "methods",
    default="auto",
    metavar="auto|off|METHOD,...",
    callback=lambda _context, _option, value: options.parse_methods(value),
    help=f"How to guess tokens: {', '.join(settings.METHODS)}.",
)
@options.speculation
@options.loading
@click.option("--kernels", type=click.Choice(settings.KERNELS), default="auto", help="stock uses llama.cpp's own.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of streamed text.")
@click.option("-v", "--verbose", is_flag=True, help="Show llama.cpp's log.")
def run(**flags: Any) -> None:  # noqa: ANN401 - click passes the flags by name
    """Chat with MODEL, or answer one prompt from -p, -f or a pipe.

    MODEL is the path of a GGUF file, or a catalog name such as smollm2:1.7b.
    """
    sampling, speculation = options.settings_from(Sampling, flags), options.settings_from(Speculation, flags)
    loading = options.settings_from(Loading, flags)
    check_usage(flags, sampling, speculation)
    prompt = read_prompt(flags["prompt"], flags["file"])
    if prompt is None and flags["as_json"]:
        raise SettingsError("--json prints one answer. Give a prompt with -p, -f or a pipe.")
    if flags["verbose"]:
        terminal.show_llama_log()

    from edgespec.chat_template import Message
    from edgespec.cli import chat, replies

    uses_draft = speculation.methods is None or "draft" in speculation.methods
    target, drafts = files.find_models(flags["model"], flags["draft"] if uses_draft else None)
    opening = [] if flags["system"] is None else [Message("system", flags["system"])]
    with options.open_engine(target, drafts[0] if drafts else None, loading) as engine:
        if prompt is None:
            chat.chat(engine, opening, flags["raw"], sampling, speculation)
            return
        tokens = engine.encode(prompt if flags["raw"] else [*opening, Message("user", prompt)])
        reply, chunks = engine.stream(tokens, sampling, speculation)
        if flags["as_json"]:
            list(chunks)
            terminal.write(json.dumps(replies.as_json(reply)) + "\n")
        else:
            replies.show(reply, chunks)


def check_usage(flags: dict[str, Any], sampling: Sampling, speculation: Speculation) -> None:
    check_is_text("--prompt", flags["prompt"])
    check_is_text("--system", flags["system"])
    check_is_text("--stop", *sampling.stop)
    if flags["raw"] and flags["system"] is not None:
        raise SettingsError("--system needs the chat template, which --raw turns off. Leave one of them out.")
    if flags["draft"] in (None, "none"):
        if "draft" in (speculation.methods or ()):
            raise SettingsError("--spec draft needs a draft model. Give one with --draft.")
        if flags["draft_gpu_layers"]:
            raise SettingsError("--draft-gpu-layers needs a draft model. Give one with --draft.")
    timed = speculation.draft_length is None and speculation.methods != ()
    if timed and speculation.verify == "rejection" and sampling.seed is not None and sampling.temperature:
        terminal.notify("With --verify rejection, --seed repeats a text only with a fixed --draft-length.")
