"""Wires models, drafters and the round together, and turns a prompt into a stream of text."""

import functools
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

from edgespec.chat_template import ChatTemplate, Rendered
from edgespec.decoding.rounds import PLAIN, Planner, Token, generate
from edgespec.errors import EdgespecError, PromptTooLongError, SettingsError
from edgespec.fitting import Fitting
from edgespec.kernels.loader import Kernels
from edgespec.llama import rpc, runtime
from edgespec.llama.context import LlamaModel, PassCancelledError, Watch
from edgespec.llama.model_file import ModelFile
from edgespec.llama.placement import Placement
from edgespec.messages import Message
from edgespec.model import rewind
from edgespec.progress import Progress, no_progress
from edgespec.replies import Chunk, Reply
from edgespec.sampling import Sampler
from edgespec.settings import Loading, Sampling, Speculation
from edgespec.speculator import Speculator
from edgespec.store import drafts
from edgespec.text import TextStream

# Is told how many tokens a reply has when the context is full, and may return a shorter prompt to go on from.
MakeRoom = Callable[[int], list[int] | None]


class Engine:
    """A loaded target, with an optional draft. It generates one reply at a time."""

    def __init__(
        self,
        target: Path,
        draft: Path | Literal["auto"] | None,
        loading: Loading,
        notify: Callable[[str], None],
        progress: Progress = no_progress,
    ) -> None:
        """`notify` is told what was chosen for the user, and whatever runs differently from what was asked for."""
        self._notify, self._progress, self._loading = notify, progress, loading
        with ExitStack() as resources, ExitStack() as while_loading:
            self.file = resources.enter_context(closing(ModelFile(target)))
            self.vocabulary = self.file.vocabulary
            if loading.chat_template is not None and not self.template.shows_messages:
                self.template.render([Message("user", "Hello")])  # it may have a reason to give
                raise EdgespecError(
                    "--chat-template-file leaves the messages out. Give a Jinja template that has them."
                )
            if draft_file := self._open_draft(draft):
                while_loading.callback(draft_file.close)
            elif loading.draft_gpu_layers:
                raise SettingsError("--draft-gpu-layers needs a draft model. Give one with --draft.")
            self.workers = rpc.connect(loading.rpc)
            fitting = Fitting(self.file, loading, [device for worker in self.workers for device in worker.devices])
            plan = fitting.plan(draft_file, bool(draft_file) and draft == "auto", notify)
            self._warn(plan.target)

            self.target = resources.enter_context(closing(self._load(self.file, plan.target)))
            self.draft = None
            if draft_file and plan.draft:
                self.draft = resources.enter_context(closing(self._load(draft_file, plan.draft)))
            for worker in self.workers:
                worker.notice_silence()
            self.speculator = Speculator(self.target, self.draft, self.vocabulary.is_end, notify)
            resources.callback(self.speculator.save_costs)
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def forget(self) -> None:
        """Empties the caches and the drafters' memories, as if no text had been seen."""
        self.target.truncate(0)
        self.speculator.forget()

    @functools.cached_property
    def template(self) -> ChatTemplate:
        if not (source := self._loading.chat_template or self.file.chat_template):
            raise EdgespecError(
                f"{self.file.path} has no chat template. Give one with --chat-template-file, or use --raw."
            )
        bos, eos = (self.vocabulary.spelling(token) for token in (self.vocabulary.bos, self.vocabulary.eos))
        return ChatTemplate(source, bos, eos, self.vocabulary.controls)

    def encode(self, prompt: str | Sequence[Message]) -> list[int]:
        """A conversation goes through the chat template. A string is taken as it is, control tokens included."""
        rendered = Rendered(prompt, None) if isinstance(prompt, str) else self.template.render(prompt)
        limit = self.target.context_size
        if len(rendered.text) > limit * self.vocabulary.longest_entry:
            size = f"{len(rendered.text):,} characters"  # too long whatever its tokens, so spare the tokenizer
        elif len(tokens := self.vocabulary.encode(rendered)) >= limit:
            size = f"{len(tokens):,} tokens"
        elif not tokens:
            raise EdgespecError("The prompt is empty. Give some text.")
        else:
            return tokens
        raise PromptTooLongError(
            f"The prompt has {size}, which leaves no room for a reply in a context of {limit:,} tokens. "
            "Shorten it, or raise --ctx-size."
        )

    def stream(
        self,
        prompt: list[int],
        sampling: Sampling,
        speculation: Speculation,
        watch: Watch = Watch(),  # noqa: B008 - frozen
        make_room: MakeRoom = lambda _: None,
    ) -> tuple[Reply, Generator[Chunk, None, None]]:
        """The reply, and the generator that fills it in and yields its text. Close that to stop early."""
        planner, sampler = self.speculator.planner(speculation), Sampler(sampling, speculation.is_coupled(sampling))
        reply = Reply(len(prompt), self.target.kernels)
        return reply, self._fill(reply, self._tokens(reply, prompt, planner, sampler, watch, make_room), sampling)

    def _tokens(
        self, reply: Reply, prompt: list[int], planner: Planner, sampler: Sampler, watch: Watch, make_room: MakeRoom
    ) -> Generator[Token, None, None]:
        self.target.watch = watch
        if self.draft:
            self.draft.watch = Watch(cancelled=watch.cancelled)
        reply.prompt_tokens_read = len(rewind(self.target, prompt))
        text: list[int] | None = prompt
        while text:
            with closing(generate(self.target, planner, text + reply.tokens, sampler, reply.counts)) as tokens:
                for token in tokens:
                    yield token
                    if len(reply.tokens) == sampler.settings.max_tokens:
                        return
                    if watch.cancelled():
                        raise PassCancelledError
            text = make_room(len(reply.tokens))

    def _fill(
        self, reply: Reply, tokens: Generator[Token, None, None], sampling: Sampling
    ) -> Generator[Chunk, None, None]:
        started, stream, ended = time.perf_counter(), TextStream(sampling.stop), False
        try:
            for token in tokens:
                elapsed = time.perf_counter() - started
                reply.prompt_seconds = reply.prompt_seconds or elapsed
                reply.batch_invariant = self.target.batch_invariant
                if ended := self.vocabulary.is_end(token.id):
                    break
                reply.tokens.append(token.id)
                reply.sources[token.source] += 1
                reply.seconds = elapsed - reply.prompt_seconds
                text = stream.push(self.vocabulary.piece(token.id))
                reply.text += text
                yield Chunk(text, token.source)
                if stream.stopped:
                    break
        except PassCancelledError:
            return
        finally:
            tokens.close()
        rest = stream.push(b"", final=True)
        reply.text += rest
        reply.finish_reason = "stop" if ended or stream.stopped else "length"
        if rest:
            yield Chunk(rest, PLAIN)

    def _open_draft(self, draft: Path | Literal["auto"] | None) -> ModelFile | None:
        if draft == "auto":
            return drafts.open_best(self.file, self._notify)
        return drafts.open_checked(self.file, draft) if draft else None

    def _load(self, file: ModelFile, placement: Placement) -> LlamaModel:
        stage = f"Loading {file.path.name}"
        return LlamaModel(file, placement, lambda share: self._progress(stage, int(share * file.size), file.size))

    def _warn(self, placement: Placement) -> None:
        name, trained, kernels = self.file.path.name, self.file.trained_context, runtime.start()
        if trained and placement.context_size > trained:
            self._notify(f"{name} was trained for {trained:,} tokens; its text may degrade past them.")
        if self._loading.kernels == "auto" and not isinstance(kernels, Kernels):
            self._notify(f"{name} runs on the stock kernels: {kernels}.")
        if placement.offloaded_layers:
            places = ", ".join(device.description for device in placement.devices)
            self._notify(f"{placement.offloaded_layers} of {self.file.layers} layers of {name} run on {places}.")
