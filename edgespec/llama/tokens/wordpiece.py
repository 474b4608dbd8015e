"""BERT's tokenizer, as the models were trained with it.

llama.cpp's differs. It keeps only the first letter of each Korean syllable, drops the vowel signs of Indic scripts, and
spells out a word that is too long to have been spelt in training.
"""

import functools
import string
import unicodedata

from edgespec.llama.files.header import Header

WORD_START = "▁"  # in a GGUF file, the pieces without it continue a word
LONGEST_WORD = 100  # characters. A longer one is unknown
USUAL_UNKNOWN = 100
CACHED_WORDS = 1 << 15
CACHED_CODES = 0x20000
IDEOGRAPHS = (  # each of which is a word
    *((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2A6DF)),
    *((0x2A700, 0x2B81F), (0x2B920, 0x2CEAF), (0x2F800, 0x2FA1F)),
)


class Folding(dict[int, str]):
    """A table for str.translate: each character as the vocabulary has it, and between spaces if it is a word."""

    def __init__(self, lowers: bool, strips_accents: bool) -> None:
        self._lowers, self._strips_accents = lowers, strips_accents

    def __missing__(self, code: int) -> str:
        folded = self._fold(chr(code))
        if code < CACHED_CODES:
            self[code] = folded
        return folded

    def _fold(self, character: str) -> str:
        category = unicodedata.category(character)
        if character in "\t\n\r" or category.startswith("Z"):
            return " "
        if category in ("Cc", "Cf", "Co", "Cs") or character == "\ufffd":
            return ""
        text = character
        if self._strips_accents:
            text = "".join(part for part in unicodedata.normalize("NFD", text) if unicodedata.category(part) != "Mn")
        text = text.lower() if self._lowers else text
        if any(low <= ord(character) <= high for low, high in IDEOGRAPHS):
            return f" {text} "
        return "".join(f" {part} " if is_punctuation(part) else part for part in text)


def is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


class WordPiece:
    def __init__(self, file: Header) -> None:
        lowers = file.metadata("tokenizer.ggml.normalizer.lowercase") or "true"
        strips_accents = file.metadata("tokenizer.ggml.normalizer.strip_accents") or lowers
        self._folding = Folding(lowers == "true", strips_accents == "true")
        self._unknown = int(file.metadata("tokenizer.ggml.unknown_token_id") or USUAL_UNKNOWN)
        entries = [(entry.decode(errors="replace"), token) for token, entry in enumerate(file.tokens)]
        self._first = {text[1:]: token for text, token in entries if text.startswith(WORD_START)}
        self._further = {text: token for text, token in entries if not text.startswith(WORD_START)}
        self._pieces = functools.lru_cache(CACHED_WORDS)(self._split)

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for word in text.translate(self._folding).split():
            tokens += self._pieces(word) if len(word) <= LONGEST_WORD else (self._unknown,)
        return tokens

    def _split(self, word: str) -> tuple[int, ...]:
        """Into the longest pieces, from the left."""
        tokens, known = [], self._first
        while word:
            if not (size := next((size for size in range(len(word), 0, -1) if word[:size] in known), 0)):
                return (self._unknown,)
            tokens.append(known[word[:size]])
            word, known = word[size:], self._further
        return tuple(tokens)
