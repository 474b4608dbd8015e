"""Finds the zeros that a download leaves if it reserves the file's space, and then stops."""

import re

from edgespec.errors import EdgespecError
from edgespec.llama.header import Header, Tensor

SAMPLE = 4096  # bytes
LAST_SHARE = 0.02  # of the weights, which must all be zero
PLACES = 16  # at which that share is looked at
UNUSED = re.compile(rb"\A\Z|pad|unused|reserved|dummy", re.IGNORECASE)  # tokens whose rows may well be zeros


def check(model: Header) -> None:
    for path in {tensor.path for tensor in model.tensors.values()}:
        tensors = [tensor for tensor in model.tensors.values() if tensor.path == path]
        last, span = max(tensors, key=lambda tensor: tensor.offset), int(LAST_SHARE * sum(t.size for t in tensors))
        end = last.offset + last.size
        with path.open("rb") as file:
            for place in range(PLACES + 1):
                file.seek(max(0, end - SAMPLE - span * place // PLACES))
                if any(file.read(SAMPLE)):
                    break
            else:
                if not is_padding(model, last, span):
                    raise EdgespecError(f"{path} is damaged: its end is all zeros. Download it again.")


def is_padding(model: Header, last: Tensor, span: int) -> bool:
    if last.shape[0] != model.vocab_size or span >= last.size:
        return False
    return bool(UNUSED.search(model.tokens[-1 - span * model.vocab_size // last.size]))
