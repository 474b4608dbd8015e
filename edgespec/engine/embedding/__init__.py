"""Embedding and reranking: texts go in, many to a pass, and a vector or a score for each comes out."""
