"""Kangaroo: the target's first layers as they are, and one new layer that leads from them to its output matrix."""

import re

import torch

from edgespec.llama.files.header import Header
from edgespec.store.gguf_files import Metadata, Tensors, copy_metadata, copy_tensors, typed
from edgespec.training.batches import Batch
from edgespec.training.layers import Layer, Shape
from edgespec.training.student import Guess, Lesson, Student, quantised, random_matrix, state_sizes

WRITE_TO_THE_RESIDUAL = ("attn_output", "ffn_down")


class Kangaroo(Student):
    def __init__(self, lesson: Lesson) -> None:
        super().__init__(target := lesson.target)
        self._target, self._shape, self._number = target, Shape.of(target), lesson.taps[0]
        self._scale, self.epsilon = float(state_sizes(lesson)[0]), self._shape.epsilon
        for name, tensor in target.tensors.items():
            rows, columns = tensor.shape
            if name.startswith(f"blk.{self._number}."):
                self.learn(
                    name, random_matrix(rows, columns) if rows > 1 else torch.full((columns,), float("norm" in name))
                )
        self.learn("output_norm.weight", self.fresh_output_norm())
        factors = torch.tensor(target.values("rope_freqs.weight")) if "rope_freqs.weight" in target.tensors else None
        self.register_buffer("factors", factors, persistent=False)

    @classmethod
    def check(cls, target: Header, draft: Header | None) -> None:
        Shape.of(target)

    def weight(self, name: str) -> torch.Tensor | None:
        return self._buffers["factors"] if name == "rope_freqs.weight" else super().weight(name)

    def guesses(self, batch: Batch, progress: float) -> list[Guess]:
        states = batch.states[:, : self.output.shape[1]] / self._scale
        return [Guess(Layer(self.weight, self._number, self._shape)(states, batch))]

    def export(self) -> tuple[Metadata, Tensors]:
        # It learned on states of a handy size. They are used only through norms, so what it adds can be scaled.
        values = {
            name: array * self._scale if any(part in name for part in WRITE_TO_THE_RESIDUAL) else array
            for name, array in self.learned_values().items()
        }
        kept = [
            name
            for name in self._target.tensors
            if not (m := re.match(r"blk\.(\d+)", name)) or int(m[1]) < self._number
        ]
        metadata = copy_metadata(self._target.path) | typed(
            {f"{self._target.architecture}.block_count": self._number + 1}
        )
        return metadata, {**copy_tensors(self._target, kept), **quantised(values)}
