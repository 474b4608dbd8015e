"""The library: `load`, and the Engine that it returns."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, overload

from edgespec.chat.options import NO_OPTIONS, ChatOptions
from edgespec.engine import timing
from edgespec.engine.driver import Driver
from edgespec.engine.loading.defaults import defaults_of
from edgespec.engine.loading.loader import Models
from edgespec.engine.output import TextOutput
from edgespec.engine.prompt_tokens import form_of
from edgespec.engine.prompts import Messages, Prompt, PromptEncoder
from edgespec.engine.request import Request
from edgespec.engine.samplers import sampler_for
from edgespec.engine.scheduler import Activity, Scheduler
from edgespec.engine.stream import Multiplexer, Stream
from edgespec.errors import PromptTooLongError, SettingsError
from edgespec.message import Message
from edgespec.progress import Progress, no_progress
from edgespec.replies import Reply, Stats
from edgespec.settings import (
    Loading,
    Sampling,
    Speculation,
    check_count,
    check_function,
    check_type,
)
from edgespec.store import names

LOADING, SAMPLING, SPECULATION = Loading(), Sampling(), Speculation()
Samplings = Sampling | Sequence[Sampling]  # for all prompts, or one for each


def load(
    model: str | os.PathLike[str],
    draft: str | os.PathLike[str] | None = "auto",
    loading: Loading = LOADING,
    *,
    on_notice: Callable[[str], None] | None = None,
    on_progress: Progress | None = None,
) -> "Engine":
    """Loads a model, by its path or by any name that `edgespec run` takes. A named one is pulled if need be.

    `draft` is a second such model, None, or "auto" for the best one on this machine. `on_notice` hears what was
    chosen for you, and `on_progress` a stage's name, how much of it is done, and its size.
    """
    check_type("model", model, str | os.PathLike, "a path or a name")
    check_type("draft", draft, str | os.PathLike | None, "a path, a name or None")
    check_type("loading", loading, Loading, "an edgespec.Loading")
    check_function("on_notice", on_notice)
    check_function("on_progress", on_progress)
    progress, named = on_progress or no_progress, [] if draft is None or draft in ("auto", "none") else [draft]
    target, *drafts = names.fetch([os.fspath(name) for name in (model, *named)], progress)
    chosen: Path | Literal["auto"] | None = drafts[0] if drafts else "auto" if draft == "auto" else None
    defaults, notify = defaults_of(os.fspath(model), target), on_notice or (lambda _: None)
    if defaults.messages or defaults.sampling:
        notify(f"{model} has its own sampling or system prompt. Only the command line uses those.")
    return load_files(target, chosen, defaults.filled(loading), notify, progress)


def load_files(
    target: Path,
    draft: Path | Literal["auto"] | None,
    loading: Loading,
    notify: Callable[[str], None],
    progress: Progress,
) -> "Engine":
    """For the command line, which has found them. It is no part of the public interface."""
    return Engine(Models(target, draft, loading, notify, progress))


class Engine:
    """A loaded model; `load` makes one. Close it, or use it in a `with` block.

    Any thread may call it. Up to `parallel` replies are generated at once, and share each pass of the model.
    """

    def __init__(self, models: Models) -> None:
        self._models = models
        self.model: Path = models.file.path
        self.draft: Path | None = models.draft_path
        self.context_size: int = models.target.context_size
        self.parallel: int = len(models.target.slots)
        self._driver = Driver(Scheduler(models.prefix_cache, models.planner))
        self._free = weakref.finalize(self, models.close)
        self._free.atexit = False  # another thread may be in the middle of a pass

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the models. Replies that other threads are waiting for are cancelled first."""
        self._driver.close(self._free)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str | Sequence[int], sampling: Sampling = ..., speculation: Speculation = ...
    ) -> Reply: ...
    @overload
    def generate(
        self, prompt: Sequence[str | Sequence[int]], sampling: Samplings = ..., speculation: Speculation = ...
    ) -> list[Reply]: ...
    def generate(
        self, prompt: Sequence[Any], sampling: Samplings = SAMPLING, speculation: Speculation = SPECULATION
    ) -> Reply | list[Reply]:
        """Continues a text, or a list of token ids, without the chat template. A list of those gets a list."""
        return self._answer(prompt, is_list_of_prompts(prompt), sampling, speculation, NO_OPTIONS)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: str | Messages,
        sampling: Sampling = ...,
        speculation: Speculation = ...,
        *,
        options: ChatOptions = ...,
    ) -> Reply: ...
    @overload
    def chat(
        self,
        messages: Sequence[str | Messages],
        sampling: Samplings = ...,
        speculation: Speculation = ...,
        *,
        options: ChatOptions = ...,
    ) -> list[Reply]: ...
    def chat(
        self,
        messages: Sequence[Any],
        sampling: Samplings = SAMPLING,
        speculation: Speculation = SPECULATION,
        *,
        options: ChatOptions = NO_OPTIONS,
    ) -> Reply | list[Reply]:
        """Answers a conversation, or one message from the user. A list of those gets a list."""

        def conversation(given: Sequence[Any]) -> Sequence[Any]:
            return [Message("user", given)] if isinstance(given, str) else given

        is_list = is_list_of_prompts(messages)
        prompt = list(map(conversation, messages)) if is_list else conversation(messages)
        return self._answer(prompt, is_list, sampling, speculation, options)

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling = SAMPLING,
        speculation: Speculation = SPECULATION,
        *,
        options: ChatOptions = NO_OPTIONS,
        on_reading: Callable[[int, int], None] | None = None,
        make_room: Callable[[int], Prompt | None] | None = None,
    ) -> Stream:
        """As `generate` for a text or token ids, and as `chat` for messages. Bad input is refused here, at once.

        `on_reading` hears how many tokens of a long prompt are read, and how many there are. `make_room` is told the
        reply's length if the context fills, and may return a shorter prompt to go on from.
        """
        check_type("sampling", sampling, Sampling, "an edgespec.Sampling")
        check_type("speculation", speculation, Speculation, "an edgespec.Speculation")
        check_type("options", options, ChatOptions, "an edgespec.ChatOptions")
        check_function("on_reading", on_reading)
        check_function("make_room", make_room)
        models, vocabulary = self._models, self._models.vocabulary

        def shorter(length: int) -> list[int] | None:
            prompt = make_room(length) if make_room else None
            try:
                return None if prompt is None else models.prompts.encode(prompt, options)
            except PromptTooLongError:
                return None

        with self._driver.reading():
            tokens = models.prompts.encode(prompt, options)
            form = form_of(tokens)
            prediction = models.prompts.encode_prediction(speculation.prediction or "")
            sampler = sampler_for(models, sampling, speculation, form)
            reply = Reply(len(tokens), stats=Stats(kernels=models.target.kernels))
            output = TextOutput(reply, vocabulary, sampling, prediction, form)
        drafting = models.speculator.drafting(speculation, bool(sampler.constraint), prediction)
        request = Request(tokens, sampler, drafting, output, reply.stats, on_reading, shorter if make_room else None)
        return Stream(self, self._driver, request, output)

    def encode(self, prompt: Prompt, *, options: ChatOptions = NO_OPTIONS) -> list[int]:
        """The tokens that the model would read. Raises PromptTooLongError if they leave no room for a reply."""
        check_type("options", options, ChatOptions, "an edgespec.ChatOptions")
        with self._driver.reading():
            return self._models.prompts.encode(prompt, options)

    def decode(self, tokens: Sequence[int]) -> str:
        check_type("tokens", tokens, Sized, "a list of token ids")
        with self._driver.reading():
            pieces = map(self._models.vocabulary.piece, self._models.prompts.token_ids(tokens))
            return b"".join(pieces).decode(errors="replace")

    def forget(self) -> None:
        """Empties the caches and the drafters' memories, as if no text had been seen."""
        with self._driver.alone():
            self._models.forget()

    def time_passes(self, widest: int = 8) -> dict[str, list[float]]:
        """Seconds for a pass of the "target" over 1 to `widest` tokens, and of a "draft" model (no head) over one."""
        check_count("`widest`", widest, 1, min(timing.WIDEST, self.context_size - 1))
        with self._driver.alone():
            return timing.time_passes(self._models.target, self._models.draft, widest)

    def _answer(
        self, prompt: Sequence[Any], is_list: bool, sampling: Samplings, speculation: Speculation, options: ChatOptions
    ) -> Reply | list[Reply]:
        # A bad one is refused before any work.
        prompts = [self.encode(one, options=options) for one in (prompt if is_list else [prompt])]
        samplings: Sequence[Any] = (
            sampling if is_list and isinstance(sampling, list | tuple) else [sampling] * len(prompts)
        )
        if len(samplings) != len(prompts):
            raise SettingsError(
                f"`sampling` has {len(samplings)} entries for {len(prompts)} prompts. Give one for each."
            )
        replies: list[Reply] = []
        with Multiplexer[None]() as reader:
            while len(replies) < len(prompts) or reader.streams:
                while len(replies) < len(prompts) and len(reader.streams) < self.parallel:
                    reader.add(stream := self.stream(prompts[len(replies)], samplings[len(replies)], speculation), None)
                    replies.append(stream.reply)
                for _, update in reader.step():
                    if update.error:
                        raise update.error
        return replies if is_list else replies[0]


def is_list_of_prompts(given: object) -> bool:
    is_list = isinstance(given, list | tuple) and bool(given)
    return is_list and isinstance(given[0], str | list | tuple)  # type: ignore[index]


def activity_of(engine: Engine) -> Activity:
    """For the server's metrics. It is no part of the public interface."""
    return engine._driver.scheduler.activity()


@contextmanager
def prompts_of(engine: Engine) -> Iterator[PromptEncoder]:
    """For the server's routes that deal in tokens. It is no part of the public interface."""
    with engine._driver.reading():
        yield engine._models.prompts
