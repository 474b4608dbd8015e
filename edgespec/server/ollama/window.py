"""The part of a conversation that fits the context. As in Ollama, the oldest turns are left out."""

import bisect
from collections.abc import Sequence
from contextlib import suppress

from edgespec import ChatOptions, Message, PromptTooLongError
from edgespec.chat.prompt import Prompt
from edgespec.engine.core import EngineCore

NOTICE = (
    "A conversation outgrew the context of {size:,} tokens, so its oldest turns are left out, as in Ollama. "
    "Raise the context, or send `truncate` as false to get an error instead."
)
LEAST_KEPT, MOST_KEPT = 1 / 2, 3 / 4  # of the context, when turns must go. The rest is for the reply


class Window:
    """System messages and the last question always stay."""

    def __init__(self, messages: Sequence[Message], options: ChatOptions, engine: EngineCore) -> None:
        self._messages, self._options, self._engine = messages, options, engine
        questions = [index for index, message in enumerate(messages) if message.role == "user"]
        self._question = max(questions, default=-1)
        # After the last question, an agent's oldest calls can go with their results.
        steps = [index for index in range(self._question + 2, len(messages)) if messages[index].role == "assistant"]
        oldest = next((index for index in range(len(messages)) if not self._stays(index)), len(messages))
        self._starts = [start for start in (*questions, *steps) if start > oldest]

    def prompt(self) -> Prompt:
        try:
            return self._engine.prepare(self._messages, self._options)
        except PromptTooLongError:
            if not self._starts:
                raise
        return self._shortened(0)

    def with_room_for(self, reply_tokens: int) -> Prompt | None:
        """For a reply that has filled the context."""
        with suppress(PromptTooLongError):
            return self._shortened(reply_tokens) if self._starts else None
        return None

    def _shortened(self, reply_tokens: int) -> Prompt:
        size = self._engine.context_size

        def first_within(share: float) -> int:
            def fits(start: int) -> bool:
                with suppress(PromptTooLongError):
                    return len(self._prepared(start).tokens) + reply_tokens <= share * size
                return False

            return bisect.bisect(self._starts, False, key=fits)

        first = min(first_within(MOST_KEPT), len(self._starts) - 1)
        # Of the turns that would do, it begins with the one whose number has the most factors of two. That stays the
        # same while a conversation grows by several turns, so their requests find its start in the cache.
        chosen = max(range(first, first_within(LEAST_KEPT)), key=lambda at: at & -at, default=first)
        prompt = self._prepared(self._starts[chosen])
        self._engine.notify(NOTICE.format(size=size))
        return prompt

    def _prepared(self, start: int) -> Prompt:
        kept = [message for index, message in enumerate(self._messages) if index >= start or self._stays(index)]
        return self._engine.prepare(kept, self._options)

    def _stays(self, index: int) -> bool:
        return index == self._question or self._messages[index].role == "system"
