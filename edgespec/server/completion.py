"""One call of a completions route, from its body to the streams of its choices. The server and `batch` share it."""

from dataclasses import dataclass, replace

from edgespec import Engine, Reply, Sampling, Speculation, Stream
from edgespec.server.errors import ApiError
from edgespec.server.requests import MAX_CHOICES, Body, ChatBody, CompletionBody, parse
from edgespec.server.shapes import ChatShape, CompletionShape, Shape

ROUTES: dict[str, tuple[type[Body], type[Shape]]] = {
    "/v1/chat/completions": (ChatBody, ChatShape),
    "/v1/completions": (CompletionBody, CompletionShape),
}
MAX_LOGPROB_ENTRIES = 1_000_000  # in a response with several choices; each takes about 300 bytes


@dataclass(frozen=True)
class Service:
    """A loaded model, with the settings that a request gets unless it says otherwise."""

    engine: Engine
    name: str
    sampling: Sampling
    speculation: Speculation


class Completion:
    """It has `n` choices for each prompt. Making one can take a while, so the server uses another thread."""

    def __init__(self, service: Service, route: str, data: bytes) -> None:
        kind, shape = ROUTES[route]
        body, self._engine = parse(kind, data), service.engine
        prompts, self._n = body.prompts(), body.n or 1
        self.choices = len(prompts) * self._n
        if self.choices > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts may be at most {MAX_CHOICES}. Ask for fewer.", "n")
        self._sampling, self._speculation = body.sampling(service.sampling), body.speculation(service.speculation)
        self._check_logprobs()
        self._prompts = list(map(self._engine.encode, prompts))
        self.is_streamed = bool(body.stream)
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.shape = shape(service.name, self._n, self._sampling.logprobs is not None, with_usage)
        self.replies: list[Reply] = []  # of the choices that have been opened

    @property
    def has_unopened(self) -> bool:
        return len(self.replies) < self.choices

    def open_next(self) -> tuple[int, Stream]:
        """The next choice's index and stream. With a seed, a prompt's choices get that seed and those after it."""
        index, sampling = len(self.replies), self._sampling
        prompt, offset = divmod(index, self._n)
        if offset and sampling.seed is not None:
            sampling = replace(sampling, seed=(sampling.seed + offset) % 2**64)
        stream = self._engine.stream(self._prompts[prompt], sampling, self._speculation)
        self.replies.append(stream.reply)
        return index, stream

    def _check_logprobs(self) -> None:
        if self.choices == 1 or self._sampling.logprobs is None:
            return
        tokens = min(self._engine.context_size, self._sampling.max_tokens or self._engine.context_size)
        if (entries := self.choices * tokens * (self._sampling.logprobs + 1)) > MAX_LOGPROB_ENTRIES:
            message = f"The choices could have {entries:,} log-probabilities, and the limit is {MAX_LOGPROB_ENTRIES:,}."
            raise ApiError(400, f"{message} Lower n or max_tokens.", "logprobs")
