"""What /metrics reports, in Prometheus's format. A request here is one choice of one prompt."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily

from edgespec.engine.core import EngineCore
from edgespec.engine.stream import Update

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
OUTCOMES = ("stop", "length", "tool_calls", "cancelled", "error")


class Metrics:
    def __init__(self, engine: EngineCore) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self._far_back = 0

        def counter(name: str, meaning: str, labels: Iterable[str] = ()) -> Counter:
            return Counter(f"edgespec_{name}", meaning, labels, registry=self.registry)

        running = Gauge("edgespec_requests_running", "Requests that have a slot.", registry=self.registry)
        waiting = Gauge("edgespec_requests_waiting", "Requests that wait for a slot.", registry=self.registry)
        running.set_function(lambda: engine.activity().running)
        waiting.set_function(lambda: engine.activity().waiting + self._far_back)
        self.ended = counter("requests", "Requests that have ended.", ["outcome"])
        for outcome in OUTCOMES:
            self.ended.labels(outcome)
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were answered.")
        self.cache_hits = counter("prefix_cache_hit_tokens", "Tokens of those prompts that were not read again.")
        self.generated = counter("generated_tokens", "Tokens of replies.")
        self.drafted = counter("drafted_tokens", "Guesses that the target scored.")
        self.accepted = counter("accepted_tokens", "Guesses that the target accepted.")
        self.first_token = Histogram(
            "edgespec_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            registry=self.registry,
            buckets=SECONDS,
        )
        self.registry.register(self)

    @contextmanager
    def far_back(self) -> Iterator[None]:
        """While a request waits too far back in the line for the engine to know of it."""
        self._far_back += 1
        try:
            yield
        finally:
            self._far_back -= 1

    def collect(self) -> Iterable[Metric]:
        meaning = "Times that a request was set aside because the KV cache was full."
        yield CounterMetricFamily("edgespec_preemptions", meaning, self._engine.activity().preemptions)
        meaning = "Tokens of next turns that were read while idle, whether or not a request came for them."
        yield CounterMetricFamily("edgespec_idle_prefill_tokens", meaning, self._engine.idle_prefill.tokens_read)


class EncodingMetrics:
    """Of an embedding model or a reranker."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.texts = Counter("edgespec_texts", "Texts that were embedded or scored.", registry=self.registry)
        self.prompt_tokens = Counter("edgespec_prompt_tokens", "Tokens of those texts.", registry=self.registry)


class Meter:
    """Adds one request's progress to the metrics."""

    def __init__(self, metrics: Metrics, arrived: float) -> None:
        self._metrics, self._arrived = metrics, arrived
        self._rounds = self._generated = self._drafted = self._accepted = 0  # that are counted

    def count(self, update: Update) -> None:
        metrics, reply, stats = self._metrics, update.stream.reply, update.stream.reply.stats
        if stats.rounds and not self._rounds:
            metrics.first_token.observe(time.perf_counter() - self._arrived)
            metrics.prompt_tokens.inc(reply.prompt_tokens)
            metrics.cache_hits.inc(reply.prompt_tokens - stats.prompt_tokens_read)
        metrics.generated.inc(len(reply.tokens) - self._generated)
        metrics.drafted.inc(stats.drafted - self._drafted)
        metrics.accepted.inc(stats.accepted - self._accepted)
        self._rounds, self._generated = stats.rounds, len(reply.tokens)
        self._drafted, self._accepted = stats.drafted, stats.accepted
        if update.has_ended:
            metrics.ended.labels("error" if update.error else reply.finish_reason or "cancelled").inc()
