"""Saves a chat, with the reply so far, when llama.cpp aborts."""

from edgespec import EdgespecError
from edgespec.cli import terminal
from edgespec.cli.chat import saved
from edgespec.cli.chat.state import Chat


def rescue(chat: Chat, problem: str) -> None:
    if chat.answer:
        chat.answer.display.make_way()
    terminal.complain(problem)
    messages = chat.conversation.messages + ((chat.answer and chat.answer.messages) or chat.replaced)
    try:
        saved.save(path := saved.new_path(), messages, saved.settings_of(chat.sampling, chat.options))
    except (EdgespecError, OSError) as error:
        terminal.complain(f"The chat could not be saved, so here it is. {error}")
        terminal.tell("\n".join(f"{message.role}: {saved.text_of(message)}" for message in messages), "")
    else:
        terminal.tell(f"The chat is saved in {path}", "")
        terminal.tell("To go on, start it again and type /load. Then /retry answers the last message again.", "")
