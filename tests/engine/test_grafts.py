"""Real text from a hybrid: SmolLM2's layers between recurrent ones, with SmolLM2 itself as the draft."""

import pytest
from helpers import AUTO, logit_error

from edgespec import Message, Speculation
from edgespec.chat.template import Rendered
from edgespec.evaluation.bench import Prompt
from scripts.check import speculation
from scripts.standins.graft import HOSTS, write_graft

TOPICS = "Describe rain.", "Begin a story about a fox."
TEXT = "The days of the week are Monday, Tuesday, Wednesday, Thursday,"


@pytest.mark.parametrize(
    ("recurrence", "way", "tokens"),
    [("delta-net", Speculation(draft_length=4), 7), pytest.param("mamba2", AUTO, 24, marks=pytest.mark.extended)],
)
def test_guesses_and_company_leave_its_text_alone(tmp_path, real, engine, kernels, recurrence, way, tokens):
    graft = write_graft(tmp_path / "graft.gguf", real("135m"), recurrence)
    loaded = engine(graft, real("135m"), always_plans=True, context_size=256)
    prompts = [Prompt(topic, "all", (Message("system", "Be brief."), Message("user", topic))) for topic in TOPICS]
    pairs = [pair for found in speculation.compare(loaded, prompts, tokens, way).values() for pair in found]
    assert all(reply.tokens == plain.tokens and reply.stats.batch_invariant for reply, plain in pairs)
    assert 0 < sum(reply.stats.accepted for reply, _ in pairs) < sum(reply.stats.drafted for reply, _ in pairs)


@pytest.mark.extended
@pytest.mark.parametrize("recurrence", HOSTS)
def test_it_is_its_donor_but_for_its_states(tmp_path, real, load, kernels, recurrence):
    donor = load(real("135m"), kernels)
    muted, graft = (load(write_graft(tmp_path / f"{n}.gguf", real("135m"), recurrence, n), kernels) for n in (0, 1))
    text = donor.model.vocabulary.encode(Rendered(TEXT, None))

    def last_logits(slot, state=None):
        slot.truncate(0)
        slot.feed(text[:-4], 0)
        if state:
            slot.model.states.load(slot.number, len(slot.tokens), state)
        logits = slot.feed(text[-4:], 4)
        return logits - logits.mean(axis=1, keepdims=True)

    expected, own = last_logits(donor), last_logits(graft)
    assert logit_error(last_logits(muted), expected) < 0.05
    assert donor.model.vocabulary.piece(int(own[-1].argmax())) == b" Friday"
    graft.feed(others := list(range(1000, 1040)), 0)
    spoiled = graft.model.states.copy(graft.number, len(text) + len(others))
    assert logit_error(last_logits(graft, spoiled), own) > 0.05
