"""The names and shapes of the tensors in each part of a layer, as llama.cpp's loader wants them."""

from typing import NamedTuple

Shapes = dict[str, tuple[int, ...]]
CONVOLUTION = 4  # the tokens that the convolution of a delta net or a Mamba layer spans


class Heads(NamedTuple):
    count: int
    kv_count: int
    size: int

    def settings(self) -> dict[str, object]:
        counts = {"attention.head_count": self.count, "attention.head_count_kv": self.kv_count}
        return counts | {"attention.key_length": self.size, "attention.value_length": self.size}


class Scan(NamedTuple):
    """The sizes of a delta net or of Mamba-2. The heads of a group share their keys and queries."""

    heads: int
    groups: int
    head_size: int
    state_size: int  # of a key

    @property
    def inner(self) -> int:
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        """That are convolved: queries, keys and values."""
        return self.inner + 2 * self.groups * self.state_size

    def settings(self) -> dict[str, object]:
        sizes = {"ssm.conv_kernel": CONVOLUTION, "ssm.inner_size": self.inner, "ssm.state_size": self.state_size}
        return sizes | {"ssm.time_step_rank": self.heads, "ssm.group_count": self.groups}


def norms(size: int, *names: str) -> Shapes:
    return {f"{name}.weight": (size,) for name in names}


def without(layer: dict, *names: str) -> dict:
    return {name: shape for name, shape in layer.items() if name not in names}


def attention(width: int, heads: Heads) -> Shapes:
    return {
        "attn_q.weight": (heads.count * heads.size, width),
        "attn_k.weight": (heads.kv_count * heads.size, width),
        "attn_v.weight": (heads.kv_count * heads.size, width),
        "attn_output.weight": (width, heads.count * heads.size),
    }


def normed_attention(width: int, heads: Heads) -> Shapes:
    return attention(width, heads) | norms(heads.size, "attn_q_norm", "attn_k_norm")


def gated_attention(width: int, heads: Heads) -> Shapes:
    """Each head's query is followed by a gate for its output."""
    return normed_attention(width, heads) | {"attn_q.weight": (2 * heads.count * heads.size, width)}


def feed_forward(width: int, hidden: int) -> Shapes:
    return {"ffn_gate.weight": (hidden, width), "ffn_up.weight": (hidden, width), "ffn_down.weight": (width, hidden)}


def experts(count: int, width: int, hidden: int) -> Shapes:
    stacked = {name.replace(".", "_exps."): (count, *shape) for name, shape in feed_forward(width, hidden).items()}
    return {"ffn_gate_inp.weight": (count, width)} | stacked


def shared_expert(width: int, hidden: int) -> Shapes:
    matrices = {name.replace(".", "_shexp."): shape for name, shape in feed_forward(width, hidden).items()}
    return {"ffn_gate_inp_shexp.weight": (width,)} | matrices


def routing(count: int, used: int, hidden: int) -> dict[str, object]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": hidden}


def mtp(width: int) -> Shapes:
    """What a layer for multi-token prediction has beyond an ordinary one."""
    own_norms = norms(width, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    return {"nextn.eh_proj.weight": (width, 2 * width)} | own_norms


def short_convolution(width: int, span: int) -> Shapes:
    return {
        "shortconv.conv.weight": (width, span),
        "shortconv.in_proj.weight": (3 * width, width),
        "shortconv.out_proj.weight": (width, width),
    }


def delta_net(width: int, scan: Scan) -> Shapes:
    return {
        "attn_qkv.weight": (scan.channels, width),
        "attn_gate.weight": (scan.inner, width),
        "ssm_out.weight": (width, scan.inner),
        "ssm_conv1d.weight": (scan.channels, CONVOLUTION),
        "ssm_dt.bias": (scan.heads,),
        "ssm_a": (scan.heads,),
        "ssm_norm.weight": (scan.head_size,),
        "ssm_beta.weight": (scan.heads, width),
        "ssm_alpha.weight": (scan.heads, width),
    }


def mamba(width: int, state_size: int, rank: int) -> Shapes:
    inner = 2 * width
    return {
        "ssm_in.weight": (2 * inner, width),
        "ssm_out.weight": (width, inner),
        "ssm_conv1d.weight": (inner, CONVOLUTION),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (rank + 2 * state_size, inner),
        "ssm_dt.weight": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, state_size),
        "ssm_d": (inner,),
    }


def mamba2(width: int, scan: Scan) -> Shapes:
    return {
        "ssm_in.weight": (scan.inner + scan.channels + scan.heads, width),
        "ssm_out.weight": (width, scan.inner),
        "ssm_conv1d.weight": (scan.channels, CONVOLUTION),
        "ssm_conv1d.bias": (scan.channels,),
        "ssm_dt.bias": (scan.heads,),
        "ssm_a": (scan.heads, 1),
        "ssm_d": (scan.heads, 1),
        "ssm_norm.weight": (scan.groups, scan.inner // scan.groups),
    }
