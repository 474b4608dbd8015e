"""Hybrid architectures and their dense relatives, at any size. writer.py fills them with random weights.

A `pattern` has a letter for each layer: A for attention, R for a recurrent layer, F for a feed-forward network alone.
"""

from dataclasses import dataclass, field, replace

from gguf import GGMLQuantizationType as Kind

from scripts.standins import layers
from scripts.standins.layers import Heads, Scan, Shapes, feed_forward, norms, without

# A state then keeps 96 to 99.6% of itself at each token, so that a wrong token in it shows for tens of tokens.
LONG_MEMORY = {"ssm_a": 0.05}


@dataclass(frozen=True)
class Family:
    architecture: str
    layers: list[Shapes]  # of each layer, in rotation
    metadata: dict[str, object] = field(default_factory=dict)
    depth: int = 2  # its usual number of layers
    width: int = 256
    tied: bool = False  # the embeddings are the output matrix too
    outer: Shapes = field(default_factory=dict)  # of its own tensors outside the layers
    kinds: dict[str, Kind] = field(default_factory=dict)  # of the matrices whose type does not follow the file's
    gains: dict[str, float] = field(default_factory=dict)  # factors on some tensors' random values

    def with_settings(self, settings: dict[str, object]) -> "Family":
        return replace(self, metadata=self.metadata | settings)


def stack(architecture: str, pattern: str, width: int, hidden: int, **kinds_of_layer: Shapes) -> Family:
    shapes, settings = [kinds_of_layer[letter] for letter in pattern], {"feed_forward_length": hidden}
    return Family(architecture, shapes, settings, len(pattern), width, tied=True, gains=LONG_MEMORY)


def around_mixer(width: int, hidden: int) -> Shapes:
    """What most layers have beside their attention or their recurrence."""
    return norms(width, "attn_norm", "ffn_norm") | feed_forward(width, hidden)


def llama(depth: int, width: int, hidden: int, heads: Heads) -> Family:
    layer = around_mixer(width, hidden) | layers.attention(width, heads)
    return stack("llama", "A" * depth, width, hidden, A=layer).with_settings(heads.settings())


def qwen3(depth: int, width: int, hidden: int, heads: Heads) -> Family:
    layer = around_mixer(width, hidden) | layers.normed_attention(width, heads)
    return stack("qwen3", "A" * depth, width, hidden, A=layer).with_settings(heads.settings())


def qwen35(pattern: str, width: int, hidden: int, heads: Heads, scan: Scan) -> Family:
    """The pattern must repeat, with attention at the end of each period."""
    rest = norms(width, "attn_norm", "post_attention_norm") | feed_forward(width, hidden)
    mixers = {"A": layers.gated_attention(width, heads), "R": layers.delta_net(width, scan)}
    family = stack("qwen35", pattern, width, hidden, **{letter: rest | own for letter, own in mixers.items()})
    settings = heads.settings() | scan.settings() | {"full_attention_interval": pattern.index("A") + 1}
    return family.with_settings(settings | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]})


def with_experts(qwen: Family, count: int, used: int) -> Family:
    """Qwen3.5 with experts, and a shared one, each of the size of the feed-forward network that they replace."""
    dense = feed_forward(qwen.width, hidden := qwen.metadata["feed_forward_length"])
    sparse = layers.experts(count, qwen.width, hidden) | layers.shared_expert(qwen.width, hidden)
    family = replace(qwen, architecture="qwen35moe", layers=[without(layer, *dense) | sparse for layer in qwen.layers])
    return family.with_settings(layers.routing(count, used, hidden) | {"expert_shared_feed_forward_length": hidden})


def with_mtp(qwen: Family) -> Family:
    last = qwen.layers[-1] | layers.mtp(qwen.width)
    return replace(qwen, layers=[*qwen.layers, last], depth=qwen.depth + 1).with_settings({"nextn_predict_layers": 1})


