"""Compares the catalog's embedding models and its reranker with sentence-transformers, which must be installed.

python -m scripts.check.embeddings
"""

import pydoc_data.topics
import random
import sys

import numpy as np

import edgespec

EMBEDDERS = {
    "all-minilm:l6": "sentence-transformers/all-MiniLM-L6-v2",
    "multilingual-minilm:l12": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "e5:small": "intfloat/e5-small-v2",
}
RERANKER = "ms-marco-minilm:l6", "cross-encoder/ms-marco-MiniLM-L6-v2"
LEAST_COSINES = {"-f16": 0.999, "-q8_0": 0.99}
TIES = {"-f16": 0.02, "-q8_0": 0.1}  # two passages whose logits are closer than this may change places
TEXTS = [
    "A cat sat on the mat.",
    "",
    "Le café où j'ai déjeuné était fermé, naïve façade de Noël.",
    "Cafe\u0301 de\u0301ja\u0300 vu, with accents as characters of their own",
    "Größe, Straße, İstanbul, ΟΔΟΣ, Ångström, Łódź, Москва, ёлка",
    "Tiếng Việt có rất nhiều dấu.",
    "東京は日本の首都です。がぎぐげご、パンとコーヒー。",
    "机器学习是人工智能的一个分支，𠮷野家。",  # noqa: RUF001
    "안녕하세요, 서울은 대한민국의 수도입니다.",
    "हिन्दी भारत की एक भाषा है। தமிழ் ஒரு மொழி.",
    "ภาษาไทยไม่มีช่องว่าง น้ำ",
    "مَرْحَبًا بالعالم، שָׁלוֹם",
    "I love pizza 🍕🍕 and parties 🎉! 👨\u200d👩\u200d👧 ❤️ 👍🏽 🇫🇷 1️⃣ 🫠",
    "ﬁve ① ½ ™ … “quotes” — and \uff21\uff22\uff23",
    "  tabs\tand\r\nlines,\u00a0a no-break space, a soft\u00adhyphen and a zero\u200bwidth one  ",
    "https://example.org/a_b?c=1&d=$2 " + "0123456789abcdef" * 8,
    "This text is longer than any of the models reads. " * 80,
]
QUERIES = ["How do I catch an exception?", "what is a café's opening time in 東京? 🍕", "What does `yield` do?"]


def passages(count: int, seed: int = 0) -> list[str]:
    """From Python's manual. They have 8 to 160 words, and short ones are the more common."""
    words, rng = " ".join(pydoc_data.topics.topics.values()).split(), random.Random(seed)
    words = [word for word in words if word.strip("-=*+|~")]
    starts = (rng.randrange(len(words) - 160) for _ in range(count))
    return [" ".join(words[start : start + round(8 * 20 ** rng.random())]) for start in starts]


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def check_embedder(name: str, repository: str) -> bool:
    from sentence_transformers import SentenceTransformer

    texts, agrees = TEXTS + passages(30), True
    expected = SentenceTransformer(repository, device="cpu").encode(texts)
    for suffix, least in LEAST_COSINES.items():
        with edgespec.Embedder(name + suffix) as model:
            vectors = model.embed(texts, truncate=True)
            is_alone = all(
                np.array_equal(model.embed(t, truncate=True), v) for t, v in zip(texts, vectors, strict=True)
            )
        found = cosines(vectors, expected)
        lengths = np.abs(np.linalg.norm(vectors, axis=1) / np.linalg.norm(expected, axis=1) - 1).max()
        print(
            f"{name + suffix}: least cosine {found.min():.6f} ({texts[found.argmin()][:24]!r}), lengths within "
            f"{lengths:.2%}, {'the same' if is_alone else 'DIFFERENT'} one at a time"
        )
        agrees &= bool(found.min() >= least and lengths < 0.02 and is_alone)
    return agrees


def check_reranker(name: str, repository: str) -> bool:
    import torch
    from sentence_transformers import CrossEncoder

    reference = CrossEncoder(repository, device="cpu", activation_fn=torch.nn.Identity())
    texts, agrees = [text for text in TEXTS if text] + passages(30), True
    expected = np.array([reference.predict([(query, text) for text in texts]) for query in QUERIES])
    for suffix, tie in TIES.items():
        with edgespec.Reranker(name + suffix) as model:
            logits = np.array([model.score(query, texts, truncate=True, raw=True) for query in QUERIES])
        gaps, own_gaps = (scores[:, :, None] - scores[:, None] for scores in (expected, logits))
        swapped = gaps[(gaps > 0) & (own_gaps <= 0)]
        print(
            f"{name + suffix}: logits within {np.abs(logits - expected).max():.3f}; {len(swapped)} of "
            f"{(gaps > 0).sum():,} pairs of passages change places, at most {swapped.max(initial=0):.3f} apart"
        )
        agrees &= bool(swapped.max(initial=0) < tie)
    return agrees


if __name__ == "__main__":
    results = [*(check_embedder(*names) for names in EMBEDDERS.items()), check_reranker(*RERANKER)]
    sys.exit(0 if all(results) else "Some differ.")
