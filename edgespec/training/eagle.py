"""EAGLE-3 in llama.cpp's format: one layer over the next token's embedding and three of the target's hidden states."""

import torch
from torch import Tensor
from torch.nn import functional

from edgespec.llama.heads.head_formats import EAGLE
from edgespec.store.gguf_files import Metadata, Tensors
from edgespec.training.batches import Batch
from edgespec.training.layers import Layer, Shape
from edgespec.training.student import (
    Guess,
    Lesson,
    Student,
    common_tokens,
    export_head,
    quantised,
    random_matrix,
    state_sizes,
)

HEAD_SIZE = 64
# From these shares of the training on, it also drafts a second and a third token from its own states. Each such step
# costs as much as the first, which matters most.
FURTHER_STEPS = (0.7, 0.93)


class Eagle(Student):
    lag = 1
    embeddings: Tensor
    scales: Tensor

    def __init__(self, lesson: Lesson) -> None:
        super().__init__(lesson.target, common_tokens(lesson))
        self._lesson, width = lesson, lesson.target.count("embedding_length")
        heads = -(-width // HEAD_SIZE)
        self._shape, inner, self._hidden = Shape(heads, heads, HEAD_SIZE), heads * HEAD_SIZE, 2 * width
        self.register_buffer("embeddings", torch.tensor(lesson.target.values("token_embd.weight")), persistent=False)
        self.register_buffer("scales", 1 / state_sizes(lesson).repeat_interleave(width), persistent=False)

        # The new token reaches the layer's output only through attention. So most heads start with keys equal to their
        # queries, which makes a token attend to itself, and with its embedding as their value.
        queries, keys = random_matrix(inner, 2 * width), random_matrix(inner, 2 * width, 0.5)
        keys[: inner * 2 // 3] = queries[: inner * 2 // 3]
        start = {
            "attn_q": queries,
            "attn_k": keys,
            "attn_v": torch.cat([random_matrix(inner, width), random_matrix(inner, width, 0.2)], 1),
            "attn_output": random_matrix(width, inner),
            "ffn_gate": random_matrix(self._hidden, width),
            "ffn_up": random_matrix(self._hidden, width),
            "ffn_down": random_matrix(width, self._hidden, 0.5),
            **{name: torch.ones(width) for name in ("attn_norm", "attn_norm_2", "ffn_norm")},
        }
        for name, values in start.items():
            self.learn(f"blk.0.{name}.weight", values)
        self.learn("fc.weight", random_matrix(width, 3 * width))
        self.learn("output_norm.weight", self.fresh_output_norm())

    def guesses(self, batch: Batch, progress: float) -> list[Guess]:
        layer, guesses, keys, values = Layer(self.weight, 0, self._shape), [], [], []
        embedded = layer.norm(self.embeddings[batch.tokens], "attn_norm")
        states = functional.linear(batch.states * self.scales, self.learned["fc/weight"])
        for step in range(1 + sum(progress > start for start in FURTHER_STEPS)):
            normed = layer.norm(states, "attn_norm_2")
            queries, new_keys, new_values = layer.project(torch.cat([embedded, normed], -1), batch)
            keys.append(new_keys)
            values.append(new_values)
            output = layer.feed_forward(normed + layer.attend(queries, keys, values, batch))
            guesses.append(Guess(output, importance=0.5**step))
            states = output.roll(1, 0)
        return guesses

    def export(self) -> tuple[Metadata, Tensors]:
        values, target = self.learned_values(), self._lesson.target
        values["fc.weight"] = values["fc.weight"] * self.scales.cpu().numpy()
        settings = {
            "block_count": 1,
            "context_length": target.trained_context,
            "feed_forward_length": self._hidden,
            "embedding_length": target.count("embedding_length"),
            "target_layers": list(self._lesson.taps),
            "attention.head_count": self._shape.heads,
            "attention.head_count_kv": self._shape.heads,
            **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), HEAD_SIZE),
            "attention.layer_norm_rms_epsilon": self._shape.epsilon,
            "rope.freq_base": self._shape.rope_base,
            "norm_before_residual": True,
        }
        # Without embeddings of its own it uses the target's. Some of a state's values are huge, so fc gets 8 bits.
        return export_head(self, self._lesson, EAGLE, settings, quantised(values, finer=("fc.weight",)))
