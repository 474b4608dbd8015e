"""A conversation on a terminal."""

import sys
from collections.abc import Sequence

from edgespec.chat_template import Message
from edgespec.cli import replies, terminal
from edgespec.engine import Engine
from edgespec.errors import EdgespecError, SettingsError
from edgespec.settings import Sampling, Speculation

HELP = "/clear starts again, /exit or Ctrl-D leaves, Ctrl-C stops a reply."


def read_line() -> str:
    if sys.stdout.isatty():
        return input(">>> ")
    terminal.console().print(">>> ", end="")  # stdout is kept for the replies
    return input()


def chat(engine: Engine, opening: Sequence[Message], raw: bool, sampling: Sampling, speculation: Speculation) -> None:
    """With `raw`, the model continues all the text so far, and no template is used."""
    if sys.platform != "win32":
        import readline  # noqa: F401 - gives input() line editing and history
    if not raw:
        engine.template  # noqa: B018 - a model without one is refused before the user types
    terminal.tell(HELP)
    messages = list(opening)
    while True:
        try:
            line = read_line()
        except (EOFError, KeyboardInterrupt) as key:
            terminal.tell("")
            if isinstance(key, EOFError):
                return
            continue
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            messages = list(opening)
        elif line.strip() == "/help":
            terminal.tell(HELP)
        elif line.strip():
            asked = [*messages, Message("user", line)]
            prompt = "".join(message.content for message in asked) if raw else asked
            if answer := take_turn(engine, prompt, sampling, speculation):
                messages = [*asked, Message("assistant", answer)]


def take_turn(engine: Engine, prompt: str | list[Message], sampling: Sampling, speculation: Speculation) -> str:
    """Shows a reply, and returns as much of it as was shown."""
    reply = None
    try:
        reply, chunks = engine.stream(engine.encode(prompt), sampling, speculation)
        replies.show(reply, chunks)
    except KeyboardInterrupt:
        terminal.tell(replies.summary(reply) if reply else "")
    except SettingsError:
        raise
    except EdgespecError as error:
        terminal.complain(f"{error} /clear starts a new conversation.")
    return reply.text if reply else ""
