"""Wires models, drafters and the round together. engine.py is its public face."""

import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Literal

from edgespec.chat.messages import Message
from edgespec.chat.template import ChatTemplate, Rendered
from edgespec.decoding.round import Planner, Token, generate
from edgespec.engine.draft_loading import load_draft, load_mtp
from edgespec.engine.memory_plan import Fitting, Plan, for_drafting
from edgespec.engine.output import write
from edgespec.engine.prefix_cache import Shelf
from edgespec.engine.speculator import Speculator
from edgespec.errors import EdgespecError, PromptTooLongError, SettingsError
from edgespec.kernels.loader import Kernels
from edgespec.llama import rpc, runtime
from edgespec.llama.context import LlamaModel, PassCancelledError, Watch
from edgespec.llama.header import Header
from edgespec.llama.model_file import ModelFile
from edgespec.llama.placement import Placement
from edgespec.machine import memory
from edgespec.model import rewind
from edgespec.progress import Progress, no_progress
from edgespec.replies import Chunk, Reply, Stats
from edgespec.sampling.grammar import GrammarConstraint, grammar_of
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Loading, Sampling, Speculation, check_range, is_coupled
from edgespec.store import draft_kinds, drafts

DRAFT_SHARE = 0.2  # of the memory for earlier conversations
# Is told how many tokens a reply has when the context is full, and may return a shorter prompt to go on from.
MakeRoom = Callable[[int], list[int] | None]


