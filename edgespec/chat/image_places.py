"""Carries images through a template, which knows only text.

Each travels as a word that no message can contain, with no white space around it, as in llama-server. So a template's
own branch for images is never taken. The engine adds the marks that a model wants around an image.
"""

import itertools
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from edgespec.errors import EdgespecError
from edgespec.image import Image
from edgespec.message import Message


class ImagePlaces:
    """Serves one rendering."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages, self._word = messages, secrets.token_hex(16)
        self._pattern = re.compile(f"{self._word}(\\d+)x")
        self._images = [image for message in messages for image in message.images]

    def in_place(self) -> list[Message]:
        """The messages, with words for their images."""
        numbers = itertools.count()

        def spelled(message: Message) -> Message:
            words = (part if isinstance(part, str) else f"{self._word}{next(numbers)}x" for part in message.parts)
            return replace(message, content="".join(words), images=(), image_offsets=())

        return [spelled(message) if message.images else message for message in self._messages]

    def left_out_of(self, text: str) -> set[int]:
        return set(range(len(self._images))) - set(map(int, self._pattern.findall(text)))

    def moved(self, numbers: set[int]) -> list[Message]:
        """As `in_place`, but these images are in the user's next turn, which is added if there is none."""
        messages: list[Message] = []
        waiting: list[str] = []

        def take(match: re.Match[str]) -> str:
            if int(match[1]) not in numbers:
                return match[0]
            waiting.append(match[0])
            return ""

        for message in self.in_place():
            if message.role == "user":
                message = replace(message, content="".join(waiting) + message.content)
                waiting.clear()
            elif message.role == "assistant" and waiting:
                messages.append(Message("user", "".join(waiting)))
                waiting.clear()
            if message.role != "user":
                message = replace(message, content=self._pattern.sub(take, message.content))
            messages.append(message)
        return [*messages, Message("user", "".join(waiting))] if waiting else messages

    def split(self, text: str) -> tuple[list[str], tuple[Image, ...]]:
        """A prompt's stretches of text, and the images between them."""
        if numbers := self.left_out_of(text):
            raise EdgespecError(
                f"{self._images[min(numbers)].name} is in a message that the chat template does not show. "
                "Put it in the user's last message."
            )
        pieces = self._pattern.split(text)
        return pieces[::2], tuple(self._images[int(number)] for number in pieces[1::2])
