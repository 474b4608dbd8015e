"""What a front end knows of a request that has not come yet, and the tokens that follow from that."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from edgespec.chat.prompt import Prompt
from edgespec.model import shared_length
from edgespec.settings import Speculation

# Two ways in which the unknown text might go on: inside a word, and after a space. Only what both share is read.
PROBES = "^", " x"


@dataclass(frozen=True)
class NextTurn:
    """Its functions are called later and on another thread, once the engine is idle. They may raise EdgespecError."""

    prompt_with: Callable[[str], Prompt]  # its prompt, with this in place of the text that is still unknown
    retry: Callable[[], Sequence[int]]  # the prompt that its client would send to have the last reply made again
    speculation: Speculation
    _: KW_ONLY
    reply: Sequence[int] = ()  # the last one, in the model's own tokens
    cache_salt: str = ""
    is_only_client: bool = False  # if so, nothing in the cache is wanted again but the start of this and of `retry`

    def forecast(self) -> Prompt:
        """As far as its tokens are certain. This needs no knowledge of any template or tokenizer."""
        first, second = map(self.prompt_with, PROBES)
        length = shared_length(list(first.tokens), list(second.tokens))
        media = tuple(placed for placed in first.media if placed.start < length)
        return replace(first, tokens=first.tokens[:length], media=media)