def qwen3_next(qwen_with_experts: Family) -> Family:
    """It differs in its RoPE, in the order of its value heads, and in having one matrix for both of their gates."""

    def joined(layer: Shapes) -> Shapes:
        if "ssm_beta.weight" not in layer:
            return layer
        heads, width = layer["ssm_beta.weight"]
        return without(layer, "ssm_beta.weight", "ssm_alpha.weight") | {"ssm_ba.weight": (2 * heads, width)}

    shapes = list(map(joined, qwen_with_experts.layers))
    settings = without(qwen_with_experts.metadata, "rope.dimension_sections")
    return replace(qwen_with_experts, architecture="qwen3next", layers=shapes, metadata=settings)


def lfm2(pattern: str, width: int, hidden: int, heads: Heads) -> Family:
    rest, span = around_mixer(width, hidden), 3
    attending, convolving = layers.normed_attention(width, heads), layers.short_convolution(width, span)
    family = stack("lfm2", pattern, width, hidden, A=rest | attending, R=rest | convolving)
    return family.with_settings(heads.settings() | {"shortconv.l_cache": span})


def with_granite_scales(family: Family, heads: Heads) -> Family:
    """The gains undo two of the scales. Otherwise the largest logit would always be that of the last token."""
    scales = {"embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0, "attention.scale": 1 / heads.size}
    gains = {"token_embd.weight": 1 / 12, "output_norm.weight": 12 * 6}
    return replace(family, gains=family.gains | gains).with_settings(scales)


def granite(depth: int, width: int, hidden: int, heads: Heads) -> Family:
    return with_granite_scales(replace(llama(depth, width, hidden, heads), architecture="granite"), heads)


def granite_hybrid(pattern: str, width: int, hidden: int, heads: Heads, scan: Scan) -> Family:
    rest = around_mixer(width, hidden)
    attending, scanning = layers.attention(width, heads), layers.mamba2(width, scan)
    family = stack("granitehybrid", pattern, width, hidden, A=rest | attending, R=rest | scanning)
    no_rope = {"rope.scaling.finetuned": False}
    return with_granite_scales(family, heads).with_settings(heads.settings() | scan.settings() | no_rope)


def nemotron_h(pattern: str, width: int, hidden: int, heads: Heads, scan: Scan) -> Family:
    norm, ungated = norms(width, "attn_norm"), without(feed_forward(width, hidden), "ffn_gate.weight")
    attending, scanning = layers.attention(width, heads), layers.mamba2(width, scan)
    family = stack("nemotron_h", pattern, width, hidden, A=norm | attending, R=norm | scanning, F=norm | ungated)
    return family.with_settings(heads.settings() | scan.settings() | {"attention.layer_norm_epsilon": 1e-5})


def falcon_h1(depth: int, width: int, hidden: int, heads: Heads, scan: Scan) -> Family:
    """Each layer has attention and Mamba-2 side by side."""
    layer = norms(width, "attn_norm") | {"ffn_norm": (width,)} | feed_forward(width, hidden)
    layer |= layers.attention(width, heads) | layers.mamba2(width, scan)
    return stack("falcon-h1", "R" * depth, width, hidden, R=layer).with_settings(heads.settings() | scan.settings())


def mamba2(depth: int, width: int, scan: Scan) -> Family:
    layer = norms(width, "attn_norm") | layers.mamba2(width, scan)
    return stack("mamba2", "R" * depth, width, 0, R=layer).with_settings(scan.settings() | {"attention.head_count": 0})


def mamba(depth: int, width: int, state_size: int, rank: int) -> Family:
    layer = norms(width, "attn_norm") | layers.mamba(width, state_size, rank)
    settings = {"ssm.conv_kernel": layers.CONVOLUTION, "ssm.inner_size": 2 * width, "ssm.state_size": state_size}
    settings |= {"ssm.time_step_rank": rank, "attention.head_count": 0}
    return stack("mamba", "R" * depth, width, 0, R=layer).with_settings(settings)
