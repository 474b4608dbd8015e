"""A chat's state, and the taking of one turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from edgespec import ChatOptions, Message, Reply, Sampling, Speculation
from edgespec.chat.conversation import Conversation
from edgespec.chat.prompt import Prompt
from edgespec.cli import display, terminal
from edgespec.cli.display import Display
from edgespec.engine.core import EngineCore
from edgespec.engine.engine_request import EngineRequest
from edgespec.errors import PromptTooLongError

REPLY_SHARE = 0.125  # of the context, that is free when a reply starts. A longer one makes more room as it goes


class Answer(NamedTuple):
    reply: Reply
    display: Display

    @property
    def messages(self) -> list[Message]:
        """None if it was stopped before it said anything."""
        reply = self.reply
        return [reply.message] if reply.content or reply.reasoning_content or reply.finish_reason else []


@dataclass
class Chat:
    engine: EngineCore
    conversation: Conversation
    sampling: Sampling
    speculation: Speculation
    raw: bool  # the model continues all the text so far, and no template is used
    options: ChatOptions
    wants_inline: bool  # reasoning is shown with its marks, as the model wrote it
    by_source: bool = False  # colour each token by where it came from
    attached: list[str] = field(default_factory=list)  # files, which go with the next message
    asked_with_files: Message | None = None
    replaced: list[Message] = field(default_factory=list)  # the reply that /retry is making again
    replaceable: set[Path] = field(default_factory=set)  # files that /save may write over
    answer: Answer | None = None  # while one is being given
    last_reply: Reply | None = None

    @property
    def reply_room(self) -> int:
        """Tokens of the context that are free when a reply starts."""
        return min(int(REPLY_SHARE * self.engine.context_size), self.sampling.max_tokens or 1 << 30)

    def question(self, text: str) -> Message:
        return Message("user", "\n\n".join([*self.attached, text]))

    def encode(self, messages: Sequence[Message]) -> Prompt:
        prompt = "".join(message.content for message in messages) if self.raw else messages
        return self.engine.prepare(prompt, self.options)

    def check(self, speculation: Speculation) -> None:
        self.engine.check(self.sampling, speculation)

    def ask(self, text: str) -> None:
        if self.conversation.lacks_reply:
            had_files = self.conversation.take_back()[0] is self.asked_with_files
            also = ", with its files; /file attaches them again" * had_files
            terminal.tell(f"The last message had no reply, and is left out{also}.")
        question = self.question(text)
        self.asked_with_files = question if self.attached else None
        self.attached.clear()
        self.reply_to(question)

    def reply_to(self, question: Message) -> None:
        """The question stays in the conversation, with as much of a reply as was shown."""
        self.conversation.turns.append(question)
        try:
            terminal.hold_typing(True)
            prompt = self._prompt(self.reply_room)
            is_inline = (self.wants_inline or self.by_source) and display.can_be_inline(prompt, self.sampling)
            shown = Display(not self.raw, is_inline, self.by_source)
            request = EngineRequest(
                prompt, self.sampling, self.speculation, on_reading=shown.reading, make_room=self._make_room
            )
            stream = self.engine.submit(request)
            self.answer = Answer(stream.reply, shown)
            shown.show(stream)
        except KeyboardInterrupt:
            pass
        finally:
            answer, self.answer = self.answer, None
            self.conversation.turns += answer.messages if answer else []
            terminal.hold_typing(False)
        if answer:
            self.last_reply = answer.reply
            terminal.tell(display.summary(answer.reply))

    def _prompt(self, reply_tokens: int) -> Prompt:
        conversation, before = self.conversation, len(self.conversation.questions(self.conversation.start))
        prompt = conversation.prompt(self.encode, self.engine.context_size, reply_tokens)
        if dropped := before - len(conversation.questions(conversation.start)):
            if self.answer:
                self.answer.display.make_way()
            kept = "The system prompt stays, and " if conversation.system is not None else ""
            terminal.notify(
                f"The context is full, so the model no longer sees the oldest {display.counted(dropped, 'turn')}. "
                f"{kept}/save still writes every turn."
            )
        return prompt

    def _make_room(self, reply_tokens: int) -> Prompt | None:
        start = self.conversation.start
        try:
            prompt = self._prompt(reply_tokens + 1)
        except PromptTooLongError:
            return None
        return prompt if self.conversation.start > start else None
