"""One message of a conversation."""

import itertools
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from edgespec.image import Image

Part = str | Image


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object. In a Chunk, the next piece of it


@dataclass(frozen=True)
class Message:
    """Its fields are named as in OpenAI's Chat Completions."""

    role: str  # system, user, assistant or tool
    content: str
    _: KW_ONLY
    reasoning_content: str = ""  # of an assistant
    tool_calls: tuple[ToolCall, ...] = ()  # likewise
    tool_call_id: str | None = None  # of the call that a tool's message answers
    name: str | None = None  # of the speaker, or of the tool
    images: tuple[Image, ...] = ()
    image_offsets: tuple[int, ...] = ()  # how many characters of the content precede each. If empty, none do

    @staticmethod
    def from_parts(role: str, parts: Iterable[Part]) -> "Message":
        """Joined as llama.cpp joins them: with a line break between two texts, and with nothing beside an image."""
        texts, images = list[list[str]]([[]]), list[Image]()
        for part in parts:
            if isinstance(part, str):
                texts[-1].append(part)
            else:
                texts.append([])
                images.append(part)
        stretches = list(map("\n".join, texts))
        offsets = tuple(itertools.accumulate(map(len, stretches[:-1])))
        return Message(role, "".join(stretches), images=tuple(images), image_offsets=offsets if any(offsets) else ())

    @property
    def parts(self) -> list[Part]:
        """The texts and the images, in their order."""
        parts: list[Part] = []
        start = 0
        for image, end in zip(self.images, self.image_offsets or [0] * len(self.images), strict=True):
            parts += [self.content[start:end], image]
            start = end
        return [part for part in (*parts, self.content[start:]) if part]
