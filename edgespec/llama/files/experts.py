"""How much of a mixture of experts a pass reads. A token wakes only a few experts, and a wider pass wakes more."""

from edgespec.llama.files.header import Header


def size_read(model: Header, tokens: int = 1) -> float:
    """The bytes of weights that a pass reads, if each token picks its experts at random. All, for a dense model."""
    count, used = model.count("expert_count"), model.count("expert_used_count")
    if not 0 < used < count:
        return model.size
    experts = sum(tensor.size for name, tensor in model.tensors.items() if "exps." in name)
    return model.size - experts * (1 - used / count) ** tokens


def relative_size(draft: Header, target: Header) -> float:
    """What a step of the draft reads, as a share of what a step of the target does."""
    return size_read(draft) / size_read(target)
