"""The chat's commands."""

import dataclasses
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from edgespec import settings
from edgespec.chat.conversation import Conversation
from edgespec.chat.options import EFFORTS, NO_OPTIONS, ChatOptions
from edgespec.cli import display, files, flag_values, terminal
from edgespec.cli.chat import saved
from edgespec.cli.chat.dropped import path_from
from edgespec.cli.chat.editor import without_block_quotes
from edgespec.cli.chat.state import Chat
from edgespec.cli.flag_values import SWITCHES
from edgespec.drafters.registry import METHODS
from edgespec.errors import EdgespecError
from edgespec.image import Image
from edgespec.message import Message

KEYS = """\
Enter sends. Alt-Enter, or \\ and Enter, begins a new line; \"\"\" encloses several.
Tab completes, Up and Ctrl-R recall, Ctrl-C stops a reply, and Ctrl-D leaves."""


def parse_stops(text: str) -> tuple[str, ...]:
    r"""Words, or texts in quotes. \n and \t stand for a new line and a tab."""
    words = shlex.shlex(text, posix=True)
    words.escape, words.commenters, words.whitespace_split = "", "", True
    return tuple(word.replace(r"\n", "\n").replace(r"\t", "\t") for word in words)


WHOLE_NUMBERS = "top-k", "seed", "max-tokens", "repeat-last-n", "dry-allowed-length", "dry-penalty-last-n"
NUMBERS = (
    *("top-p", "min-p", "typical-p", "top-n-sigma", "xtc-probability", "xtc-threshold", "dry-multiplier", "dry-base"),
    *("repeat-penalty", "presence-penalty", "frequency-penalty"),
)
# By the flag's name: the field of Sampling, and the type of its value.
SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "temp": ("temperature", float),
    **{name: (name.replace("-", "_"), int) for name in WHOLE_NUMBERS},
    **{name: (name.replace("-", "_"), float) for name in NUMBERS},
    "stop": ("stop", parse_stops),
}
OTHER_NAMES = {"temperature": "temp", "num-predict": "max-tokens"}  # Ollama's


class Command(NamedTuple):
    run: Callable[[Chat, str], None]
    usage: str  # of its argument; empty if it takes none
    purpose: str
    words: Sequence[str] | None = ()  # that complete its argument; None for a path


def show_help(chat: Chat, _: str) -> None:
    rows = [(f"{name} {command.usage}", command.purpose) for name, command in COMMANDS.items()]
    terminal.tell(f"{terminal.columns(rows)}\n\n{KEYS}", "")


def clear(chat: Chat, _: str) -> None:
    chat.conversation = Conversation(chat.conversation.window(len(chat.conversation.turns)))
    chat.attached.clear()
    chat.replaceable.clear()
    terminal.tell("The conversation is cleared.")


def retry(chat: Chat, _: str) -> None:
    if not (turn := chat.conversation.take_back()):
        raise EdgespecError("There is nothing to retry. Type a message first.")
    if len(turn) > 1 and (chat.sampling.seed is not None or not chat.sampling.temperature):
        terminal.tell("With a seed, or at temperature 0, the same settings give the same reply; /set changes them.")
    try:
        chat.replaced = turn[1:]
        chat.reply_to(turn[0])
    finally:
        chat.replaced = []
        if chat.conversation.turns[-1] is turn[0]:  # no new reply came, so the old one stays
            chat.conversation.turns += turn[1:]


def undo(chat: Chat, _: str) -> None:
    if chat.attached:
        chat.attached.pop()
        terminal.tell("The attached file is removed.")
    elif chat.conversation.take_back():
        terminal.tell("The last turn is removed.")
    else:
        raise EdgespecError("There is nothing to undo.")


def system(chat: Chat, text: str) -> None:
    if chat.raw:
        raise EdgespecError("A system prompt needs the chat template, which --raw turns off.")
    if text:
        chat.conversation.system = None if text == "none" else Message("system", text)
    shown = None if chat.conversation.system is None else saved.text_of(chat.conversation.system)
    terminal.tell("There is no system prompt but the template's own." if shown is None else f"System prompt: {shown}")


