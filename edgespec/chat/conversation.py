"""A chat's messages, and the window of them that fits the context."""

import bisect
import copy
from collections.abc import Callable, Sequence

from edgespec.chat.prompt import Prompt
from edgespec.errors import PromptTooLongError
from edgespec.message import Message

Encode = Callable[[Sequence[Message]], Prompt]  # raises PromptTooLongError
# What stays of the context when turns must go. All of it is read again, so it pays to make room for many turns at once.
KEPT_SHARE = 0.5


class Conversation:
    """It keeps every turn. The model sees the system prompt, and the turns from `start` on."""

    def __init__(self, messages: Sequence[Message] = ()) -> None:
        has_system = bool(messages) and messages[0].role == "system"
        self.system = messages[0] if has_system else None
        self.turns = list(messages[has_system:])
        self.start = 0
        self._start_before: dict[int, int] = {}  # each turn that moved it

    @property
    def messages(self) -> list[Message]:
        return self.window(0)

    @property
    def lacks_reply(self) -> bool:
        return bool(self.turns) and self.turns[-1].role == "user"

    def copy(self) -> "Conversation":
        other = copy.copy(self)
        other.turns, other._start_before = self.turns.copy(), self._start_before.copy()
        return other

    def window(self, start: int) -> list[Message]:
        return ([self.system] if self.system else []) + self.turns[start:]

    def questions(self, start: int = 0) -> list[int]:
        """Where each turn begins."""
        return [index for index in range(start, len(self.turns)) if self.turns[index].role == "user"]

    def take_back(self) -> list[Message]:
        """Removes the last turn, and returns it."""
        earlier = self.questions()
        cut = earlier.pop() if earlier else len(self.turns)
        self.turns, taken = self.turns[:cut], self.turns[cut:]
        self.start = min(self._start_before.pop(cut, self.start), earlier[-1] if earlier else 0)
        return taken

    def prompt(self, encode: Encode, context_size: int, reply_tokens: int) -> Prompt:
        """With room for a reply of that many tokens, if leaving out old turns can make it."""

        def fits(start: int, size: float) -> bool:
            try:
                return len(encode(self.window(start)).tokens) + reply_tokens <= size
            except PromptTooLongError:
                return False

        start = self.start
        if (later := self.questions(start + 1)) and not fits(start, context_size):
            first_to_fit = bisect.bisect(later, False, key=lambda index: fits(index, KEPT_SHARE * context_size))
            start = later[min(first_to_fit, len(later) - 1)]
        prompt = encode(self.window(start))
        if start > self.start:
            self._start_before.setdefault(later[-1], self.start)
        self.start = start
        return prompt
