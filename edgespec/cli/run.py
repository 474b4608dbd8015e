"""edgespec run"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgespec.chat.messages import is_text
from edgespec.chat.options import NO_OPTIONS, ChatOptions
from edgespec.cli import aborts, files, opening, options, terminal
from edgespec.errors import EdgespecError, SettingsError
from edgespec.message import Message
from edgespec.settings import Loading, Sampling, Speculation

if TYPE_CHECKING:
    from edgespec import Engine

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
    if (prompt is not None or file) and terminal.has_piped_input():
        terminal.notify("The piped input is not read. To ask about it, give the question with --system in place of -p.")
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
@options.draft
@click.option("-p", "--prompt", metavar="TEXT", help="Answer this, and exit.")
@click.option("-f", "--file", type=options.TEXT_FILE, help="Answer this UTF-8 file, and exit.")
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@options.constraints
@options.reasoning
@options.cache_dir
@options.generation
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of streamed text.")
@options.verbose
def run(**flags: Any) -> None:  # noqa: ANN401 - click passes the flags by name
    """Chat with MODEL, or answer one prompt from -p, -f or a pipe.

    MODEL is the path of a GGUF file, a name from `edgespec list`, a catalog name or hf.co/OWNER/REPO[:QUANT].
    """
    sampling, speculation = options.settings_from(Sampling, flags), options.settings_from(Speculation, flags)
    loading = options.settings_from(Loading, flags | {"parallel": 1})
    chat_options = options.settings_from(ChatOptions, flags)
    if flags["raw"] and chat_options != NO_OPTIONS:
        raise SettingsError("The flags for reasoning need the chat template, which --raw turns off. Leave them out.")
    check_usage(flags, sampling, speculation)
    prompt = read_prompt(flags["prompt"], flags["file"])
    if prompt is None and flags["as_json"]:
        raise SettingsError("--json prints one answer. Give a prompt with -p, -f or a pipe.")

    from edgespec.cli import display
    from edgespec.sampling.grammar import grammar_of

    grammar_of(sampling)  # a bad one is refused before any model is pulled or loaded
    models = opening.find_pair(flags["model"], flags["draft"], speculation, may_switch=prompt is None)
    system = [] if flags["system"] is None else [Message("system", flags["system"])]
    aborts.report(loading.rpc)
    with ExitStack() as resources:

        def open_engine() -> "Engine":
            return resources.enter_context(opening.open_engine(*models, loading))

        if prompt is None:
            from edgespec.chat.conversation import Conversation
            from edgespec.cli.chat.loop import converse
            from edgespec.cli.chat.state import Chat

            chat = Chat(open_engine, Conversation(system), sampling, speculation, flags["raw"], chat_options)
            converse(chat, loading.rpc)
            return
        engine = open_engine()
        tokens = engine.encode(prompt if flags["raw"] else [*system, Message("user", prompt)], options=chat_options)
        if flags["as_json"]:
            terminal.write(json.dumps(display.as_json(engine.generate(tokens, sampling, speculation))) + "\n")
        else:
            shown = display.Display(not flags["raw"])
            shown.show(stream := engine.stream(tokens, sampling, speculation, on_reading=shown.reading))
            terminal.tell(display.summary(stream.reply))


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
    timed = speculation.draft_length is None and speculation.methods != ()
    if timed and speculation.verify == "rejection" and sampling.seed is not None and sampling.temperature:
        terminal.notify("With --verify rejection, --seed repeats a text only with a fixed --draft-length.")