class Pipeline:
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
            self._check_own_template()
            if draft_file := self._open_draft(draft):
                while_loading.callback(draft_file.close)
            elif loading.draft_gpu_layers:
                raise SettingsError("--draft-gpu-layers needs a draft model. Give one with --draft.")
            workers = rpc.connect(loading.rpc)
            fitting = Fitting(self.file, loading, [device for worker in workers for device in worker.devices])
            plan = fitting.plan(draft_file, bool(draft_file) and draft == "auto", notify)
            self._warn(plan.target)
            self._load(plan, draft_file, resources)
            for worker in workers:
                worker.notice_silence()
            self._shelves = self._make_shelves()
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._shelves = []
        self._resources.close()

    def forget(self) -> None:
        """Empties the caches and the drafters' memories, as if no text had been seen."""
        self.target.truncate(0)
        for shelf in self._shelves:
            shelf.clear()
        self.speculator.forget()

    @functools.cached_property
    def template(self) -> ChatTemplate:
        if not (source := self._loading.chat_template or self.file.chat_template):
            raise EdgespecError(
                f"{self.file.path} has no chat template. Give one with --chat-template-file, or use --raw."
            )
        return self.vocabulary.template(source)

    def encode(self, prompt: str | Sequence[Message]) -> list[int]:
        """A conversation goes through the chat template. A string is taken as it is, control tokens included."""
        rendered = Rendered(prompt, None) if isinstance(prompt, str) else self.template.render(prompt)
        self._check_characters(rendered.text, "prompt")
        return self.check_length(self.vocabulary.encode(rendered))

    def check_length(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise EdgespecError("The prompt is empty. Give some text.")
        if len(tokens) >= self.target.context_size:
            raise self._too_long(f"The prompt has {len(tokens):,} tokens")
        return tokens

    def stream(
        self,
        prompt: list[int],
        sampling: Sampling,
        speculation: Speculation,
        watch: Watch = Watch(),  # noqa: B008 - frozen
        make_room: MakeRoom = lambda _: None,
    ) -> tuple[Reply, Generator[Chunk, None, None]]:
        """The reply, and the generator that fills it in and yields its text. Close that to stop early."""
        check_range("A token of logit_bias", max(sampling.logit_bias, default=0), 0, self.vocabulary.size - 1)
        self._check_characters(speculation.prediction or "", "prediction")
        prediction = self.vocabulary.encode_text(speculation.prediction or "")[: self.target.context_size]
        grammar = grammar_of(sampling)
        constraint = GrammarConstraint(grammar, self.vocabulary.for_grammars, self.vocabulary.ends) if grammar else None
        planner = self.speculator.planner(speculation, bool(constraint), prediction)
        sampler = Sampler(sampling, is_coupled(speculation, sampling), constraint)
        reply = Reply(len(prompt), stats=Stats(kernels=self.target.kernels))
        tokens = self._tokens(reply, prompt, planner, sampler, watch, make_room)
        return reply, write(reply, tokens, self.vocabulary, sampling, prediction)

    def _tokens(
        self, reply: Reply, prompt: list[int], planner: Planner, sampler: Sampler, watch: Watch, make_room: MakeRoom
    ) -> Generator[Token, None, None]:
        with self._watched(watch):
            for shelf in self._shelves:
                shelf.prepare(prompt)
            reply.stats.prompt_tokens_read = len(rewind(self.target, prompt))
            text: list[int] | None = prompt
            while text:
                sampler.prompt_length = len(text)
                with closing(generate(self.target, planner, text + reply.tokens, sampler, reply.stats)) as tokens:
                    for token in tokens:
                        reply.stats.batch_invariant = self.target.batch_invariant
                        yield token
                        if len(reply.tokens) == sampler.settings.max_tokens:
                            return
                        if watch.cancelled():
                            raise PassCancelledError
                text = make_room(len(reply.tokens))

    @contextmanager
    def _watched(self, watch: Watch) -> Iterator[None]:
        """Only the target's reading is reported: the draft's comes in the middle of the reply."""
        models = list(filter(None, (self.target, self.draft)))
        for model in models:
            model.watch = watch if model is self.target else Watch(cancelled=watch.cancelled)
        try:
            yield
        finally:
            for model in models:
                model.watch = Watch()

    def _check_characters(self, text: str, what: str) -> None:
        """Spares the tokenizer a text that is too long whatever its tokens."""
        if len(text) > self.target.context_size * self.vocabulary.longest_entry:
            raise self._too_long(f"The {what} has {len(text):,} characters")

    def _too_long(self, problem: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"{problem}, which leaves no room for a reply in a context of {self.target.context_size:,} tokens. "
            "Shorten it, or raise --ctx-size."
        )

    def _make_shelves(self) -> list[Shelf]:
        if not self._loading.saved_cache_bytes:
            return []
        capacity = min(self._loading.saved_cache_bytes, memory.available() // 2)
        if not self.draft:
            return [Shelf(self.target, capacity)]
        return [Shelf(self.target, int(capacity * (1 - DRAFT_SHARE))), Shelf(self.draft, int(capacity * DRAFT_SHARE))]

    def _check_own_template(self) -> None:
        if self._loading.chat_template is not None and not self.template.shows_messages:
            self.template.render([Message("user", "Hello")])  # it may have a reason to give
            raise EdgespecError("--chat-template-file leaves the messages out. Give a Jinja template that has them.")

    def _load(self, plan: Plan, draft_file: Header | None, resources: ExitStack) -> None:
        self.target = LlamaModel(self.file, plan.target, self._loading_of(self.file))
        resources.callback(self.target.close)
        self.draft: LlamaModel | None = None  # stays so for a head
        self.draft_path: Path | None = None
        loaded = []
        if draft_file and plan.draft:
            given = load_draft(draft_file, plan.draft, self.file, self.target, resources, self._loading_of(draft_file))
            self.draft = given.runs_on if isinstance(given.runs_on, LlamaModel) else None
            self.draft_path = draft_file.path
            loaded.append(given)
        if plan.target.with_mtp:
            loaded.append(load_mtp(self.file, for_drafting(plan.target, self.file), self.target, resources))
        self.speculator = Speculator(self.target, loaded, self.vocabulary.is_end, self._notify)
        resources.callback(self.speculator.save_costs)

    def _open_draft(self, draft: Path | Literal["auto"] | None) -> Header | None:
        if draft == "auto":
            return None if draft_kinds.has_mtp(self.file) else drafts.open_best(self.file, self._notify)
        return drafts.open_checked(self.file, draft) if draft else None

    def _loading_of(self, file: Header) -> Callable[[float], None]:
        return lambda share: self._progress(f"Loading {file.path.name}", int(share * file.size), file.size)

    def _warn(self, placement: Placement) -> None:
        name, trained, kernels = self.file.path.name, self.file.trained_context, runtime.start()
        if trained and placement.context_size > trained:
            self._notify(f"{name} was trained for {trained:,} tokens; its text may degrade past them.")
        if self._loading.kernels == "auto" and not isinstance(kernels, Kernels):
            self._notify(f"{name} runs on the stock kernels: {kernels}.")
        if placement.offloaded_layers:
            places = ", ".join(device.description for device in placement.devices)
            self._notify(f"{placement.offloaded_layers} of {self.file.layers} layers of {name} run on {places}.")
