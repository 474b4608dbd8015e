"""What a model is given to continue."""

import functools
import itertools
from dataclasses import KW_ONLY, dataclass, field

from edgespec.chat.options import NO_OPTIONS, ChatOptions
from edgespec.chat.reply_form import ReplyForm
from edgespec.message import Message
from edgespec.tiles import PlacedImage


@dataclass(frozen=True)
class Prompt:
    """Tokens, with the conversation that they spell. It is no sequence, so that no copy can keep the tokens alone."""

    tokens: tuple[int, ...]
    _: KW_ONLY
    media: tuple[PlacedImage, ...] = ()  # its images, whose cells are negative numbers among the tokens
    messages: tuple[Message, ...] | None = None  # None for a text or token ids
    options: ChatOptions = NO_OPTIONS
    form: ReplyForm | None = field(default=None, repr=False)
    # For a cache that cannot be cut back: lengths that later prompts are likely to share, the most valuable first.
    checkpoints: tuple[int, ...] = ()
    message_ends: tuple[int, ...] = field(default=(), repr=False)  # likewise, in order, as far as its tokens show them
    # Calls as the model mostly spells them. The grammar leaves room for other white space, so it forces little of that.
    sample_calls: tuple[int, ...] = field(default=(), repr=False)

    @property
    def stretches(self) -> list[tuple[int, ...]]:
        """Its tokens before, between and after the images and their marks."""
        starts, ends = (placed.start for placed in self.media), (placed.end for placed in self.media)
        return [self.tokens[first:end] for first, end in zip((0, *ends), (*starts, len(self.tokens)), strict=True)]

    @functools.cached_property
    def text_tokens(self) -> tuple[int, ...]:
        return tuple(itertools.chain(*self.stretches))

    def in_text(self, length: int) -> int:
        """How many of its first `length` tokens are `text_tokens`."""
        return length - sum(min(length, placed.end) - min(length, placed.start) for placed in self.media)

    @property
    def binds_reply(self) -> bool:
        """Whether its tokens alone would get a reply without the tools' grammar, or past the limit on reasoning."""
        form = self.form
        return bool(form and (form.formats or (form.budget is not None and (form.is_thinking or form.may_think))))
