"""Medusa's heads for the next few positions; llama/heads/medusa.py has the formula and runs them.

Beside the hidden state, they see the token that the target has just chosen, which is known by then.
"""

import torch
from torch import Tensor
from torch.nn import functional

from edgespec.llama.heads.head_formats import MEDUSA
from edgespec.llama.heads.medusa import EPSILON
from edgespec.store.gguf_files import Metadata, Tensors
from edgespec.training.batches import Batch
from edgespec.training.layers import norm
from edgespec.training.student import Guess, Lesson, Student, common_tokens, export_head, quantised, random_matrix

HEADS = 3


class Medusa(Student):
    lag = 1
    epsilon = EPSILON
    embeddings: Tensor

    def __init__(self, lesson: Lesson) -> None:
        super().__init__(lesson.target, common_tokens(lesson))
        self._lesson, width = lesson, lesson.target.count("embedding_length")
        self._width, self._hidden = width, 2 * width
        self.register_buffer("embeddings", torch.tensor(lesson.target.values("token_embd.weight")), persistent=False)
        self.learn("fc.weight", random_matrix(width, 2 * width, 0.5))
        self.learn("up.weight", random_matrix(self._hidden, 2 * width))
        self.learn("heads.weight", random_matrix(HEADS * width, self._hidden))
        self.learn("output_norm.weight", self.fresh_output_norm())

    def guesses(self, batch: Batch, progress: float) -> list[Guess]:
        inputs = batch.states[:, -self._width :], self.embeddings[batch.tokens]
        x = torch.cat([norm(part, None, EPSILON) for part in inputs], -1)
        shared, hidden = (functional.linear(x, self.learned[f"{name}/weight"]) for name in ("fc", "up"))
        changes = functional.linear(functional.silu(hidden), self.learned["heads/weight"]).chunk(HEADS, -1)
        return [Guess(shared + change, ahead, 0.4**ahead) for ahead, change in enumerate(changes)]

    def export(self) -> tuple[Metadata, Tensors]:
        settings = {"head_count": HEADS, "feed_forward_length": self._hidden, "target_layers": [self._lesson.taps[-1]]}
        return export_head(self, self._lesson, MEDUSA, settings, quantised(self.learned_values()))
