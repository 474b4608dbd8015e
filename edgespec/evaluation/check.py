"""All of `edgespec check` but what it prints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from edgespec.chat.prompt import Prompt
from edgespec.engine.api import Engine
from edgespec.engine.core import EngineCore
from edgespec.engine.loading.loader import Models
from edgespec.engine.loading.spec import ModelSpec
from edgespec.evaluation import frequencies
from edgespec.evaluation.texts import PLAIN, Difference, find_difference, fresh_reply
from edgespec.message import Message
from edgespec.progress import Progress
from edgespec.replies import Reply, Stats
from edgespec.settings import Sampling, Speculation

CHAIN = 4  # the planner may find that nothing pays, so a chain of this length is drafted as well


@dataclass(frozen=True)
class Comparison:
    prompt: str
    sampling: str  # "greedy" or "seeded"
    draft_length: int | None
    tokens: int
    stats: Stats
    difference: Difference | None


@dataclass(frozen=True)
class Order:
    prompts: Sequence[tuple[str, Sequence[Message]]]  # each with its name
    sampling: Sampling  # with a seed
    methods: Sequence[str] | None
    samples: int


def check(
    spec: ModelSpec,
    order: Order,
    notify: Callable[[str], None],
    progress: Progress,
) -> tuple[list[Comparison], list[frequencies.Sampled]]:
    loading = replace(spec.loading, parallel=1)
    models = Models(spec.target, spec.draft, loading, notify, progress, spec.with_mtp, spec.name)
    with Engine(EngineCore(models)) as engine:
        has_template = bool(spec.loading.chat_template or models.file.chat_template)
        prompts = [
            (name, engine.prepare(m if has_template or any(one.images for one in m) else m[-1].content))
            for name, m in order.prompts
        ]
        ways = [Speculation(methods=order.methods)]
        if "lookahead" not in (order.methods or ()):
            ways.append(replace(ways[0], draft_length=CHAIN))
        comparisons, replies = [], []
        for done, (name, prompt) in enumerate(prompts):
            progress("Comparing texts", done, len(prompts))
            for kind, sampling in (("greedy", replace(order.sampling, temperature=0)), ("seeded", order.sampling)):
                plain = fresh_reply(engine, prompt, replace(sampling, logprobs=1), PLAIN)
                replies.append((prompt, plain))
                for way in ways:
                    reply = fresh_reply(engine, prompt, sampling, way)
                    difference = find_difference(engine, models, prompt, sampling, plain, reply)
                    comparisons.append(
                        Comparison(name, kind, way.draft_length, len(reply.tokens), reply.stats, difference)
                    )
        progress("Comparing texts", len(prompts), len(prompts))
        prompt, tokens = least_certain_place(replies)
        text = [*prompt.tokens, *tokens][: models.target.context_size - frequencies.LENGTH]
        drafters = models.speculator.chosen(ways[-1])
        slot, seed = models.target.slots[0], order.sampling.seed or 0
        return comparisons, frequencies.sample(
            slot, drafters, prompt, text, order.samples, seed, lambda *counts: progress("Sampling", *counts)
        )


def least_certain_place(replies: list[tuple[Prompt, Reply]]) -> tuple[Prompt, list[int]]:
    """The prompt and the start of a reply after which the target has most choice, so that a bias shows best."""
    places = (
        (sum(entry.top[0].logprob for entry in reply.logprobs[at : at + frequencies.LENGTH]), prompt, reply.tokens, at)
        for prompt, reply in replies
        for at in range(max(1, len(reply.tokens)))
    )
    _, prompt, tokens, at = min(places, key=lambda place: place[0])
    return prompt, tokens[:at]
