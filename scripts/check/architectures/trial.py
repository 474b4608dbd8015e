"""Measures one model file: its logits in every kind of pass, against those of passes of one token."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from edgespec.engine.loading.memory_plan import MemoryPlanner
from edgespec.llama.cache.traits import is_recurrent
from edgespec.llama.context import LlamaModel
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.files.verdicts import Verdict
from edgespec.model import Branch, Feed, Logits, Slot
from edgespec.settings import Loading

# It is longer than the tiny models' windows, and than what their indexers choose. Repeated tokens make scores tie.
TEXT: list[int] = np.random.default_rng(0).integers(4, 16, 88).tolist()
OTHER_TEXT: list[int] = np.random.default_rng(1).integers(4, 100, 400).tolist()
WRONG = 101  # a guess
CONTEXT = 2048  # enough for the layers with a window to get a small cache of their own

Rows = Iterator[tuple[int, Logits]]  # the logits after some tokens of TEXT, each with its position


class BrokenPromiseError(Exception):
    """The model says that it has the guarantee or the right logits, and it has not."""


def read_to(slot: Slot, end: int, *widths: int) -> Rows:
    for width in itertools.cycle(widths):
        if not (tokens := TEXT[(start := len(slot.tokens)) : min(start + width, end)]):
            return
        yield from enumerate(slot.feed(tokens, len(tokens)), start)


def at_any_width(model: LlamaModel) -> Rows:
    yield from read_to(model.slots[0], len(TEXT), 2, 3, 4, 5, 8, 16, 48)
    model.slots[0].truncate(0)
    yield len(TEXT) - 1, model.slots[0].feed(TEXT, 1)[0]


def after_cuts(model: LlamaModel) -> Rows:
    slot = model.slots[0]
    for end in range(40, len(TEXT), 15):
        yield from read_to(slot, end, 48)
        slot.feed([*TEXT[end : end + 2], WRONG, WRONG], 4)
        slot.truncate(end + 2)
    yield from read_to(slot, len(TEXT), 3)


def in_trees(model: LlamaModel) -> Rows:
    """The chain is wrong, and the text goes on in a branch, with wrong siblings between its tokens."""
    slot = model.slots[0]
    for end in range(40, len(TEXT) - 3, 12):
        yield from read_to(slot, end, 48)
        branches = [Branch(WRONG, 1), Branch(TEXT[end + 1], 0), Branch(WRONG, 3), Branch(TEXT[end + 2], 3)]
        feed = Feed(slot, [TEXT[end], WRONG], 2, branches)
        yield from enumerate(model.run([feed])[0][[0, 3, 5]], end)
        if model.batch_invariant:
            slot.keep_branch(feed, 5)
        else:
            slot.truncate(end + 1)
    yield from read_to(slot, len(TEXT), 3)


def beside_another(model: LlamaModel) -> Rows:
    """The other text takes the first cells and then leaves, so this one's later cells lie before its earlier ones."""
    slot, other = model.slots[:2]
    other.feed(OTHER_TEXT[:245], 0)
    for width, other_width in itertools.cycle([(5, 1), (1, 1), (4, 4), (9, 14)]):
        if (start := len(slot.tokens)) > len(TEXT) / 2:
            break
        feeds = [Feed(other, OTHER_TEXT[len(other.tokens) :][:other_width], 1)]
        yield from enumerate(model.run([*feeds, Feed(slot, TEXT[start : start + width], width)])[1], start)
    other.truncate(0)
    yield from read_to(slot, len(TEXT), 1, 7)


def from_a_copy(model: LlamaModel) -> Rows:
    """As the prefix cache saves a text, and gives it to whichever slot is free."""
    first, last = model.slots[0], model.slots[-1]
    first.feed(TEXT[:70], 0)
    if not (saved := first.save()):
        raise BrokenPromiseError("its slot cannot be saved")
    first.truncate(0)
    last.restore(saved)
    if len(last.tokens) != 70:
        raise BrokenPromiseError("its slot cannot be restored")
    yield from read_to(last, len(TEXT), 18)


TRIALS: dict[str, Callable[[LlamaModel], Rows]] = {
    "with a pass's width": at_any_width,
    "after a cut": after_cuts,
    "in a tree": in_trees,
    "after a copy is restored": from_a_copy,
    "beside another request": beside_another,
}


@contextmanager
def loaded(path: Path, kernels: str, cache_type: str, threads: int) -> Iterator[LlamaModel]:
    """As an engine would load it."""
    loading = Loading(context_size=CONTEXT, threads=threads, kernels=kernels, cache_type=cache_type, parallel=2)
    with closing(ModelFile(path)) as file:
        placement = MemoryPlanner(file, loading).plan(None, lambda _: None).target
        with closing(LlamaModel(file, placement)) as model:
            model.keep_slots_only_if_exact()
            yield model


def all_logits(model: LlamaModel, width: int) -> Logits:
    return np.array([row.copy() for _, row in read_to(model.slots[0], len(TEXT), width)])


def distance(logits: Logits, expected: Logits) -> float:
    """The median over the positions, since at some a rounding may choose another expert or cell."""
    known = np.abs(expected).max(axis=0) < np.finfo(np.float32).max  # some models hide tokens
    logits, expected = logits[:, known], expected[:, known]
    return float(np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)))


def why_not_exact(model: LlamaModel) -> str:
    if operation := model.attached.stock_operation:
        return f"llama.cpp's own kernel runs its {operation}"
    if is_recurrent(model.model) and not model.cache.can_fork:
        return "llama.cpp keeps its recurrent states"
    return "its KV cache does not tell the order of its cells" if not model.attached.kept_order else ""


def judge_bits(model: LlamaModel, expected: Logits) -> Verdict:
    """`expected` are its logits in passes of one token."""
    if not model.batch_invariant:
        return Verdict(has_guarantee=False, shares_passes=False, cause=why_not_exact(model))
    for name, trial in TRIALS.items():
        for slot in model.slots:
            slot.truncate(0)
        if trial is beside_another and len(model.slots) == 1:
            return Verdict(shares_passes=False, cause=why_not_exact(model))
        for position, row in trial(model):
            if not (np.array_equal(row, expected[position]) and model.batch_invariant):
                raise BrokenPromiseError(f"its logits change {name}, at token {position}")
    return Verdict()


def judge(path: Path, cache_type: str, threads: int, tolerance: float) -> Verdict:
    """`tolerance` is the distance from the stock kernels' logits that rounding may explain."""
    with loaded(path, "stock", cache_type, 1) as model:
        stock = all_logits(model, 44)
    with loaded(path, "auto", cache_type, threads) as model:
        expected = all_logits(model, 1)
        if not (found := distance(expected, stock)) <= tolerance:
            raise BrokenPromiseError(f"its logits are {found:.1%} away from those of the stock kernels")
        if not distance(stock[1:], stock[:-1]) > 2 * found:
            raise BrokenPromiseError("the tiny model's logits hardly depend on its text, so they show nothing")
        return judge_bits(model, expected)
