"""Guesses the target's own earlier top choices after the same tokens, as in Token Recycling.

Every row of every pass teaches it something, also the rows of rejected tokens.
"""

from collections.abc import Sequence

from edgespec.drafters.base import Drafter, Guesses, Path
from edgespec.drafters.recent import Recent
from edgespec.model import Logits
from edgespec.sampling.sampler import Sampler, softmax, top_ids

MAX_ENTRIES = 32_768  # at about 600 bytes each
CANDIDATES = 4
TRUST = {2: 0.6, 1: 0.27}  # the share of the target's old probability that holds when this many last tokens match
MAX_USUAL = 256


class Recycle(Drafter):
    name = "recycle"
    is_fallback = True

    def __init__(self, max_entries: int = MAX_ENTRIES) -> None:
        self._choices: Recent[tuple[tuple[int, ...], list[float]]] = Recent(max_entries)
        self.forget()

    def guess(self, text: list[int], path: Path, sampler: Sampler) -> Guesses:
        ending = (*text[-2:], *path)
        for length, trust in TRUST.items():
            if known := self._choices.get(ending[-length:]):
                tokens, probs = known
                return Guesses(tokens, tuple(trust * prob for prob in probs))
        return self._after_new_token

    def observe(self, text: list[int], paths: Sequence[Path], logits: Logits) -> None:
        # Backwards, so that the likelier paths have the last word.
        for path, row in zip(reversed(paths), logits[::-1], strict=True):
            ending, ids = (*text[-2:], *path), top_ids(row, CANDIDATES)
            # Softened, because in another context the runners-up do better than they did here.
            tokens, probs = tuple(ids.tolist()), softmax(row[ids], temperature=2).tolist()
            if ending[-1:] not in self._choices:
                self._count_as_usual(tokens, probs)
            for length in TRUST:
                self._choices.put(ending[-length:], (tokens, probs))

    def forget(self) -> None:
        self._choices.clear()
        self._usual: dict[int, float] = {}  # the probability that tokens got after tokens never seen before, summed
        self._new_tokens = 10.0  # counted in `_usual`; the head start keeps the first few from being believed
        self._after_new_token = Guesses()

    def _count_as_usual(self, tokens: tuple[int, ...], probs: list[float]) -> None:
        """Most tokens of a short text are new, and punctuation and small words tend to follow them."""
        usual = self._usual
        for token, prob in zip(tokens, probs, strict=True):
            usual[token] = usual.get(token, 0) + prob
        self._new_tokens += 1
        best = sorted(usual, key=usual.__getitem__, reverse=True)
        self._after_new_token = Guesses(
            tuple(best[:CANDIDATES]), tuple(usual[t] / self._new_tokens for t in best[:CANDIDATES])
        )
        if len(usual) > MAX_USUAL:
            self._usual = {token: usual[token] / 2 for token in best[: MAX_USUAL // 2]}
            self._new_tokens /= 2
