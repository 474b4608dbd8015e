"""Has an engine answer a prompt on the terminal. The chat and a single answer share this."""

from collections.abc import Generator

from edgespec import reasoning
from edgespec.cli.display import Display
from edgespec.engine import Engine, MakeRoom
from edgespec.llama.context import Watch
from edgespec.replies import Chunk, Reply
from edgespec.settings import Sampling, Speculation


class Answer:
    def __init__(
        self,
        engine: Engine,
        prompt: list[int],
        sampling: Sampling,
        speculation: Speculation,
        raw: bool,
        by_source: bool = False,
        make_room: MakeRoom = lambda _: None,
    ) -> None:
        ending = b"".join(map(engine.vocabulary.piece, prompt[-16:])).decode(errors="replace")
        self.display = Display(not raw, reasoning.left_open(ending), by_source)
        self.reply: Reply
        self._chunks: Generator[Chunk, None, None]
        self.reply, self._chunks = engine.stream(prompt, sampling, speculation, Watch(self.display.reading), make_room)

    def show(self) -> None:
        self.display.show(self.reply, self._chunks)
