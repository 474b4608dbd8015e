"""edgespec run"""

import json
from dataclasses import replace
from typing import Any

import click

from edgespec.chat.messages import is_text
from edgespec.chat.options import NO_OPTIONS, ChatOptions
from edgespec.cli import files, flag_values, opening, options, terminal
from edgespec.errors import SettingsError
from edgespec.message import Message
from edgespec.settings import Loading, Sampling, Speculation

EXAMPLES = options.examples(
    "run smollm2:1.7b --draft smollm2:135m",
    'run model.gguf "Why is the sky blue?"',
    "run hf.co/Qwen/Qwen3-8B-GGUF:Q4_K_M",
    'run smolvlm:256m --image photo.jpg "What is this?"',
    'git diff | edgespec run model.gguf "Review this change."',
)
NEED_THE_TEMPLATE = {
    "--system": "system_prompt",
    "--system-prompt-file": "system_prompt_file",
    "--chat-template": "chat_template",
    "--chat-template-file": "chat_template_file",
}


@click.command(epilog=EXAMPLES)
@options.model
@click.argument("words", nargs=-1, metavar="[PROMPT]...")
@options.draft
@click.option("-p", "--prompt", metavar="TEXT", help="Answer this, and exit.")
@click.option(
    "-f", "--file", multiple=True, type=options.TEXT_FILE, help="A UTF-8 file, or - for the pipe. Repeatable."
)
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(readable=False),
    metavar="FILE",
    help="Show the model this image, before the prompt or the chat's first message. Repeatable.",
)
@click.option("-sys", "--system", "--system-prompt", "system_prompt", metavar="TEXT", help="The system prompt.")
@click.option(
    "-sysf",
    "--system-prompt-file",
    type=options.TEXT_FILE,
    callback=flag_values.read_prompt,
    help="The same, from a file.",
)
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@options.constraints
@options.reasoning
@options.reasoning_format
@click.option("--hidethinking", "hides_reasoning", is_flag=True, help="Let the model reason, but show only its answer.")
@options.cache_dir
@options.idle_prefill
@options.generation
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of streamed text.")
@options.verbose
def run(**flags: Any) -> None:  # noqa: ANN401 - click passes the flags by name
    """Chat with MODEL, or answer one prompt. Files and piped input come first, and then the words of PROMPT.

    MODEL is the path of a GGUF file, a name from `edgespec list`, a catalog name or hf.co/OWNER/REPO[:QUANT].
    llama-cli's flags, such as -m, -hf and -ctk, are taken too. So are Ollama's, such as --format json and
    --think=false.
    """
    sampling, speculation = options.settings_from(Sampling, flags), options.settings_from(Speculation, flags)
    loading = options.settings_from(Loading, flags | {"parallel": 1})
    chat_options = options.settings_from(ChatOptions, flags)
    if flags["raw"] and chat_options != NO_OPTIONS:
        raise SettingsError("The flags for reasoning need the chat template, which --raw turns off. Leave them out.")
    system_prompt = options.text_or_file(flags, "system_prompt")
    check_usage(flags, sampling, speculation)
    prompt = files.gather_prompt(flags["words"], flags["prompt"], flags["file"], flags["raw"])
    if prompt is None and flags["as_json"]:
        raise SettingsError("--json prints one answer. Give a prompt with -p, -f or a pipe.")
    images = tuple(map(files.read_image, flag_values.listed(flags["images"])))
    if prompt is not None and not images and flags["mmproj"] == "auto":  # no image can come, so none need be seen
        loading = options.settings_from(Loading, flags | {"parallel": 1, "no_mmproj": True, "image_max_tokens": None})

    from edgespec.cli import display
    from edgespec.engine.engine_request import EngineRequest
    from edgespec.engine.stream import whole_reply
    from edgespec.sampling.grammar import grammar_of

    grammar_of(sampling)  # a bad one is refused before any model is pulled or loaded
    spec = opening.find_spec(flags["model"], flags["draft"], loading, speculation, may_switch=prompt is None)
    sampling, system = spec.sampling(sampling, options.given_flags()), spec.defaults.messages
    if system_prompt is not None:
        system = [Message("system", system_prompt), *(message for message in system if message.role != "system")]
    system = [] if flags["raw"] else system
    wants_inline, hides = flags["reasoning_format"] == "none", flags["hides_reasoning"]
    with opening.open_engine(spec) as engine:
        if prompt is None:
            from edgespec.chat.conversation import Conversation
            from edgespec.cli.chat.loop import converse
            from edgespec.cli.chat.state import Chat, Models

            chat = Chat(engine, Conversation(system), sampling, speculation, flags["raw"], chat_options, wants_inline)
            chat.models = Models(spec, spec, loading, flags["draft"], sampling.logit_bias)
            chat.hides_reasoning, chat.stated = hides, options.given_flags()
            chat.stated |= {"system_prompt"} if system_prompt is not None else set()
            for image in images:
                chat.attach(image, image.name)
            try:
                converse(chat, loading.rpc, prefills=not flags["no_idle_prefill"])
            finally:
                chat.engine.close()  # it may be another by now
            return
        question = Message("user", prompt, images=images)
        prepared = engine.prepare(prompt if flags["raw"] else [*system, question], chat_options)
        request = EngineRequest(prepared, sampling, speculation)
        is_inline = wants_inline and display.can_be_inline(prepared, sampling)
        if flags["as_json"]:
            fields = display.as_json(whole_reply(engine.submit(request)), is_inline)
            terminal.write(json.dumps(fields | ({"reasoning_content": ""} if hides else {})) + "\n")
        else:
            shown = display.Display(not flags["raw"], is_inline, hides_reasoning=hides)
            shown.show(stream := engine.submit(replace(request, on_reading=shown.reading)))
            terminal.tell(display.summary(stream.reply))


def check_usage(flags: dict[str, Any], sampling: Sampling, speculation: Speculation) -> None:
    for option, text in (
        ("--prompt", flags["prompt"]),
        ("The prompt", "".join(flags["words"])),
        ("--system", flags["system_prompt"]),
        ("--stop", "".join(sampling.stop)),
    ):
        if not is_text(text or ""):
            raise SettingsError(f"{option} holds bytes that are not UTF-8. Set the terminal to UTF-8.")
    for option, name in NEED_THE_TEMPLATE.items():
        if flags["raw"] and flags[name] is not None:
            raise SettingsError(f"{option} needs the chat template, which --raw turns off. Leave one of them out.")
    if flags["raw"] and flags["images"]:
        raise SettingsError("--image needs the chat template, which --raw turns off. Leave one of them out.")
    if flags["hides_reasoning"] and (flags["raw"] or flags["reasoning_format"] == "none"):
        other = "--raw" if flags["raw"] else "--reasoning-format none"
        raise SettingsError(f"{other} leaves the reasoning in the answer, so --hidethinking cannot hide it. Give one.")
    timed = speculation.draft_length is None and speculation.methods != ()
    if timed and speculation.verify == "rejection" and sampling.seed is not None and sampling.temperature:
        terminal.notify("With --verify rejection, --seed repeats a text only with a fixed --draft-length.")
