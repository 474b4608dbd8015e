"""Decides which drafted tokens stand. Both rules give exactly the target's distribution.

target_probs   the target's distribution at a node, after penalties, truncation and temperature
draft_probs    the distribution that a drafted token was drawn from
accepted       a drafted token that stands
recovered      the target's own token, where it accepted none of a node's children
bonus          the target's own token after a node without children: the whole branch was accepted
"""

from collections.abc import Iterator

import numpy as np

from edgespec.decoding.tree import Node
from edgespec.model import Logits
from edgespec.sampling.sampler import Distribution, Sampler


def verify(root: Node, logits: Logits, text: list[int], sampler: Sampler) -> Iterator[Node | int]:
    """Yields the accepted nodes, and then the recovered or bonus token that follows them."""
    rule = coupled_rule if sampler.coupled else rejection_rule
    node = root
    while isinstance(outcome := rule(node, logits[node.row], [*text, *node.path], sampler), Node):
        yield (node := outcome)
    yield outcome


def coupled_rule(node: Node, logits: Logits, history: list[int], sampler: Sampler) -> Node | int:
    """The target chooses as it would with no draft (Daliri et al., 2024). Greedy decoding is the case without noise."""
    token = sampler.choose(logits, history)
    return node.child(token) or token


def rejection_rule(node: Node, logits: Logits, history: list[int], sampler: Sampler) -> Node | int:
    """Leviathan et al. and Chen et al., 2023. Siblings are tried in turn against what is left, as in SpecInfer."""
    target_probs = sampler.distribution(logits, history)
    for child in node.children:
        draft_probs = child.draft_probs or Distribution.certain(child.token)
        if accepts(target_probs.prob(child.token), draft_probs.prob(child.token), sampler.verify_rng):
            return child
        target_probs = residual(target_probs, draft_probs)
    return target_probs.draw(sampler.verify_rng)


def accepts(target_prob: float, draft_prob: float, rng: np.random.Generator) -> bool:
    return rng.random() * draft_prob < target_prob


def residual(target_probs: Distribution, draft_probs: Distribution) -> Distribution:
    """max(0, target - draft), normalised."""
    _, in_target, in_draft = np.intersect1d(target_probs.ids, draft_probs.ids, assume_unique=True, return_indices=True)
    left = target_probs.probs.copy()
    left[in_target] = np.maximum(0, left[in_target] - draft_probs.probs[in_draft])
    # Nothing is left only where the two are equal but for rounding, and then either will do.
    return Distribution(target_probs.ids, left / left.sum()) if left.any() else target_probs
