"""Models with recurrent layers on our kernels: the logits after a text are the same bits, however it got there."""

import functools
from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from helpers import AUTO, EIGHT, PLAIN, ask, logit_error
from tiny_hybrids import HYBRIDS
from tiny_models import TOKENS, with_every_expert, write_model

from edgespec.llama.context import LlamaModel
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.placement import Placement
from edgespec.model import MAX_OUTPUTS, Branch, Feed

TEXT = np.random.default_rng(0).integers(5, len(TOKENS), 520).tolist()
SLOTS = 4


class Witness:
    """Runs passes, and keeps each row of logits with the text that it should follow from."""

    def __init__(self, model):
        self.model, self.slots, self.rows = model, model.slots, []
        for slot in self.slots:
            slot.truncate(0)

    def run(self, *feeds):
        for feed, logits in zip(feeds, self.model.run(feeds), strict=True):
            whole = tuple(feed.slot.tokens)
            texts = [whole[: len(whole) - lacking] for lacking in reversed(range(feed.outputs))]
            for token, parent in feed.branches:
                texts.append((*texts[parent], token))
            self.rows += zip(texts, logits.copy(), strict=True)
        assert self.model.batch_invariant

    def feed(self, slot, tokens, outputs=None, branches=()):
        self.run(feed := Feed(slot, tokens, min(len(tokens), MAX_OUTPUTS) if outputs is None else outputs, branches))
        return feed


class Reference:
    """Reads each text from its start, a token at a time, in a context of its own."""

    def __init__(self, model):
        self._slot, self._rows = model.slots[0], {}

    def after(self, text):
        if text not in self._rows:
            if tuple(self._slot.tokens) != text[: len(self._slot.tokens)]:
                self._slot.truncate(0)
            for token in text[len(self._slot.tokens) :]:
                row = self._slot.feed([token], 1)[0].copy()
                self._rows[tuple(self._slot.tokens)] = row
        return self._rows[text]

    def confirm(self, witness):
        assert witness.rows
        for text, logits in sorted(witness.rows, key=lambda row: row[0]):
            assert np.isfinite(logits).all()
            assert logits.tobytes() == self.after(text).tobytes(), f"the logits differ after {text}"


def opened(path, kernels, threads=1, **options):
    with closing(ModelFile(path)) as file:
        return closing(LlamaModel(file, Placement(1024, threads, kernels, **options)))


@pytest.fixture(scope="module", params=HYBRIDS)
def path(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("hybrid") / f"{request.param}.gguf", request.param)


@pytest.fixture(scope="module")
def reference(path, kernels):
    with opened(path, kernels) as model:
        yield Reference(model)


@pytest.fixture(scope="module")
def model(path, kernels):
    with opened(path, kernels, slots=SLOTS, chunk=512) as model:
        assert len(model.slots) == SLOTS
        yield model


@pytest.fixture
def witness(model):
    return Witness(model)


def read(witness, widths, outputs=None):
    """TEXT from its start, in passes of these widths."""
    (slot := witness.slots[0]).truncate(0)
    for width in widths:
        witness.feed(slot, TEXT[len(slot.tokens) :][:width], outputs)


def test_any_width(witness, reference):
    for outputs in (None, 1):  # the tokens that have logits are logged, and the others go straight into the state
        for widths in (range(1, 17), (64, 64, 1), (512, 1, 7)):
            read(witness, widths, outputs)
    reference.confirm(witness)


def test_any_number_of_threads(path, kernels, reference):
    with opened(path, kernels, threads=3) as model:
        read(witness := Witness(model), (1, 48, 5))
        witness.feed(model.slots[0], TEXT[54:56], 2, [Branch(TEXT[55], 0), Branch(TEXT[56], 2)])
    reference.confirm(witness)


def test_trees_and_kept_branches(witness, reference):
    """Rows 0 to 2 are the chain's. The branches leave it at each of them, and fork again."""
    slot, branches = witness.slots[0], list(map(Branch, TEXT[100:], (0, 0, 1, 2, 3, 3, 7, 5)))
    for row in range(3, 3 + len(branches)):
        read(witness, [2])
        slot.keep_branch(witness.feed(slot, TEXT[2:6], 3, branches), row)
        witness.feed(slot, TEXT[6:8], 2, [Branch(9, 0)])
    reference.confirm(witness)


