"""SmolVLM-256M on drawn pictures. Each takes seconds, so they are wide: that gives few tiles."""

import pytest
from conftest import STORE

import edgespec
from edgespec import Image, Message, Sampling
from edgespec.progress import no_progress
from edgespec.store import names
from scripts.measure import images

pytest.importorskip("transformers")  # which converts it
NAME, WIDE = "smolvlm:256m", (800, 200)


@pytest.fixture(autouse=True)
def kept_store(home, monkeypatch):
    monkeypatch.setenv("EDGESPEC_HOME", str(STORE))


def test_it_describes_pictures_and_remembers_them():
    def answer(picture, question):
        return engine.chat(
            [Message("user", question, images=(Image(picture),))], Sampling(temperature=0, max_tokens=30)
        )

    with edgespec.load(NAME, draft=None) as engine:
        assert "open" in answer(images.sign("OPEN", WIDE), "What does the sign say?").text.lower()
        assert "circle" in answer(images.disc("blue", WIDE), "What shape is this?").text.lower()
        again = answer(images.disc("blue", WIDE), "What colour is the shape?")
    assert "blue" in again.text.lower() and again.stats.batch_invariant
    assert again.stats.prompt_tokens_read < 20 < again.prompt_tokens // 10


@pytest.mark.extended
@pytest.mark.peer
def test_its_prompt_and_first_logits_are_those_of_llama_server():
    """At F16. At Q8_0, either server is as far from those logits as from the other's."""
    (model,) = names.fetch([f"{NAME}-f16"], no_progress)
    with images.server(images.OURS, model) as ours, images.server("plain-flash", model) as theirs:
        seen = images.difference([ours, theirs], images.asking(images.QUESTION, images.sign("OPEN", WIDE)))
    assert seen < 0.03
