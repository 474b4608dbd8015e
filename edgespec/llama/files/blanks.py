"""Finds the zeros that a download leaves if it reserves the file's space, and then stops."""

import re
from typing import BinaryIO

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header, Tensor

SAMPLE = 4096  # bytes
LAST_SHARE = 0.02  # of the weights, which must all be zero
PLACES = 16  # at which that share is looked at
NORM = ".attn_norm.weight"
UNUSED = re.compile(rb"\A\Z|pad|unused|reserved|dummy", re.IGNORECASE)  # tokens whose rows may well be zeros


def check(model: Header) -> None:
    for path in {tensor.path for tensor in model.tensors.values()}:
        tensors = {name: tensor for name, tensor in model.tensors.items() if tensor.path == path}
        with path.open("rb") as file:
            if ends_in_zeros(file, model, list(tensors.values())):
                raise EdgespecError(f"{path} is damaged: its end is all zeros. Download it again.")
            # A download in several pieces at once leaves holes. No layer works with zeros in and around its norm.
            for name, tensor in tensors.items():
                if name.endswith(NORM) and is_blank(file, tensor.offset - SAMPLE, tensor.size + 2 * SAMPLE):
                    raise EdgespecError(f"{path} is damaged: all is zeros around {name}. Download it again.")


def is_blank(file: BinaryIO, start: int, size: int) -> bool:
    file.seek(max(0, start))
    return not any(file.read(size))


def ends_in_zeros(file: BinaryIO, model: Header, tensors: list[Tensor]) -> bool:
    last, span = max(tensors, key=lambda tensor: tensor.offset), int(LAST_SHARE * sum(t.size for t in tensors))
    starts = (last.offset + last.size - SAMPLE - span * place // PLACES for place in range(PLACES + 1))
    return all(is_blank(file, start, SAMPLE) for start in starts) and not is_padding(model, last, span)


def is_padding(model: Header, last: Tensor, span: int) -> bool:
    if last.shape[0] != model.vocab_size or span >= last.size:
        return False
    return bool(UNUSED.search(model.tokens[-1 - span * model.vocab_size // last.size]))
