"""A transformer's layer, computed as llama.cpp computes it, from weights with their names in a GGUF file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.training.batches import Batch

Weight = Callable[[str], Tensor | None]
HALVES_ROTATE = {"llama": False, "qwen2": True, "qwen3": True}  # or else neighbours do


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float = 1e-5
    rope_base: float = 10_000.0
    halves_rotate: bool = False

    @staticmethod
    def of(model: Header) -> "Shape":
        """Refuses a model whose layers are not the ones that this module computes."""
        heads = model.count("attention.head_count")
        size = model.count("attention.key_length") or model.count("embedding_length") // max(1, heads)
        is_unusual = model.count("expert_count") or model.setting("rope.scaling.type") not in (None, "none")
        is_unusual = (
            is_unusual
            or model.count("rope.dimension_count") not in (0, size)
            or "blk.0.attn_q.weight" not in model.tensors
        )
        if model.architecture not in HALVES_ROTATE or is_unusual:
            raise EdgespecError(
                f"The layers of {model.path} ({model.architecture}) cannot be trained here. This kind takes dense "
                f"{', '.join(HALVES_ROTATE)} models without RoPE scaling; eagle and medusa take more."
            )
        epsilon, base = model.setting("attention.layer_norm_rms_epsilon"), model.setting("rope.freq_base")
        kv_heads = model.count("attention.head_count_kv") or heads
        return Shape(
            heads, kv_heads, size, float(epsilon or 1e-5), float(base or 1e4), HALVES_ROTATE[model.architecture]
        )


def norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    x = x.float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    return x if weight is None else x * weight


def rotate(x: Tensor, angles: Tensor, halves: bool) -> Tensor:
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1) if halves else (x[..., 0::2], x[..., 1::2])
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)  # queries and keys in the same order


class Layer:
    def __init__(self, weight: Weight, number: int, shape: Shape) -> None:
        self._any_weight, self._prefix, self._shape = weight, f"blk.{number}.", shape

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        queries, keys, values = self.project(self.norm(x, "attn_norm"), batch)
        return self.feed_forward(x + self.attend(queries, [keys], [values], batch))

    def norm(self, x: Tensor, name: str) -> Tensor:
        return norm(x, self._weight(f"{name}.weight"), self._shape.epsilon)

    def project(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each as [head, token, value]."""
        size = self._shape.head_size
        rates = self._shape.rope_base ** (-torch.arange(0, size, 2, device=x.device) / size)
        factors = self._any_weight("rope_freqs.weight")
        angles = batch.positions[:, None] * (rates if factors is None else rates / factors)
        parts = []
        for name in ("attn_q", "attn_k", "attn_v"):
            part = self._linear(x, name).view(len(x), -1, size).transpose(0, 1)
            if self._weight(f"{name}_norm.weight") is not None:
                part = self.norm(part, f"{name}_norm").to(part.dtype)
            parts.append(part if name == "attn_v" else rotate(part, angles, self._shape.halves_rotate))
        return parts[0], parts[1], parts[2]

    def attend(self, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], batch: Batch) -> Tensor:
        """With several sets of keys, each token is the last of a chain that was drafted over that many steps.

        It sees the first set up to the chain's start, and from each later set the chain's own token of that step.
        """
        steps, outputs = len(keys), []
        for own, *rest in zip(
            *(torch.split(part, batch.lengths, 1) for part in (queries, *keys, *values)), strict=True
        ):
            places, mask = torch.arange(own.shape[1], device=own.device), None
            if steps > 1:
                back = places[:, None] - places
                mask = torch.cat([back >= steps - 1, *(back == steps - 1 - step for step in range(1, steps))], 1)
            seen, said = (torch.cat(parts, 1)[None] for parts in (rest[:steps], rest[steps:]))
            attended = functional.scaled_dot_product_attention(
                own[None], seen, said, mask, is_causal=steps == 1, enable_gqa=True
            )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return self._linear(torch.cat(outputs), "attn_output")

    def feed_forward(self, x: Tensor) -> Tensor:
        """With its residual."""
        normed = self.norm(x, "ffn_norm")
        return x + self._linear(
            functional.silu(self._linear(normed, "ffn_gate")) * self._linear(normed, "ffn_up"), "ffn_down"
        )

    def _weight(self, name: str) -> Tensor | None:
        return self._any_weight(self._prefix + name)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        matrix = self._weight(f"{name}.weight")
        assert matrix is not None
        return functional.linear(x, matrix, self._weight(f"{name}.bias"))
