"""Finds the lengths that later prompts are likely to share with a prompt, for checkpoints.py, in linear time."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from edgespec.engine.caching.checkpoints import NEAR
from edgespec.errors import EdgespecError
from edgespec.message import Message
from edgespec.model import shared_length

OTHER = "^"  # in place of a message's text. Few begin with it


def in_conversation(
    messages: list[Message], tokens: list[int], end: int, encode: Callable[[list[Message]], list[int]]
) -> tuple[int, ...]:
    """The most valuable first. `end` is the length without the opening of the reply.

    Templates differ too much for rules: some move the tools to the last question, or drop the reasoning of a whole
    loop of calls once the user speaks again. So the template spells three likely conversations, to see where they part.
    """

    def shared_with(other: list[Message]) -> list[int]:
        with suppress(EdgespecError):
            return [min(shared_length(tokens, encode(other)), len(tokens) - 1)]
        return []

    question, roles = Message("user", OTHER), [message.role for message in messages]
    leading = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    last = max((index for index, role in enumerate(roles) if role != "assistant"), default=0)
    answer = [] if roles[-1] == "assistant" else [Message("assistant", OTHER, reasoning_content=OTHER)]
    system = shared_with([*messages[:leading], question])
    next_turn = shared_with([*messages, *answer, question])
    other = replace(messages[last], content=OTHER, images=(), image_offsets=())
    edited = shared_with([*messages[:last], other]) if last > leading else []
    retry = [len(tokens) - 1] if len(tokens) - end > NEAR else []  # a few templates end with long instructions
    return (*system, *next_turn, end, *edited, *retry)


def message_ends(tokens: Sequence[int], ends: Collection[int]) -> tuple[int, ...]:
    """The length after each of the tokens that end a turn."""
    return tuple(length for length, token in enumerate(tokens, 1) if token in ends)


def in_tokens(length: int, ends: Sequence[int]) -> tuple[int, ...]:
    """For a raw prompt. If it has `ends` of messages, its client has applied a template."""
    inner = [end for end in ends if end < length]
    last = inner.pop() if inner and length - inner[-1] <= NEAR else length - 1
    return (*inner[:1], last, *inner[-1:])
