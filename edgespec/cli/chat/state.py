"""A chat's state, and the taking of one turn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from edgespec import ChatOptions, Loading, Message, Reply, Sampling, Speculation
from edgespec.chat.conversation import Conversation
from edgespec.chat.prompt import Prompt
from edgespec.cli import display, terminal
from edgespec.cli.chat import dropped
from edgespec.cli.display import Display
from edgespec.engine.core import EngineCore
from edgespec.engine.engine_request import EngineRequest
from edgespec.engine.loading.spec import ModelSpec
from edgespec.errors import EdgespecError, PromptTooLongError
from edgespec.image import Image
from edgespec.message import Part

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
class Models:
    """Which model a chat has, and what the command line asked for, so that another can be loaded."""

    spec: ModelSpec
    first: ModelSpec
    loading: Loading  # without any model's own settings
    draft: str
    logit_bias: Mapping[int, float]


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
    attached: list[Part] = field(default_factory=list)  # files, which go with the next message
    asked_with_files: Message | None = None
    replaced: list[Message] = field(default_factory=list)  # the reply that /retry is making again
    replaceable: set[Path] = field(default_factory=set)  # files that /save may write over
    answer: Answer | None = None  # while one is being given
    last_reply: Reply | None = None
    hides_reasoning: bool = False
    models: Models | None = None
    stated: set[str] = field(default_factory=set)  # what the user has set: fields of Sampling, and system_prompt

    @property
    def known_models(self) -> Models:
        assert self.models
        return self.models

    @property
    def sees(self) -> bool:
        return self.engine.sees and not self.raw

    @property
    def reply_room(self) -> int:
        """Tokens of the context that are free when a reply starts."""
        return min(int(REPLY_SHARE * self.engine.context_size), self.sampling.max_tokens or 1 << 30)

    def question(self, parts: Sequence[Part]) -> Message:
        """After the attached files, with an empty line between two texts."""
        joined: list[Part] = []
        for part in (*self.attached, *parts):
            if joined and isinstance(last := joined[-1], str) and isinstance(part, str):
                joined[-1] = f"{last}\n\n{part}"
            else:
                joined.append(part)
        return Message.from_parts("user", joined)

    def parts_of(self, typed: str) -> list[Part]:
        """With an image in place of each one's path."""
        parts = dropped.split_at_images(typed)
        if (path := next((part for part in parts if isinstance(part, Path)), None)) and not self.sees:
            raise EdgespecError(
                f"{path.name} is an image, and {'--raw takes' if self.raw else 'this model sees'} none. "
                'To send its path as text, enclose the message in """.'
            )
        return [Image(part) if isinstance(part, Path) else part for part in parts]

    def check_fit(self, parts: Sequence[Part], name: str) -> None:
        """Refuses files that could not be sent."""
        try:
            self.encode([*self.conversation.window(len(self.conversation.turns)), self.question(parts)])
        except PromptTooLongError as error:
            raise EdgespecError(f"{name} does not fit. {error}") from error

    def attach(self, part: Part, name: str, size: str = "") -> None:
        self.check_fit([part], name)
        self.attached.append(part)
        size = "{} x {} pixels".format(*part.size) if isinstance(part, Image) else size
        terminal.tell(f"{Path(name).name} ({size}) goes with your next message.")

    def encode(self, messages: Sequence[Message]) -> Prompt:
        if self.raw and any(message.images for message in messages):
            raise EdgespecError("An image needs the chat template, which --raw turns off.")
        prompt = "".join(message.content for message in messages) if self.raw else messages
        return self.engine.prepare(prompt, self.options)

    def check(self, speculation: Speculation) -> None:
        self.engine.check(self.sampling, speculation)

    def ask(self, *parts: Part) -> None:
        if self.conversation.lacks_reply:
            had_files = self.conversation.take_back()[0] is self.asked_with_files
            also = ", with its files; /file attaches them again" * had_files
            terminal.tell(f"The last message had no reply, and is left out{also}.")
        question = self.question(parts)
        self.asked_with_files = question if self.attached or question.images else None
        self.attached.clear()
        self.reply_to(question)

    def reply_to(self, question: Message) -> None:
        """The question stays in the conversation, with as much of a reply as was shown."""
        self.conversation.turns.append(question)
        try:
            terminal.hold_typing(True)
            prompt = self._prompt(self.reply_room)
            wants_inline = self.wants_inline or (self.by_source and not self.hides_reasoning)
            is_inline = wants_inline and display.can_be_inline(prompt, self.sampling)
            shown = Display(not self.raw, is_inline, self.by_source, self.hides_reasoning)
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
        if unseen := before - len(conversation.questions(conversation.start)):
            if self.answer:
                self.answer.display.make_way()
            kept = "The system prompt stays, and " if conversation.system is not None else ""
            terminal.notify(
                f"The context is full, so the model no longer sees the oldest {display.counted(unseen, 'turn')}. "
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
