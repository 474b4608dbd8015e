"""Rough estimates of the disk and the memory that training takes, so that a refusal comes before the work."""

from pathlib import Path

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.machine import disk, memory
from edgespec.training.fit import BATCH_TOKENS
from edgespec.training.material import bytes_per_token

STORED_PER_SCORED = 1.5  # tokens: prompts are kept too
FLOAT = 4  # bytes
LESS_MEMORY = "Train for a smaller model, or on a larger machine: the file then runs anywhere."


def learned_weights(target: Header) -> int:
    """A head has some 16 for each square of the width, and a distilled draft fewer."""
    return 16 * target.count("embedding_length") ** 2


def check_corpus(target: Header, folder: Path, tokens: int, with_checkpoints: bool) -> None:
    checkpoints = 2 * 3 * FLOAT * learned_weights(target)  # the old and the new, each with the optimiser's two moments
    needed = tokens * STORED_PER_SCORED * bytes_per_token(target) + checkpoints * with_checkpoints
    disk.check_room("Training", needed, folder, "lower --tokens, or give --work on another disk")


def check_student(target: Header, draft: Header | None, output: Path) -> None:
    disk.check_room("The draft", draft.size if draft else target.size / 3, output.parent)
    # A draft's weights are held as they are and as tuned, with gradients; a head's also with the two moments.
    weights = 3 * draft.parameters if draft else 4 * learned_weights(target)
    for_vocabulary = 2 * (draft or target).count("embedding_length") + 3 * BATCH_TOKENS["cpu"]  # rows, and logits
    if (needed := FLOAT * (weights + target.vocab_size * for_vocabulary)) > (available := memory.available()):
        sizes = f"about {memory.in_words(needed)} of memory, and {memory.in_words(available)} is available"
        raise EdgespecError(f"Fitting needs {sizes}. {LESS_MEMORY}")
