"""Compares the text that speculation gives with that of plain decoding."""

import math
from dataclasses import dataclass, replace

import numpy as np

from edgespec.chat.prompt import Prompt
from edgespec.engine.api import Engine
from edgespec.engine.loading.loader import Models
from edgespec.model import rewind, shared_length
from edgespec.replies import Reply
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Sampling, Speculation

PLAIN = Speculation(methods=())
ROUNDING = 0.5  # in logits. Activations are rounded to 8 bits, so a sum in another order can move a logit by tenths


@dataclass(frozen=True)
class Difference:
    position: int  # in the reply, from 0
    plain: str  # empty for the end of the reply
    drafted: str
    top_gap: float  # between the two largest logits there
    margin: float  # in logits, by which plain decoding preferred its token to the other, with the noise of sampling
    is_rounding: bool


def fresh_reply(engine: Engine, prompt: Prompt, sampling: Sampling, speculation: Speculation) -> Reply:
    engine.forget()
    return engine.generate(prompt, sampling, speculation)


def find_difference(
    engine: Engine, models: Models, prompt: Prompt, sampling: Sampling, plain: Reply, drafted: Reply
) -> Difference | None:
    """`models` are the engine's."""
    if drafted.tokens == plain.tokens:
        return None
    position, vocabulary = shared_length(plain.tokens, drafted.tokens), models.vocabulary
    history = [*prompt.tokens, *plain.tokens[:position]]
    fresh_reply(engine, prompt, replace(sampling, max_tokens=position + 1), PLAIN)  # the same passes round alike
    slot = models.target.slots[0]
    slot.show(prompt.media)  # a recurrent state may go back to before an image
    logits = slot.feed(rewind(slot, history), 1)[0]
    second, first = np.partition(logits, -2)[-2:].tolist()
    # Rounding can also let a token in at the edge of top-k, top-p or min-p, so none of them is applied.
    uncut = Sampler(replace(sampling, top_k=0, top_p=1, min_p=0), coupled=True)
    probs = dict(zip(*uncut.preferences(logits, history, len(logits)), strict=True))
    ours, theirs = (reply.tokens[position : position + 1] for reply in (plain, drafted))
    chances = [max((probs.get(t, 0) for t in tokens or vocabulary.ends), default=0) for tokens in (ours, theirs)]
    margin = math.log(chances[0] / chances[1]) if all(chances) else math.inf
    texts = [b"".join(map(vocabulary.piece, tokens)).decode(errors="replace") for tokens in (ours, theirs)]
    lowered = logits.copy()  # or it can push plain decoding's token out there
    lowered[ours or vocabulary.ends] -= ROUNDING
    is_pushed_out = Sampler(sampling, coupled=True).choose(lowered, history) in (theirs or vocabulary.ends)
    is_rounding = not drafted.stats.batch_invariant and (margin < ROUNDING or is_pushed_out)
    return Difference(position, texts[0], texts[1], first - second, margin, is_rounding)