def change_setting(chat: Chat, text: str) -> None:
    name, _, value = text.removeprefix("parameter ").strip().replace("=", " ", text.count(" ") == 0).partition(" ")
    name = name.lstrip("-").replace("_", "-")
    name = OTHER_NAMES.get(name, name)
    if name in ("think", "nothink"):  # Ollama's
        return think(chat, "off" if name == "nothink" else value.strip() or "on")
    if name == "system":
        return system(chat, without_block_quotes(value.strip()))
    if text and name not in SETTINGS:
        raise EdgespecError(f"There is no setting {name!r}. Choose one of {', '.join(SETTINGS)}.")
    if value := value.strip():
        field, parse = SETTINGS[name]
        default = getattr(settings.Sampling(), field)
        try:
            parsed = default if value == "default" or (value == "none" and not default) else parse(value)
        except ValueError:
            wanted = {int: "a whole number", float: "a number"}.get(parse, "texts, with any quotes closed")  # type: ignore[call-overload]
            raise EdgespecError(f"{name} takes {wanted}, or `default`, and not {value!r}.") from None
        change: dict[str, Any] = {field: flag_values.as_in_llama_cpp(field, parsed)}
        chat.sampling = dataclasses.replace(chat.sampling, **change)
    values = ((key, getattr(chat.sampling, field)) for key, (field, _) in SETTINGS.items() if name in ("", key))
    terminal.tell(terminal.columns((key, "none" if value in (None, ()) else str(value)) for key, value in values))


def think(chat: Chat, text: str) -> None:
    if chat.raw:
        raise EdgespecError("Reasoning is switched through the chat template, which --raw turns off.")
    if text and text not in (*SWITCHES, *EFFORTS) and not re.fullmatch(r"[0-9]{1,9}", text):
        raise EdgespecError(f"/think takes {', '.join([*SWITCHES, *EFFORTS])}, or a number of tokens.")
    if text:
        variables = chat.options.chat_template_kwargs
        chat.options = ChatOptions(
            reasoning=SWITCHES.get(text),
            reasoning_effort=text if text in EFFORTS else None,
            reasoning_budget=int(text) if text.isdigit() else None,
            chat_template_kwargs={name: value for name, value in variables.items() if name != "enable_thinking"},
        )
    now = chat.options
    switch = next(word for word, value in SWITCHES.items() if value is now.wants_reasoning)
    limits = [f"effort {now.reasoning_effort}"] * bool(now.reasoning_effort and now.wants_reasoning)
    limits += [f"at most {now.reasoning_budget} tokens"] * bool(now.reasoning_budget and now.wants_reasoning)
    terminal.tell(f"Reasoning: {', '.join([switch, *limits])}.")


def attach(chat: Chat, argument: str) -> None:
    if not argument:
        raise EdgespecError("Give the file's path, as in /file notes.txt")
    if files.is_image_file(path := path_from(argument)):
        return chat.attach(Image(path), str(path))
    if not (text := files.as_prompt(files.read_text_file(path))):
        raise EdgespecError(f"{path} is empty. Give another file.")
    quoted = text if chat.raw else files.quoted(path.name, text)
    chat.attach(quoted, str(path), display.counted(text.count("\n") + 1, "line"))


def save(chat: Chat, argument: str) -> None:
    path = saved.place_for(path_from(argument), argument) if argument else saved.new_path()
    known = path.absolute() in chat.replaceable
    chat.replaceable.add(path.absolute())
    if path.is_file() and path.stat().st_size and not known:
        raise EdgespecError(f"{path} exists. Give the same command again to replace it, or give another path.")
    saved.save(path, chat.conversation.messages, saved.settings_of(chat.sampling, chat.options))
    terminal.tell(f"Saved {display.counted(len(chat.conversation.messages), 'message')} to {path}")


def load(chat: Chat, argument: str) -> None:
    path = saved.find(path_from(argument)) if argument else saved.latest()
    messages = saved.messages_in(stored := saved.read(path), path)
    if any(message.images for message in messages) and not chat.sees:
        raise EdgespecError(f"{path} has images. Load it with a model that sees them, and without --raw.")
    chat.sampling, chat_options = saved.settings_in(stored, path, chat.sampling, chat.options)
    chat.conversation, chat.options = Conversation(messages), NO_OPTIONS if chat.raw else chat_options
    chat.replaceable = {path.absolute()}
    terminal.tell(f"Loaded {display.counted(len(messages), 'message')} from {path}")
    for message in chat.conversation.turns[-2:]:
        text = saved.text_of(message)
        terminal.tell(f"{message.role}: {text[:300]}{'…' * (len(text) > 300)}")
    if messages and messages[-1].role == "user":
        terminal.tell("/retry answers the last message.")


