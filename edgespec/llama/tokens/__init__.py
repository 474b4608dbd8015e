"""Vocabularies, and how two of them compare."""
