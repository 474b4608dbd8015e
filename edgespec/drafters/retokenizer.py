"""Keeps a growing text in a draft's own tokens. Only its last word is ever tokenised again."""

import re

from edgespec.llama.tokens.token_table import TokenTable

# Where tokenizers begin a new token whatever follows: at a space after a word, and at punctuation after a letter.
BOUNDARY = re.compile(rb"(?<=\S)(?= )|(?<=[A-Za-z])(?=[.,;:!?()\n])")
FEW_WORDS = 16  # are looked up one by one. More go to the tokenizer in one call
LONGEST_TAIL = 40  # bytes, for scripts without spaces
OPEN_TOKENS = 4  # of such a tail, that may still change


class Retokenizer:
    def __init__(self, table: TokenTable, prompt: list[int]) -> None:
        self._table = table
        self.settled = prompt  # tokens that no further text can change
        self._tail = b""

    def extend(self, data: bytes) -> None:
        tokens, self._tail = self._split(self._tail + data)
        self.settled += tokens

    def rest(self, data: bytes) -> list[int]:
        """The tokens after the settled ones, if the text went on with `data`."""
        tokens, tail = self._split(self._tail + data)
        return [*tokens, *self._table.encode_open(tail)]

    def _split(self, data: bytes) -> tuple[list[int], bytes]:
        *words, tail = BOUNDARY.split(data)
        words = words if len(words) <= FEW_WORDS else [b"".join(words)]
        tokens = [token for word in words for token in self._table.encode(word)]
        if len(tail) > LONGEST_TAIL:
            last = self._table.encode(tail)
            tokens += last[:-OPEN_TOKENS]
            tail = b"".join(self._table.pieces[token] for token in last[-OPEN_TOKENS:])
        return tokens, tail
