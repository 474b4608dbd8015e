"""A request's output parser: turns its tokens into chunks of text, and fills in its reply as those are taken."""

import time
from collections import deque

import numpy as np

from edgespec.chat.detokenizer import TextStream
from edgespec.decoding.round import Token
from edgespec.drafters.prediction import count_kept
from edgespec.llama.vocabulary import Vocabulary
from edgespec.replies import PLAIN, Chunk, Logprob, Piece, Reply
from edgespec.sampling.sampler import top_ids
from edgespec.settings import Sampling


class TextOutput:
    """The thread that runs the scheduler pushes, and the reply's reader takes."""

    def __init__(self, reply: Reply, vocabulary: Vocabulary, sampling: Sampling, prediction: list[int]) -> None:
        self.reply, self._vocabulary, self._prediction = reply, vocabulary, prediction
        self._text, self._likeliest = TextStream(sampling.stop), sampling.logprobs
        self.ready: deque[tuple[int, Chunk, float]] = deque()  # each chunk with its token, and the time since the first
        self._first: float | None = None

    def push(self, token: Token) -> bool:
        if self._vocabulary.is_end(token.id):
            return True
        now = time.perf_counter()
        self._first = self._first or now
        logprob = None if self._likeliest is None else logprob_of(token, self._vocabulary, self._likeliest)
        chunk = Chunk(self._text.push(self._vocabulary.piece(token.id)), token.source, logprob)
        self.ready.append((token.id, chunk, now - self._first))
        return self._text.stopped

    def take(self) -> Chunk:
        token, chunk, self.reply.stats.seconds = self.ready.popleft()
        self.reply.stats.sources[chunk.source] += 1
        self.reply.tokens.append(token)
        self.reply.text += chunk.text
        self.reply.logprobs += [chunk.logprob] if chunk.logprob else []
        return chunk

    def finish(self, reason: str) -> Chunk | None:
        """Once every chunk is taken. Returns the text that was still held back, if any."""
        reply, rest = self.reply, self._text.push(b"", final=True)
        reply.text += rest
        reply.finish_reason = "stop" if self._text.stopped else reason
        if self._prediction:
            reply.stats.accepted_prediction_tokens = count_kept(self._prediction, reply.tokens)
            reply.stats.rejected_prediction_tokens = len(self._prediction) - reply.stats.accepted_prediction_tokens
        return Chunk(rest, PLAIN) if rest else None


class TokenList(list[int]):
    """The output of a tool that needs no text."""

    def push(self, token: Token) -> bool:
        self.append(token.id)
        return False


def logprob_of(token: Token, vocabulary: Vocabulary, likeliest: int) -> Logprob:
    peak = token.logits.max()
    total = float(peak) + float(np.log(np.exp(token.logits - peak).sum(dtype=np.float64)))

    def entry(id: int, top: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(id, Piece(vocabulary.piece(id)), float(token.logits[id]) - total, top)

    return entry(token.id, tuple(map(entry, top_ids(token.logits, likeliest).tolist())) if likeliest else ())
