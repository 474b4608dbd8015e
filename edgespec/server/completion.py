"""One call of a route that generates, from its body to the streams of its choices. Every API and `batch` share it."""

from collections.abc import Callable
from dataclasses import replace

from edgespec import Reply, Stream
from edgespec.engine.next_turn import NextTurn
from edgespec.server.apis.body import Body
from edgespec.server.apis.chat_completions import ChatBody
from edgespec.server.apis.completions import CompletionBody
from edgespec.server.apis.fields import parse
from edgespec.server.apis.llama_completions import EitherBody, InfillBody, LlamaBody
from edgespec.server.apis.messages import MessagesBody
from edgespec.server.apis.responses import ResponsesBody
from edgespec.server.errors import ApiError
from edgespec.server.next_turn import next_turn_after
from edgespec.server.ollama.chat import OllamaChatBody
from edgespec.server.ollama.generate import GenerateBody
from edgespec.server.service import Service

ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/completion": LlamaBody,
    "/completions": EitherBody,
    "/infill": InfillBody,
    "/api/chat": OllamaChatBody,
    "/api/generate": GenerateBody,
}
MAX_LOGPROB_ENTRIES = 1_000_000  # in a response with several choices; each takes about 300 bytes
USUAL_LIMIT = 4096  # tokens of each such choice, unless the request sets its own


class Completion:
    """It has `n` choices for each prompt, if any. Making one can take a while, so the server uses another thread."""

    def __init__(self, service: Service, route: str, data: bytes) -> None:
        body, self._engine = parse(ROUTES[route], data), service.engine
        prompts, self._n = body.prompts(service), body.choices
        self.choices = len(prompts) * self._n
        self._sampling = body.sampling(service)
        self._check_logprobs()
        options = body.chat_options(service)
        prepared = [body.prepare(prompt, options, service) for prompt in prompts]
        self._requests = [body.request(prompt, self._sampling, service) for prompt in prepared]
        self.is_streamed = bool(prompts) and (body.streams_by_default if body.stream is None else body.stream)
        self._only_reads = body.only_reads
        self.shape = body.shape(service, self._sampling, prepared)
        self.replies: list[Reply] = []  # of the choices that have been opened

    @property
    def has_unopened(self) -> bool:
        return len(self.replies) < self.choices

    def open_next(self, on_reading: Callable[[int, int], None] | None = None) -> tuple[int, Stream]:
        """The next choice's index and stream. With a seed, a prompt's choices get that seed and those after it."""
        index, sampling = len(self.replies), self._sampling
        prompt, offset = divmod(index, self._n)
        if offset and sampling.seed is not None:
            sampling = replace(sampling, seed=(sampling.seed + offset) % 2**64)
        stream = self._engine.submit(replace(self._requests[prompt], sampling=sampling, on_reading=on_reading))
        self.replies.append(stream.reply)
        return index, stream

    def next_turn(self) -> NextTurn | None:
        """Once its reply has ended. Of several choices, nobody knows which the client will take."""
        if self.choices != 1 or self._only_reads:
            return None
        return next_turn_after(self._requests[0], self.replies[0], self._engine)

    def check(self) -> None:
        """Raises what opening a choice would raise. A stream that is never read does no work."""
        for request in self._requests[:1]:
            self._engine.submit(request)

    def _check_logprobs(self) -> None:
        if self.choices <= 1 or (alternatives := self._sampling.logprobs) is None:
            return
        if not self._sampling.max_tokens:  # a long context would otherwise be a reason to refuse
            self._sampling = replace(self._sampling, max_tokens=USUAL_LIMIT)
        tokens = min(self._engine.context_size, self._sampling.max_tokens or USUAL_LIMIT)
        if (entries := self.choices * tokens * (alternatives + 1)) > MAX_LOGPROB_ENTRIES:
            message = f"The choices could have {entries:,} log-probabilities, and the limit is {MAX_LOGPROB_ENTRIES:,}."
            raise ApiError(400, f"{message} Lower n or max_tokens.", "logprobs")
