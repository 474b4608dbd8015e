"""edgespec run"""

import json
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from edgespec import settings
from edgespec.cli import aborts, files, options, terminal
from edgespec.errors import EdgespecError, SettingsError
from edgespec.messages import Message, is_text
from edgespec.settings import Loading, Sampling, Speculation

if TYPE_CHECKING:
    from edgespec.engine import Engine

EXAMPLES = options.examples(
    "run smollm2:1.7b --draft smollm2:135m",
    'run model.gguf -p "Why is the sky blue?"',
    "run hf.co/Qwen/Qwen3-8B-GGUF:Q4_K_M",
    'git diff | edgespec run model.gguf --system "Review this change."',
)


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
        prompt = files.as_prompt(prompt)
    if not prompt.strip():
        raise EdgespecError("The prompt is empty. Give text with -p, -f or a pipe, or run on a terminal to chat.")
    return prompt


@click.command(epilog=EXAMPLES)
@options.model
@click.option(
    "--draft",
    default="auto",
    metavar="MODEL|auto|none",
    shell_complete=options.complete_model,
    help="A small model with the same vocabulary; auto takes the best one on this machine.",
)
@click.option("-p", "--prompt", metavar="TEXT", help="Answer this, and exit.")
@click.option("-f", "--file", type=options.TEXT_FILE, help="Answer this UTF-8 file, and exit.")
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
@options.verbose
def run(**flags: Any) -> None:  # noqa: ANN401 - click passes the flags by name
    """Chat with MODEL, or answer one prompt from -p, -f or a pipe.

    MODEL is the path of a GGUF file, a name from `edgespec list`, a catalog name or hf.co/OWNER/REPO[:QUANT].
    """
    sampling, speculation = options.settings_from(Sampling, flags), options.settings_from(Speculation, flags)
    loading = options.settings_from(Loading, flags)
    check_usage(flags, sampling, speculation)
    prompt = read_prompt(flags["prompt"], flags["file"])
    if prompt is None and flags["as_json"]:
        raise SettingsError("--json prints one answer. Give a prompt with -p, -f or a pipe.")

    from edgespec.cli import display
    from edgespec.cli.answering import Answer

    # In a chat, /spec may turn to a draft that was named.
    named = flags["draft"] not in ("auto", "none") and (speculation.may_use_draft or prompt is None)
    target, drafts = files.find_models(flags["model"], flags["draft"] if named else None)
    draft: Path | Literal["auto"] | None = drafts[0] if drafts else None
    if flags["draft"] == "auto" and speculation.may_use_draft:
        draft = "auto"
    opening = [] if flags["system"] is None else [Message("system", flags["system"])]
    aborts.report(loading.rpc)
    with ExitStack() as resources:

        def open_engine() -> "Engine":
            return resources.enter_context(closing(options.open_engine(target, draft, loading)))

        if prompt is None:
            from edgespec.cli.chat.loop import converse
            from edgespec.cli.chat.state import Chat
            from edgespec.conversation import Conversation

            converse(Chat(open_engine, Conversation(opening), sampling, speculation, flags["raw"]), loading.rpc)
            return
        engine = open_engine()
        tokens = engine.encode(prompt if flags["raw"] else [*opening, Message("user", prompt)])
        if flags["as_json"]:
            reply, chunks = engine.stream(tokens, sampling, speculation)
            list(chunks)
            terminal.write(json.dumps(display.as_json(reply)) + "\n")
        else:
            answer = Answer(engine, tokens, sampling, speculation, flags["raw"])
            answer.show()
            terminal.tell(display.summary(answer.reply))


def check_usage(flags: dict[str, Any], sampling: Sampling, speculation: Speculation) -> None:
    for option, text in (
        ("--prompt", flags["prompt"]),
        ("--system", flags["system"]),
        ("--stop", "".join(sampling.stop)),
    ):
        if not is_text(text or ""):
            raise SettingsError(f"{option} holds bytes that are not UTF-8. Set the terminal to UTF-8.")
    for option, value in (("--system", flags["system"]), ("--chat-template-file", flags["chat_template"])):
        if flags["raw"] and value is not None:
            raise SettingsError(f"{option} needs the chat template, which --raw turns off. Leave one of them out.")
    speculation.check_draft(flags["draft"] != "none")
    timed = speculation.draft_length is None and speculation.methods != ()
    if timed and speculation.verify == "rejection" and sampling.seed is not None and sampling.temperature:
        terminal.notify("With --verify rejection, --seed repeats a text only with a fixed --draft-length.")
