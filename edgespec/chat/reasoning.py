"""The marks that models put around their reasoning, and around their answers."""

import re
from dataclasses import replace
from typing import NamedTuple

from edgespec.chat.spelling import WORD, either, pattern_of, variants
from edgespec.message import Message


class Marks(NamedTuple):
    """Any may be empty. From `other_openings` on they are spellings, which may have choices and holes."""

    opening: str = ""
    closing: str = ""
    padding: str = ""  # that the model writes on the inner side of each mark
    after: str = ""  # between the closing and what follows
    other_openings: tuple[str, ...] = ()
    other_closings: tuple[str, ...] = ()
    answer_opening: str = ""  # before an answer, though not before a call
    answer_closing: str = ""
    headers: tuple[str, ...] = ()  # that may stand between the parts of a reply, and belong to none

    @property
    def texts(self) -> list[str]:
        return [text for field in self for text in ([field] if isinstance(field, str) else field) if text]

    @property
    def wraps_answer(self) -> bool:
        """Whether no answer begins without its opening."""
        return "" not in variants(self.answer_opening)

    def around(self, thoughts: str) -> str:
        return f"{self.opening}{self.padding}{thoughts}{self.padding}{self.closing}{self.after}"


# Harmony, the format of gpt-oss, has several messages in a reply. Each names a channel, and perhaps a type of content.
CONTENT_TYPE = either("", " <|constrain|>json", " json", f" <|constrain|>{WORD}", f" {WORD}")
HARMONY = Marks(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    after="<|start|>assistant",
    other_openings=(
        f"<|channel|>analysis{CONTENT_TYPE}<|message|>",
        # A message to a tool that was not offered, such as the model's built-in Python, is no answer either.
        f"<|channel|>{either('commentary', 'analysis')} to={WORD}{CONTENT_TYPE}<|message|>",
        f" to={WORD}<|channel|>{either('commentary', 'analysis')}{CONTENT_TYPE}<|message|>",
    ),
    answer_opening=f"<|channel|>{either('final', 'commentary', 'final to=user')}{CONTENT_TYPE}<|message|>",
    headers=("<|channel|>commentary" + either("", " to=assistant"),),
)
# A reply that begins with one of these is reasoning, whatever its template says.
KNOWN = (
    Marks("<think>", "</think>", "\n", "\n\n"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("<mm:think>", "</mm:think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel>thought", "<channel|>", "\n", headers=("<|channel>",)),
    HARMONY,
)
# These are kept in a reply even where the vocabulary calls them control tokens.
VISIBLE_TOKENS = frozenset(["<|channel>", *(mark for marks in KNOWN for mark in (marks.opening, marks.closing))])


def left_open(prompt: str, own: Marks) -> Marks | None:
    """Some templates begin the reasoning for the model, and some have a tag for each effort: <think_fast>."""
    prompt = prompt.rstrip()
    if found := next((marks for marks in (own, *KNOWN) if marks.opening and prompt.endswith(marks.opening)), None):
        return found
    if own.closing == f"</{own.opening[1:]}" and (tag := re.search(rf"{re.escape(own.opening[:-1])}\w+>\Z", prompt)):
        return own._replace(opening=tag[0], closing=f"</{tag[0][1:]}", other_closings=(own.closing,))
    return None


def is_closed(prompt: str, marks: Marks) -> bool:
    """Whether it ends after empty reasoning. A closing that ends every message says so only after its opening."""
    end = prompt.rstrip().removesuffix(marks.after.strip())
    before = end.removesuffix(marks.closing).rstrip()
    return end.endswith(marks.closing) and (not marks.wraps_answer or before.endswith(marks.opening))


def opened_by(text: str, own: Marks) -> Marks | None:
    text = text.lstrip()
    return next((marks for marks in (own, *KNOWN) if marks.opening and text.startswith(marks.opening.lstrip())), None)


def apart(message: Message, own: Marks, is_open: bool) -> Message:
    """Takes an assistant's reasoning out of its content. `is_open` says whether its prompt began the reasoning."""
    content, thoughts = message.content, ""
    if marks := opened_by(content, own) or (own if is_open and own.closing in content else None):
        thoughts, _, content = content.lstrip().removeprefix(marks.opening.lstrip()).partition(marks.closing)
        opening = pattern_of(marks.answer_opening if marks.wraps_answer else "")
        content = re.sub(rf"\A\s*{pattern_of(marks.after)}?\s*{opening}?", "", content).removesuffix(
            marks.answer_closing * marks.wraps_answer
        )
    content = content.rpartition(variants(HARMONY.answer_opening)[0])[2].removeprefix(HARMONY.after)
    return replace(message, content=content, reasoning_content=message.reasoning_content or thoughts.strip())
