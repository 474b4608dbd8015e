"""What a template can take. That is found out by trying, as in llama.cpp, and only when it matters."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from edgespec.chat.jinja import Jinja, Json
from edgespec.errors import EdgespecError

FIRST, SECOND = "A message to find again", "Another one to look for"
AS_PART = "content"  # in place of a key for reasoning: it is a part of the content


def said(role: str, content: str = "?") -> Json:
    return {"role": role, "content": content}


def common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 - these are no paths


class Form(NamedTuple):
    """In which a template wants its messages."""

    content_in_parts: bool = False
    reasoning_field: bool = False  # whether every message needs one

    def of(self, message: Json) -> Json:
        if self.content_in_parts and isinstance(content := message["content"], str):
            message = message | {"content": [{"type": "text", "text": content}]}
        return {"reasoning_content": ""} | message if self.reasoning_field else message


def with_reasoning(message: Json, key: str, thoughts: str) -> Json:
    if key != AS_PART:
        return message | {key: thoughts}
    parts = [{"type": "thinking", "thinking": thoughts}, {"type": "text", "text": message["content"]}]
    return message | {"content": parts}


class Abilities:
    def __init__(self, jinja: Jinja) -> None:
        self._jinja, self.source = jinja, jinja.source
        self._repeats: dict[str, bool] = {}
        for self._form in (Form(), Form(content_in_parts=True), Form(reasoning_field=True), Form()):
            if FIRST in self.attempt([said("user", FIRST), said("assistant"), said("user", FIRST)]):
                break

    def fill(self, messages: Sequence[Json], variables: Mapping[str, object]) -> str:
        return self._jinja.fill(list(map(self._form.of, messages)), variables)

    def attempt(self, messages: Sequence[Json], **variables: object) -> str:
        """Empty if the template refuses."""
        try:
            return self.fill(messages, variables)
        except EdgespecError:
            return ""

    @property
    def shows_messages(self) -> bool:
        return FIRST in self.attempt([said("user", FIRST)])

    @functools.cached_property
    def has_system_role(self) -> bool:
        return FIRST in self.attempt([said("system", FIRST), said("user")])

    @functools.cached_property
    def takes_late_system(self) -> bool:
        start = [said("system", FIRST), said("user"), said("assistant")]
        return self._shows_both([*start, said("system", SECOND), said("user")])

    @functools.cached_property
    def takes_assistant_first(self) -> bool:
        return self._shows_both([said("assistant", FIRST), said("user", SECOND)])

    @functools.cached_property
    def takes_empty_reply(self) -> bool:
        return self._shows_both([said("user", FIRST), said("assistant", ""), said("user", SECOND)])

    def takes_in_a_row(self, role: str) -> bool:
        if role not in self._repeats:
            before, after = [said("user")] * (role == "assistant"), [said("user")] * (role != "user")
            self._repeats[role] = self._shows_both([*before, said(role, FIRST), said(role, SECOND), *after])
        return self._repeats[role]

    @functools.cached_property
    def generation_prompt(self) -> str:
        """All that follows a user's message."""
        return self.attempt([said("user", FIRST)]).rpartition(FIRST)[2]

    @functools.cached_property
    def begins_turn_after_assistant(self) -> bool:
        """Where only the end of a user's message asks for a reply, as with [/INST], it does not."""
        end = self.attempt([said("user"), said("assistant", FIRST)]).rpartition(FIRST)[2]
        shared = common_start(end[::-1], self.generation_prompt[::-1])
        return shared == self.generation_prompt[::-1] or bool(re.search(r"\w{3}", shared))

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        """Under which it shows an assistant's reasoning, at least in the latest turn."""

        def shows(key: str) -> bool:
            reply = with_reasoning(said("assistant", SECOND), key, FIRST)
            text = self.attempt([said("user"), reply], add_generation_prompt=False)
            return FIRST in text and not re.search("['\"]thinking['\"]", text)  # a template may print the list of parts

        keys = [key for key in ("reasoning_content", "thinking", "reasoning") if key in self.source]
        return next(filter(shows, [*keys, AS_PART]), None) if keys else None

    def _shows_both(self, messages: Sequence[Json]) -> bool:
        return FIRST in (text := self.attempt(messages)) and SECOND in text
