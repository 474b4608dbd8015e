"""Tunes an existing draft toward the target.

Small changes to weights would be lost when they are quantised again. So the quantised values stay as they are, and what
is learned is each block's scale, with the norms. The file keeps its size and its speed.
"""

import gguf
import numpy as np
import torch
from torch import Tensor

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.store.gguf_files import Metadata, Tensors, copy_metadata, copy_tensors
from edgespec.training.batches import Batch
from edgespec.training.layers import Layer, Shape
from edgespec.training.student import Guess, Lesson, Student

# Where a block of each type keeps the float16 numbers that all its values are in proportion to.
SCALES = {
    **dict.fromkeys(("q4_0", "q5_0", "q8_0", "iq4_nl", "iq4_xs"), slice(0, 2)),
    **dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k"), slice(0, 4)),
    "q6_k": slice(-2, None),
}


def is_tuned(name: str) -> bool:
    return name.startswith("blk.") or name == "output_norm.weight"


class Distilled(Student):
    reads_states = False
    learning_rate = 4e-3
    weight_decay = 0.0

    def __init__(self, lesson: Lesson) -> None:
        assert lesson.draft
        super().__init__(draft := lesson.draft)
        self._draft, self._shape = draft, Shape.of(draft)
        self.epsilon, self._padding = self._shape.epsilon, max(0, lesson.target.vocab_size - draft.vocab_size)
        self.rows = torch.cat([self.rows, torch.full((self._padding,), -1)])
        for name, tensor in draft.tensors.items():
            if name == "output.weight":  # every student holds that
                continue
            self.register_buffer(name.replace(".", "/"), values := torch.tensor(draft.values(name)), persistent=False)
            if is_tuned(name):
                block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(tensor.number)][0]
                self.learn(name, torch.zeros(values.numel() // block, 1))  # the logarithm of a factor

    @classmethod
    def check(cls, target: Header, draft: Header | None) -> None:
        assert draft
        Shape.of(draft)
        kinds = {tensor.kind for name, tensor in draft.tensors.items() if is_tuned(name) and tensor.shape[0] > 1}
        if others := kinds - set(SCALES):
            raise EdgespecError(
                f"{draft.path} has {min(others)} weights. Give a draft quantised to {', '.join(SCALES)}."
            )

    def weight(self, name: str) -> Tensor | None:
        values, logarithms = self._buffers.get(name.replace(".", "/")), super().weight(name)
        if values is None or logarithms is None:
            return values
        return (values.view(len(logarithms), -1) * logarithms.exp()).view_as(values)

    def guesses(self, batch: Batch, progress: float) -> list[Guess]:
        tokens = torch.where(batch.tokens < self._draft.vocab_size, batch.tokens, 0)
        states = self.get_buffer("token_embd/weight")[tokens]
        for number in range(self._draft.count("block_count")):
            states = Layer(self.weight, number, self._shape)(states, batch)
        return [Guess(states)]

    def export(self) -> tuple[Metadata, Tensors]:
        tensors = copy_tensors(self._draft, list(self._draft.tensors))
        for name, logarithms in self.learned_values().items():
            data, kind = tensors[name]
            blocks = np.array(data).reshape(len(logarithms), -1)
            if (where := SCALES.get(self._draft.tensors[name].kind)) is None:
                blocks *= np.exp(logarithms)
            else:
                scales = blocks[:, where].copy().view(np.float16) * np.exp(logarithms)
                blocks[:, where] = scales.astype(np.float16).view(np.uint8)
            tensors[name] = blocks.reshape(data.shape), kind
        return copy_metadata(self._draft.path), tensors
