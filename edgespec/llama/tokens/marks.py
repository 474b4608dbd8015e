"""The control tokens that an embedding model wants around a text, and that a reranker wants between two."""

from typing import NamedTuple

import llama_cpp

from edgespec.llama.files.header import Header


class Marks(NamedTuple):
    start: list[int]
    between: list[int]
    end: list[int]


def marks_of(file: Header, vocab: int) -> Marks:
    def mark(name: str, is_wanted: bool = False) -> list[int]:
        token = getattr(llama_cpp, f"llama_vocab_{name}")(vocab)
        return [token] if token >= 0 and (is_wanted or getattr(llama_cpp, f"llama_vocab_get_add_{name}")(vocab)) else []

    if is_wordpiece(file):
        return Marks(mark("bos", True), mark("sep", True), mark("sep", True))
    # RoBERTa ends the first text and then parts the two. ModernBERT's files say the same, but it has one mark there.
    between = mark("eos") + mark("sep")
    return Marks(mark("bos"), between[:1] if file.architecture == "modern-bert" else between, mark("eos"))


def is_wordpiece(file: Header) -> bool:
    return file.metadata("tokenizer.ggml.model") == "bert"
