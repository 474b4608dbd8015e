"""The marks that models put around their reasoning."""

from dataclasses import replace
from typing import NamedTuple

from edgespec.message import Message


class Marks(NamedTuple):
    opening: str
    closing: str
    padding: str = ""  # that the model writes on the inner side of each mark
    after: str = ""  # between the closing and what follows
    answer_opening: str = ""  # before an answer, though not before a call
    headers: tuple[str, ...] = ()  # that may stand anywhere in an answer, and are no part of it

    def around(self, thoughts: str) -> str:
        return f"{self.opening}{self.padding}{thoughts}{self.padding}{self.closing}{self.after}"


# gpt-oss writes several messages, each in a channel.
HARMONY = Marks(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    after="<|start|>assistant",
    answer_opening="<|channel|>final<|message|>",
    headers=("<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>", "<|end|>"),
)
KNOWN = (
    Marks("<think>", "</think>", "\n", "\n\n"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("<mm:think>", "</mm:think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel>thought", "<channel|>", "\n"),
    HARMONY,
)
# These are kept in a reply even where the vocabulary calls them control tokens.
VISIBLE_TOKENS = frozenset(["<|channel>", *(mark for marks in KNOWN for mark in marks[:2])])


def left_open(prompt: str) -> Marks | None:
    """Some templates begin the reasoning for the model."""
    return next((marks for marks in KNOWN if prompt.rstrip().endswith(marks.opening)), None)


def opened_by(text: str) -> Marks | None:
    return next((marks for marks in KNOWN if text.lstrip().startswith(marks.opening)), None)


def apart(message: Message, opened: Marks | None) -> Message:
    """Takes an assistant's reasoning out of its content. `opened` are the marks that its prompt would leave open."""
    content, thoughts = message.content, ""
    if marks := opened_by(content) or (opened if opened and opened.closing in content else None):
        thoughts, _, content = content.lstrip().removeprefix(marks.opening).partition(marks.closing)
        content = content.lstrip()
    content = content.rpartition(HARMONY.answer_opening)[2].removeprefix(HARMONY.after)
    return replace(message, content=content, reasoning_content=message.reasoning_content or thoughts.strip())
