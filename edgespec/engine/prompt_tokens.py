"""A prompt's tokens that remember the conversation behind them."""

from collections.abc import Iterable, Sequence

from edgespec.chat.reply_form import ReplyForm
from edgespec.drafters.base import Opening


class PromptTokens(list[int]):
    """To a caller it is a plain list. `Engine.stream` learns from it how to read the reply."""

    def __init__(
        self,
        tokens: Iterable[int] = (),
        opening: Opening | None = None,
        form: ReplyForm | None = None,
        checkpoint: int = 0,
    ) -> None:
        """It can be made as a list can, which is how `dataclasses.asdict` copies it."""
        super().__init__(tokens)
        self.opening, self.form = opening or Opening(len(self), None), form
        self.checkpoint = checkpoint  # tokens that the next turn will begin with, if a slot cannot be cut back to them

    @staticmethod
    def of(tokens: Sequence[object]) -> "PromptTokens | None":
        """None for other tokens, and for these once a caller has added to them."""
        return tokens if isinstance(tokens, PromptTokens) and len(tokens) == tokens.opening.length else None


def form_of(tokens: Sequence[object]) -> ReplyForm | None:
    return made.form if (made := PromptTokens.of(tokens)) else None


def opening_of(tokens: Sequence[object]) -> Opening:
    return made.opening if (made := PromptTokens.of(tokens)) else Opening(len(tokens), None)
