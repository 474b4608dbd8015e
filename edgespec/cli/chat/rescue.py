"""Keeps a chat when llama.cpp aborts. It is saved, and if only a worker was lost, a new process carries it on."""

import json
import os
import sys
from pathlib import Path

from edgespec.chat.conversation import Conversation
from edgespec.chat.options import ChatOptions
from edgespec.cli import terminal
from edgespec.cli.chat import saved
from edgespec.cli.chat.state import Chat
from edgespec.errors import EdgespecError
from edgespec.message import Message
from edgespec.settings import Sampling, Speculation

HANDOVER = "_EDGESPEC_HANDOVER"  # in the environment of the new process


def rescue(chat: Chat, message: str, worker_was_lost: bool) -> None:
    messages = chat.conversation.messages
    if chat.answer:
        chat.answer.display.make_way()
    text = chat.answer.reply.text if chat.answer else ""
    messages += [Message("assistant", text)] if text else chat.replaced
    terminal.complain(message)
    try:
        saved.save(path := saved.new_path(), messages)
    except (EdgespecError, OSError) as error:
        terminal.complain(f"The chat could not be saved, so here it is. {error}")
        terminal.tell("\n".join(f"{message.role}: {message.content}" for message in messages), "")
        return
    terminal.tell(f"The chat is saved in {path}", "")
    if worker_was_lost and os.name == "posix":
        state = [str(path), *map(vars, (chat.sampling, chat.speculation, chat.options)), chat.by_source]
        terminal.restore()
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the other workers serve nobody else until their sockets close
        os.execve(sys.executable, sys.orig_argv, os.environ | {HANDOVER: json.dumps(state)})


def take_over(chat: Chat) -> bool:
    """Whether this process carries on a rescued chat."""
    if not (state := os.environ.pop(HANDOVER, None)):
        return False
    path, sampling, speculation, options, chat.by_source = json.loads(state)
    chat.conversation = Conversation(saved.load(Path(path)))
    chat.sampling, chat.speculation = Sampling(**sampling), Speculation(**speculation)
    chat.options = ChatOptions(**options)
    terminal.tell("The chat goes on. Once the worker is back, /retry answers the last message again.", "")
    return True
