"""Has the engine read the conversation, and the message so far, while the user types."""

import copy
import functools
import re
import threading
from collections.abc import Callable, Sequence

from edgespec import Message, PromptTooLongError
from edgespec.chat.conversation import Conversation
from edgespec.chat.prompt import Prompt
from edgespec.cli.chat.editor import BLOCK
from edgespec.cli.chat.state import Chat
from edgespec.engine.idle_prefill import IdlePrefill
from edgespec.engine.next_turn import NextTurn

LONGEST_WORD = 16  # characters at the end that are held back, at most. Some languages have no spaces


def settled_part(typed: str) -> str:
    """Of a message, without its last word, whose tokens change with every letter. A command has none."""
    if re.match(r"\s*/[a-zA-Z?]*(\s|$)", typed):
        return ""
    if typed.lstrip().startswith(BLOCK):
        typed = typed.lstrip().removeprefix(BLOCK).lstrip("\n")
    last_word = re.split(r"\s", typed[-LONGEST_WORD:])[-1]
    return typed.removesuffix(last_word).rstrip()


def next_turn(chat: Chat, typed: str) -> NextTurn:
    """It works on a copy of the chat, since a command may change that while the engine's work is under way."""
    chat = copy.copy(chat)
    chat.conversation, chat.attached = chat.conversation.copy(), chat.attached.copy()
    encode = functools.cache(chat.encode)

    def prompt_of(conversation: Conversation, question: Message) -> Prompt:
        conversation.turns.append(question)
        return conversation.prompt(lambda messages: encode(tuple(messages)), chat.engine.context_size, chat.reply_room)

    def prompt_with(rest: str) -> Prompt:
        if (conversation := chat.conversation.copy()).lacks_reply:
            conversation.take_back()
        return prompt_of(conversation, chat.question(chat.parts_of(typed + rest)))

    def retry() -> Sequence[int]:
        turn = (conversation := chat.conversation.copy()).take_back()
        try:
            return prompt_of(conversation, turn[0]).tokens if turn else ()
        except PromptTooLongError:
            return ()

    return NextTurn(prompt_with, retry, chat.speculation, is_only_client=True)


class Prefiller:
    """Its thread lives only while there is something to read. OpenMP spins less while a second thread has a team."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._settled: str | None = None
        self._lock = threading.Lock()
        self._has_news = self._is_running = False

    @property
    def _prefill(self) -> IdlePrefill:
        """The chat may get another engine."""
        return self._chat.engine.idle_prefill

    def during(self, read: Callable[[], str]) -> str:
        """Reads a line. Each change of it must be passed to `follow`."""
        self._settled = None
        try:
            self.follow("")
            return read()
        finally:
            self._prefill.withdraw()

    def follow(self, typed: str) -> None:
        if (settled := settled_part(typed)) == self._settled:
            return
        self._settled = settled
        self._prefill.expect(next_turn(self._chat, settled))
        with self._lock:
            self._has_news = True
            if not self._is_running:
                threading.Thread(target=self._run, name="idle-prefill", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while self._take_news():
            while self._prefill.step():
                pass

    def _take_news(self) -> bool:
        with self._lock:
            self._is_running, self._has_news = self._has_news, False
            return self._is_running
