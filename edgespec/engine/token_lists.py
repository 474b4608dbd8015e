"""`Engine.encode` returns a list, and `generate` takes one. This keeps a prompt's tools from getting lost between."""

import numbers
from collections.abc import Iterable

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
        self._bound: set[int] = set()  # a hash for each list whose prompt binds the reply

    def of(self, prompt: Prompt) -> list[int]:
        if prompt.binds_reply:
            self._bound.add(hash(prompt.tokens))
        return Encoded(prompt.tokens, prompt)

    def restore(self, given: Promptable) -> Promptable:
        """A list from `of` becomes its prompt again. A copy of one is refused if that would change the reply."""
        if isinstance(given, Encoded) and given.prompt and tuple(given) == given.prompt.tokens:
            return given.prompt
        if self._bound and isinstance(given, list | tuple) and self._is_bound(tuple(given)):
            raise SettingsError(
                "These token ids were encoded with tools or a limit on reasoning, which a copy of them has lost. "
                "Give the result of `prepare` instead, or edgespec.Prompt(ids) to continue them as plain text."
            )
        return given

    def _is_bound(self, items: tuple[object, ...]) -> bool:
        return all(isinstance(item, numbers.Integral) for item in items) and hash(items) in self._bound
