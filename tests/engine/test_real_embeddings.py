"""Two small real models against Transformers. scripts/check/embeddings.py compares more, with sentence-transformers."""

import numpy as np
import pytest
from conftest import STORE

from edgespec import Embedder, Reranker
from scripts.check.embeddings import EMBEDDERS, QUERIES, RERANKER, TEXTS, cosines

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def kept_store(home, monkeypatch):
    monkeypatch.setenv("EDGESPEC_HOME", str(STORE))


@torch.no_grad()
def test_tokens_and_vectors_are_the_references():
    repository = EMBEDDERS["all-minilm:l6"]
    tokenizer, reference = (
        kind.from_pretrained(repository) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    inputs = (tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in TEXTS)
    expected = np.array([reference(**given).last_hidden_state[0].mean(0).numpy() for given in inputs])
    with Embedder("all-minilm:l6-f16") as model:
        assert list(map(model.encode, TEXTS)) == tokenizer(TEXTS).input_ids
        vectors = model.embed(TEXTS, truncate=True)
    assert cosines(vectors, expected).min() > 0.999 and np.allclose(np.linalg.norm(vectors, axis=1), 1)


@torch.no_grad()
def test_scores_are_the_references():
    name, repository = RERANKER
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(repository)
    documents = [*filter(None, TEXTS), "Put the call in a try block, and name the exception after except."]
    inputs = (tokenizer(QUERIES[0], document, truncation=True, return_tensors="pt") for document in documents)
    expected = [reference(**given).logits.item() for given in inputs]
    with Reranker(f"{name}-f16") as model:
        assert model.score(QUERIES[0], documents, truncate=True, raw=True) == pytest.approx(expected, abs=0.05)