def stats(chat: Chat, _: str) -> None:
    engine, conversation, reply = chat.engine, chat.conversation, chat.last_reply
    seen = (
        f"{len(conversation.questions(conversation.start))} of {display.counted(len(conversation.questions()), 'turn')}"
    )
    rows = [
        ("model", str(engine.model)),
        ("draft", str(engine.draft or "none")),
        ("context", f"{engine.context_size:,} tokens; the model sees {seen}"),
    ]
    if reply:
        read = f"{reply.stats.prompt_tokens_read:,} read at {reply.stats.prompt_tokens_per_second:.0f} tokens/s"
        rows += [
            ("last prompt", f"{reply.prompt_tokens:,} tokens, {read}"),
            ("last reply", display.summary(reply).strip("[]")),
            ("its tokens", ", ".join(f"{count} {source}" for source, count in reply.stats.sources.most_common())),
        ]
    terminal.tell(terminal.columns(rows), "")


def speculate(chat: Chat, text: str) -> None:
    match text.split():
        case []:
            pass
        case ["colour" | "color", *switch] if switch in ([], ["on"], ["off"]):
            wanted = switch == ["on"] if switch else not chat.by_source
            if wanted and not terminal.is_styled(sys.stdout):
                raise EdgespecError("Colours need a terminal that shows them, and no NO_COLOR. /stats has the counts.")
            chat.by_source = wanted
        case ["length", number] if re.fullmatch(r"auto|\d{1,9}", number):
            change_speculation(chat, draft_length=None if number == "auto" else int(number))
        case ["length" | "colour" | "color", *_]:
            raise EdgespecError("Write /spec length N, /spec length auto, /spec colour on or /spec colour off.")
        case _:
            chosen = flag_values.parse_methods(",".join(text.replace(",", " ").split()))
            change_speculation(chat, methods=chosen, **({"draft_length": None} if chosen == () else {}))
    methods, length = chat.speculation.methods, chat.speculation.draft_length
    terminal.tell(
        f"Methods: {'auto' if methods is None else ','.join(methods) or 'off'}. "
        f"Length: {'auto' if length is None else length}. Colour: {'on' if chat.by_source else 'off'}."
    )


def change_speculation(chat: Chat, **changes: Any) -> None:  # noqa: ANN401 - fields of Speculation
    speculation = dataclasses.replace(chat.speculation, **changes)
    chat.check(speculation)
    chat.speculation = speculation


def leave(chat: Chat, _: str) -> None:
    raise EOFError


COMMANDS = {
    "/help": Command(show_help, "", "Show this."),
    "/clear": Command(clear, "", "Start again. The system prompt stays."),
    "/retry": Command(retry, "", "Answer the last message again."),
    "/undo": Command(undo, "", "Remove the last turn."),
    "/system": Command(system, "[TEXT|none]", "Show or set the system prompt.", ["none"]),
    "/set": Command(change_setting, "[NAME [VALUE]]", "Show or set sampling, as in /set temp 0.2", list(SETTINGS)),
    "/think": Command(think, "[on|off|EFFORT|N]", "Switch reasoning, or limit it.", [*SWITCHES, *EFFORTS]),
    "/file": Command(attach, "PATH", "Send a text file or an image with the next message.", None),
    "/save": Command(save, "[NAME|PATH]", "Save the chat as JSON.", None),
    "/load": Command(load, "[NAME|PATH]", "Load a saved chat.", None),
    "/stats": Command(stats, "", "Show the context and the last reply's figures."),
    "/spec": Command(
        speculate,
        "[METHODS|length N|colour]",
        "Switch methods, or colour tokens by source.",
        ["auto", "off", *METHODS, "length", "colour"],
    ),
    "/exit": Command(leave, "", "Leave."),
}
# As other programs name them.
ALIASES = {"/?": "/help", "/bye": "/exit", "/quit": "/exit", "/regen": "/retry", "/read": "/file", "/image": "/file"}
