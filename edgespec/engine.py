"""Wires models, drafters and the round together, and turns a prompt into a stream of text."""

import functools
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from edgespec import machine
from edgespec.chat_template import ChatTemplate, Message, Rendered
from edgespec.decoding.rounds import Counts, Planner, generate
from edgespec.errors import EdgespecError
from edgespec.kernels.loader import Kernels
from edgespec.llama import runtime
from edgespec.llama.context import LlamaModel, Placement
from edgespec.llama.model_file import ModelFile
from edgespec.model import rewind
from edgespec.sampling import Sampler
from edgespec.settings import Loading, Sampling, Speculation
from edgespec.speculator import Speculator
from edgespec.text import TextStream

DEFAULT_CONTEXT = 4096
ROLLBACK_STATES = 4  # of a recurrent target, and so its longest draft
COMMON_SHARE, COMMON_AT_LEAST = 1 / 3, 16_384  # of a draft's vocabulary; see kernels/shortlist.py


@dataclass
class Reply:
    """Filled in while it is generated."""

    prompt_tokens: int
    kernels: str
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # without the end token
    finish_reason: str | None = None  # "stop" or "length"; None if it was cut short
    counts: Counts = field(default_factory=Counts)
    batch_invariant: bool = False
    prompt_tokens_read: int = 0  # the rest were in the cache
    prompt_seconds: float = 0.0  # until the first token
    seconds: float = 0.0  # from the first token to the last

    @property
    def tokens_per_second(self) -> float:
        return (len(self.tokens) - 1) / self.seconds if self.seconds else 0.0

    @property
    def prompt_tokens_per_second(self) -> float:
        return self.prompt_tokens_read / self.prompt_seconds if self.prompt_seconds else 0.0


class Engine:
    """A loaded target, with an optional draft. It generates one reply at a time."""

    def __init__(self, target: Path, draft: Path | None, loading: Loading, notify: Callable[[str], None]) -> None:
        """`notify` is told whatever runs differently from what was asked for."""
        self._notify = notify
        self._loading = loading
        if (loading.gpu_layers or loading.draft_gpu_layers) and not runtime.has_gpu():
            raise EdgespecError(
                "Layers were asked for on the GPU, but this build of llama.cpp finds none. Leave out --gpu-layers and "
                "--draft-gpu-layers, or reinstall llama-cpp-python with CMAKE_ARGS=-DGGML_CUDA=ON or -DGGML_METAL=ON."
            )
        with ExitStack() as resources:
            self.file = resources.enter_context(closing(ModelFile(target)))
            self.vocabulary = self.file.vocabulary
            draft_file = draft and resources.enter_context(closing(ModelFile(draft)))
            if draft_file and (difference := self.vocabulary.first_difference(draft_file.vocabulary)):
                raise EdgespecError(
                    f"{draft} cannot draft for {target}: {difference}. Use a draft from the same family of models."
                )
            self.target = resources.enter_context(closing(self._load_target()))
            self.draft = None
            if draft_file:
                self.draft = resources.enter_context(closing(self._load_draft(draft_file)))
                draft_file.close()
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
        if not self.file.chat_template:
            raise EdgespecError(f"{self.file.path} has no chat template. Use --raw to have it continue plain text.")
        bos, eos = (self.vocabulary.spelling(token) for token in (self.vocabulary.bos, self.vocabulary.eos))
        return ChatTemplate(self.file.chat_template, bos, eos, self.vocabulary.controls)

    def encode(self, prompt: str | Sequence[Message]) -> list[int]:
        """A conversation goes through the chat template. A string is taken as it is, control tokens included."""
        rendered = Rendered(prompt, None) if isinstance(prompt, str) else self.template.render(prompt)
        limit = self.target.context_size
        if len(rendered.text) > limit * max(map(len, self.vocabulary.entries)):
            size = f"{len(rendered.text):,} characters"  # too long whatever its tokens, so spare the tokenizer
        elif len(tokens := self.vocabulary.encode(rendered)) >= limit:
            size = f"{len(tokens):,} tokens"
        elif not tokens:
            raise EdgespecError("The prompt is empty. Give some text.")
        else:
            return tokens
        raise EdgespecError(
            f"The prompt has {size}, which leaves no room for a reply in a context of {limit:,} tokens. "
            "Shorten it, or raise --ctx-size."
        )

    def stream(
        self, prompt: list[int], sampling: Sampling, speculation: Speculation
    ) -> tuple[Reply, Generator[str, None, None]]:
        """The reply, and the generator that fills it in and yields its text. Close that to stop early."""
        planner = self.speculator.planner(speculation)
        reply = Reply(len(prompt), self.target.kernels)
        return reply, self._fill(reply, prompt, planner, Sampler(sampling, speculation.is_coupled(sampling)))

    def _fill(self, reply: Reply, prompt: list[int], planner: Planner, sampler: Sampler) -> Generator[str, None, None]:
        started = time.perf_counter()
        reply.prompt_tokens_read = len(rewind(self.target, prompt))
        stream = TextStream(sampler.settings.stop)
        ended = False
        with closing(generate(self.target, planner, prompt, sampler, reply.counts)) as tokens:
            for token in tokens:
                elapsed = time.perf_counter() - started
                reply.prompt_seconds = reply.prompt_seconds or elapsed
                reply.batch_invariant = self.target.batch_invariant
                if ended := self.vocabulary.is_end(token):
                    break
                reply.tokens.append(token)
                reply.seconds = elapsed - reply.prompt_seconds
                if text := stream.push(self.vocabulary.piece(token)):
                    reply.text += text
                    yield text
                if stream.stopped:
                    break
        rest = stream.push(b"", final=True)
        reply.text += rest
        reply.finish_reason = "stop" if ended or stream.stopped else "length"
        if rest:
            yield rest

    def _load_target(self) -> LlamaModel:
        trained, asked = self.file.trained_context, self._loading.context_size
        if asked and trained and asked > trained:
            self._notify(f"{self.file.path.name} was trained for {trained:,} tokens; its text may degrade past them.")
        context_size = asked or min(DEFAULT_CONTEXT, trained or DEFAULT_CONTEXT)
        placement = self._place(self.file, context_size, self._loading.gpu_layers)
        return LlamaModel(self.file, replace(placement, rollback_states=ROLLBACK_STATES))

    def _load_draft(self, file: ModelFile) -> LlamaModel:
        context_size = min(self.target.context_size, file.trained_context or self.target.context_size)
        placement = self._place(file, context_size, self._loading.draft_gpu_layers)
        common_tokens = max(COMMON_AT_LEAST, int(COMMON_SHARE * file.vocabulary.size))
        return LlamaModel(file, replace(placement, common_tokens=common_tokens))

    def _place(self, file: ModelFile, context_size: int, gpu_layers: int) -> Placement:
        loading = self._loading
        fits = gpu_layers != 0 or file.size < machine.available_memory()
        kernels = runtime.start() if loading.kernels == "auto" else None
        if kernels and not isinstance(kernels, Kernels):
            self._notify(f"{file.path.name} runs on the stock kernels: {kernels}.")
        elif not fits:
            self._notify(f"{file.path.name} is larger than the free memory: it stays on disk, on the stock kernels.")
        return Placement(
            context_size,
            loading.threads or machine.usable_cores(),
            kernels if isinstance(kernels, Kernels) and fits else None,
            loading.cache_type,
            gpu_layers,
            fits,
        )