def roll_back_by_each_count(witness, truncate):
    slot = witness.slots[0]
    read(witness, [3])
    for kept in range(7):
        start = len(slot.tokens)
        witness.run(Feed(slot, [*TEXT[start:][:kept], *TEXT[200:][: 6 - kept]], 6))
        truncate(slot, start + kept)
        assert slot.tokens == TEXT[: start + kept]
    witness.feed(slot, TEXT[len(slot.tokens) :][:30])


def test_any_rollback(witness, reference):
    roll_back_by_each_count(witness, lambda slot, length: slot.truncate(length))
    reference.confirm(witness)


def test_that_fails_when_a_rejected_token_is_left_in_the_state(witness, reference):
    def truncate(slot, length):
        states = witness.model.states
        spoiled = states.copy(slot.number, length + (len(slot.tokens) == length + 1))
        slot.truncate(length)
        assert states.load(slot.number, length, spoiled)

    roll_back_by_each_count(witness, truncate)
    with pytest.raises(AssertionError, match="the logits differ"):
        reference.confirm(witness)
    text, last = witness.rows[-1]  # 36 tokens later, it is still far more than rounding
    assert np.abs(last - reference.after(text)).max() > 0.01


def test_beside_other_requests_of_unequal_widths(witness, reference):
    texts, tree = [TEXT[start:] for start in (0, 300, 0, 400)], [Branch(7, 0), Branch(8, 0), Branch(9, 1)]
    for widths in ((40, 1, 3, 0), (1, 5, 17, 2), (0, 1, 1, 1), (4, 0, 2, 3)):
        parts = [(s, text[len(s.tokens) :][:n]) for s, text, n in zip(witness.slots, texts, widths, strict=True) if n]
        feeds = [Feed(slot, part, min(len(part), 3), tree if slot.number == 1 else ()) for slot, part in parts]
        witness.run(*feeds[:: -1 if widths[0] == 1 else 1])
    reference.confirm(witness)


def test_after_a_restored_checkpoint(witness, reference):
    sharer, restorer, slot = witness.slots[:3]
    witness.feed(slot, TEXT[:10], 3)  # its last three tokens are still in the log
    slot.add_checkpoint(10)
    for start in (100, 200):
        witness.feed(slot, TEXT[start:][:6], 1)
    sharer.share(slot, slot.reach(12))
    restorer.restore(slot.save(slot.checkpoints))
    assert restorer.tokens == slot.tokens
    witness.feed(restorer, [9])
    for one in (slot, restorer):
        one.truncate(12)
    assert slot.tokens == sharer.tokens == restorer.tokens == TEXT[:10]
    witness.run(*(Feed(one, TEXT[10:14], 4) for one in (slot, sharer, restorer)))
    reference.confirm(witness)


def random_feed(rng, slot, rows):
    """With at most so many rows of logits."""
    tokens = rng.integers(5, len(TOKENS), rng.choice([1, 1, 2, 3, 5, 9])).tolist()
    outputs = int(rng.integers(len(tokens) + 1))
    count = rng.integers(min(4, rows - outputs) + 1) if outputs and rng.random() < 0.5 else 0
    branches = [Branch(int(rng.integers(5, len(TOKENS))), int(rng.integers(outputs + made))) for made in range(count)]
    committed = max(0, len(slot.tokens) - int(rng.integers(3))) if rng.random() < 0.2 else None
    return Feed(slot, tokens, outputs, branches, committed)


