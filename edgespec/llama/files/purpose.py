"""What a model's file is for, as far as its header tells: generating text, embedding it, or reranking it."""

from typing import Literal

from edgespec.errors import EdgespecError
from edgespec.llama.files.header import Header
from edgespec.llama.heads import head_formats

Purpose = Literal["generation", "embedding", "reranking"]
POOLINGS = {1: "mean", 2: "cls", 3: "last"}  # by llama.cpp's numbers
RANK = 4
IN_WORDS = {"generation": "a model that generates text", "embedding": "an embedding model", "reranking": "a reranker"}


def purpose_of(file: Header) -> Purpose:
    """Many published rerankers name no pooling, and are known by their classifier. A causal model may have one too."""
    if head_formats.is_head(file):  # one that drafts a block attends both ways too
        return "generation"
    if (pooling := file.count("pooling_type")) in POOLINGS:
        return "embedding"
    if not pooling and file.setting("attention.causal") != "false":
        return "generation"
    has_classifier = "cls.weight" in file.tensors or "cls.output.weight" in file.tensors
    return "reranking" if pooling == RANK or has_classifier else "embedding"


def check_generates(file: Header) -> None:
    if (purpose := purpose_of(file)) != "generation":
        ways = "`edgespec embed`, `edgespec serve` or edgespec.Embedder"
        raise EdgespecError(
            f"{file.path} is {IN_WORDS[purpose]} ({file.architecture}), and writes no text. Choose a chat model, or "
            f"use this one with {ways if purpose == 'embedding' else '`edgespec serve` or edgespec.Reranker'}."
        )
