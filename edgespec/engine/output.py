"""Turns the round's tokens into a reply: its text, its end, its log-probabilities and its statistics."""

import time
from collections.abc import Generator

import numpy as np

from edgespec.chat.detokenizer import TextStream
from edgespec.decoding.round import Token
from edgespec.drafters.prediction import count_kept
from edgespec.llama.context import PassCancelledError
from edgespec.llama.vocabulary import Vocabulary
from edgespec.replies import PLAIN, Chunk, Logprob, Reply
from edgespec.sampling.sampler import top_ids
from edgespec.settings import Sampling


def write(
    reply: Reply,
    tokens: Generator[Token, None, None],
    vocabulary: Vocabulary,
    sampling: Sampling,
    prediction: list[int],
) -> Generator[Chunk, None, None]:
    started, stream, stats, ended = time.perf_counter(), TextStream(sampling.stop), reply.stats, False
    try:
        for token in tokens:
            elapsed = time.perf_counter() - started
            stats.prompt_seconds = stats.prompt_seconds or elapsed
            if ended := vocabulary.is_end(token.id):
                break
            reply.tokens.append(token.id)
            stats.sources[token.source] += 1
            stats.seconds = elapsed - stats.prompt_seconds
            logprob = None if sampling.logprobs is None else logprob_of(token, vocabulary, sampling.logprobs)
            reply.logprobs += [logprob] if logprob else []
            text = stream.push(vocabulary.piece(token.id))
            reply.text += text
            yield Chunk(text, token.source, logprob)
            if stream.stopped:
                break
    except PassCancelledError:
        return
    finally:
        tokens.close()
    rest = stream.push(b"", final=True)
    reply.text += rest
    reply.finish_reason = "stop" if ended or stream.stopped else "length"
    if prediction:
        stats.accepted_prediction_tokens = count_kept(prediction, reply.tokens)
        stats.rejected_prediction_tokens = len(prediction) - stats.accepted_prediction_tokens
    if rest:
        yield Chunk(rest, PLAIN)


def logprob_of(token: Token, vocabulary: Vocabulary, likeliest: int) -> Logprob:
    peak = token.logits.max()
    total = float(peak) + float(np.log(np.exp(token.logits - peak).sum(dtype=np.float64)))

    def entry(id: int, top: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(id, vocabulary.piece(id), float(token.logits[id]) - total, top)

    return entry(token.id, tuple(map(entry, top_ids(token.logits, likeliest).tolist())) if likeliest else ())