def run_at_random(witness, rng, steps):
    """Each step is a pass of some slots, each then keeping a part of it, and one other operation."""
    saved = []
    for _ in range(steps):
        slots = [witness.slots[number] for number in rng.permutation(SLOTS)]
        feeds = [random_feed(rng, slot, MAX_OUTPUTS // SLOTS) for slot in slots[: rng.integers(1, SLOTS + 1)]]
        witness.run(*feeds)
        for feed in feeds:
            if (row := int(rng.integers(-1, feed.outputs + len(feed.branches)))) >= feed.outputs:
                feed.slot.keep_branch(feed, row)
            else:
                feed.slot.truncate(length := len(feed.slot.tokens) - (feed.outputs - 1 - row))
                assert len(feed.slot.tokens) == length

        slot, other = (witness.slots[number] for number in rng.permutation(SLOTS)[:2])
        text = slot.tokens.copy()
        length = slot.reach(wanted := int(rng.integers(len(text) + 1)))
        match rng.choice(["cut", "checkpoint", "checkpoint", "share", "save", "restore"]):
            case "cut":
                slot.truncate(wanted)
                assert slot.tokens == text[:length]
            case "checkpoint":
                slot.add_checkpoint(max(0, len(text) - int(rng.integers(2))))
            case "share" if length:
                other.share(slot, length)
                assert other.tokens == text[:length]
            case "save" if text:
                saved.append(slot.save(slot.checkpoints))
            case "restore" if saved:
                slot.restore(copy := saved[rng.integers(len(saved))])
                assert slot.tokens == copy.tokens
        for slot in slots:
            if len(slot.tokens) > 24:  # the reference reads each text from its start
                slot.truncate(12)


@pytest.mark.parametrize("steps", [14, pytest.param(100, marks=pytest.mark.extended)])
def test_any_sequence_of_operations(path, witness, reference, steps):
    run_at_random(witness, np.random.default_rng([steps, *path.stem.encode()]), steps)
    reference.confirm(witness)


def test_the_memory_for_states_does_not_grow_with_the_guesses(witness):
    def after(guesses):
        read(witness, (4, 1 + guesses))
        return witness.model.states.memory

    assert after(1) == after(32)


def logits_of(slot):
    return np.concatenate([slot.feed(TEXT[start : start + 7], 7).copy() for start in range(0, 70, 7)])


@pytest.mark.parametrize(("kind", "allowed"), [(Kind.F32, 0.002), (Kind.Q4_0, 0.1)], ids=["f32", "q4_0"])
@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_they_agree_with_the_stock_kernels_as_a_dense_model_does(tiny, load, kernels, family, kind, allowed):
    """With F32 weights no activation is rounded, so even a small fault in a recurrence would show."""
    path = tiny(family if kind == Kind.F32 else with_every_expert(family), kind=kind)
    ours, stock = (load(path, choice, threads=1) for choice in (kernels, None))
    expected = logits_of(stock)
    assert logit_error(logits_of(ours), expected) < allowed
    assert (ours.model.batch_invariant, stock.model.batch_invariant) == (True, False)


@pytest.mark.parametrize(
    ("target", "draft"), [("qwen3.5", "qwen3.5"), ("granite4-h", "granite4-h"), ("mamba", "mamba"), ("llama", "lfm2")]
)
def test_a_hybrid_as_a_draft(tiny, engine, kernels, monkeypatch, target, draft):
    """One of the target's own family is the target with other rounding, and is right often but not always."""
    loaded = engine(tiny(target), tiny(draft, kind=Kind.Q4_0), threads=1, always_plans=True)
    positions, run = [], loaded.models.draft.run

    def watched_run(feeds):
        positions.extend(len(feed.slot.tokens) + index for feed in feeds for index in range(len(feed.tokens)))
        return run(feeds)

    monkeypatch.setattr(loaded.models.draft, "run", watched_run)
    reply_of = functools.partial(ask, loaded, TEXT[:100], max_tokens=24, ignore_eos=True, seed=1)
    for temperature, speculation in ((0, EIGHT), (0.3, AUTO)):
        plain = reply_of(PLAIN, temperature)
        loaded.forget()
        positions.clear()
        reply = reply_of(speculation, temperature)
        assert reply.tokens == plain.tokens and reply.stats.batch_invariant
        assert positions.count(99) <= 1, "the draft read its prompt again"
        if speculation is EIGHT:
            assert reply.stats.accepted < reply.stats.drafted and (reply.stats.accepted or target != draft)
