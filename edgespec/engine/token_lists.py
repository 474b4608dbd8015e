"""`Engine.encode` returns a list, and `generate` takes one. This keeps a prompt's tools from getting lost between."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence

from edgespec.chat.prompt import Prompt
from edgespec.engine.prompt_encoder import Promptable
from edgespec.errors import SettingsError


class Encoded(list[int]):
    def __init__(self, tokens: Iterable[int] = (), prompt: Prompt | None = None) -> None:
        """It can be made as a list can, which is how `dataclasses.asdict` copies it."""
        super().__init__(tokens)
        self.prompt = prompt


class TokenLists:
    """Of one engine. Any thread may use it."""

    def __init__(self) -> None:
        self._bound: dict[int, set[bytes]] = {}  # by length, a digest of each list whose prompt binds the reply

    def of(self, prompt: Prompt) -> list[int]:
        if prompt.binds_reply and not prompt.media:  # a copy with an image's cells is refused anyway
            digest = hashlib.blake2s(array("i", prompt.tokens)).digest()
            self._bound.setdefault(len(prompt.tokens), set()).add(digest)
        return Encoded(prompt.tokens, prompt)

    def refuse_copy(self, tokens: Sequence[int]) -> None:
        """If these token ids begin with a list whose prompt binds the reply."""
        so_far, start = hashlib.blake2s(), 0
        for length in sorted(length for length in self._bound.copy() if length <= len(tokens)):
            so_far.update(array("i", tokens[start:length]))
            start = length
            if so_far.digest() in self._bound[length]:
                raise SettingsError(
                    "These token ids were encoded with tools or a limit on reasoning, which a copy of them has lost. "
                    "Give the result of `prepare` instead, or edgespec.Prompt(ids) to continue them as plain text."
                )


def restored(given: Promptable) -> Promptable:
    """A list from `TokenLists.of` becomes its prompt again, unless it was changed."""
    if isinstance(given, Encoded) and given.prompt and tuple(given) == given.prompt.tokens:
        return given.prompt
    return given
