"""A request's output parser: turns its tokens into chunks of text, and fills in its reply as those are taken."""

import time
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from edgespec.chat.reply_text import Added, ReplyText
from edgespec.decoding.round import Token
from edgespec.drafters.prediction import count_kept
from edgespec.engine.engine_request import EngineRequest
from edgespec.engine.scoring import log_total
from edgespec.llama.tokens.vocabulary import Vocabulary
from edgespec.replies import PLAIN, Chunk, Logprob, Piece, Reply
from edgespec.sampling.sampler import top_ids


class Step(NamedTuple):
    """What one token adds to a reply."""

    token: int
    chunk: Chunk
    seconds: float  # since the first
    is_reasoning: bool
    calls: int  # that are whole


class TextOutput:
    """The thread that runs the scheduler pushes, and the reply's reader takes."""

    def __init__(self, reply: Reply, vocabulary: Vocabulary, request: EngineRequest, prediction: list[int]) -> None:
        sampling, form = request.sampling, request.prompt.form
        self.reply, self._vocabulary, self._prediction = reply, vocabulary, prediction
        self._text, self._likeliest = ReplyText(sampling, form, request.code), sampling.logprobs
        self._spelled = vocabulary.controls_in([*sampling.stop, *(form.texts if form else ())])
        self.ready: deque[Step] = deque()
        self._logprobs: list[Logprob] = []  # of the tokens that were pushed
        self._first: float | None = None

    def start_over(self, request: EngineRequest) -> None:
        """With another prompt, before any text has come."""
        sampling, form = request.sampling, request.prompt.form
        self.reply.prompt_tokens, self._text = len(request.prompt.tokens), ReplyText(sampling, form, request.code)

    def push(self, token: Token) -> bool:
        logprob = None if self._likeliest is None else logprob_of(token, self._vocabulary, self._likeliest)
        if self._vocabulary.is_end(token.id):
            self.reply.end_logprob = logprob and replace(logprob, piece=Piece(self._vocabulary.written(token.id)))
            return True
        now, text = time.perf_counter(), self._text
        self._first = self._first or now
        self._logprobs += [logprob] if logprob else []
        was_thinking, piece = text.is_thinking, self._spelled.get(token.id) or self._vocabulary.piece(token.id)
        chunk = self._chunk_of(text.push(piece, now - self._first), token.source, logprob)
        self.ready.append(Step(token.id, chunk, now - self._first, was_thinking or text.is_thinking, len(text.calls)))
        return bool(text.finish_reason)

    def take(self) -> Chunk:
        reply, step = self.reply, self.ready.popleft()
        reply.stats.seconds = step.seconds
        reply.stats.sources[step.chunk.source] += 1
        reply.stats.reasoning_tokens += step.is_reasoning
        reply.tokens.append(step.token)
        self._add(step.chunk, step.calls)
        return step.chunk

    def finish(self, reason: str) -> Chunk | None:
        """Once every chunk is taken. Returns what was still held back, if anything."""
        reply, text = self.reply, self._text
        self._add(rest := self._chunk_of(text.finish(is_cut=reason == "length"), PLAIN, None), len(text.calls))
        reason = text.finish_reason or reason
        reply.finish_reason = "tool_calls" if reason == "stop" and reply.tool_calls else reason
        reply.stop_string, reply.has_cut_call = text.stop_string, text.is_in_a_call
        if self._prediction:
            reply.stats.accepted_prediction_tokens = count_kept(self._prediction, reply.tokens)
            reply.stats.rejected_prediction_tokens = len(self._prediction) - reply.stats.accepted_prediction_tokens
        return None if rest == Chunk("", PLAIN) else rest

    def _add(self, chunk: Chunk, calls: int) -> None:
        reply = self.reply
        reply.text += chunk.text
        reply.content += chunk.content
        reply.reasoning_content += chunk.reasoning_content
        reply.tool_calls += self._text.calls[len(reply.tool_calls) : calls]
        reply.logprobs += [chunk.logprob] if chunk.logprob else []
        reply.content_logprobs += chunk.content_logprobs

    def _chunk_of(self, new: Added, source: str, logprob: Logprob | None) -> Chunk:
        of_content = tuple(self._logprobs[index] for index in new.content_tokens) if self._logprobs else ()
        return Chunk(new.text, source, logprob, new.content, new.reasoning, new.calls, of_content)


class TokenList(list[int]):
    """The output of a tool that needs no text."""

    def push(self, token: Token) -> bool:
        self.append(token.id)
        return False


def logprob_of(token: Token, vocabulary: Vocabulary, likeliest: int) -> Logprob:
    total = log_total(token.logits)

    def entry(id: int, top: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(id, Piece(vocabulary.piece(id)), float(token.logits[id]) - total, top)

    return entry(token.id, tuple(map(entry, top_ids(token.logits, likeliest).tolist())) if likeliest else ())
