"""A vocabulary as bytes: quick answers about short pieces of text, which may begin or end inside a character."""

import bisect
import functools
import re

from edgespec.llama.tokens.vocabulary import Vocabulary

REMEMBERED = 16_384  # answers of each kind
# SentencePiece puts a space before a text. So the text is tokenised after one of these, which join with nothing.
ANCHORS = (b"\x01", b"\x02", b"\x1f", b"\n")
BROKEN = re.compile("([\udc80-\udcff]+)")  # bytes that are not part of a whole character


class TokenTable:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.pieces = vocabulary, vocabulary.pieces()
        self._ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        for token, piece in enumerate(self.pieces):
            if len(piece) == 1 and not vocabulary.entries[token].startswith(b"<0x"):
                self._ids[piece] = token  # the token of a single byte is only the fallback for its character
        self._sorted, self._longest = sorted(self._ids), max(map(len, self._ids), default=0)
        self._anchor = next((anchor for anchor in ANCHORS if anchor in self._ids), b"")
        self._lacking = {byte for byte in range(256) if bytes([byte]) not in self._ids}
        self.followers = functools.lru_cache(REMEMBERED)(self._followers)
        self._encode_short = functools.lru_cache(REMEMBERED)(self._encode)

    def encode(self, data: bytes) -> tuple[int, ...]:
        """As in the middle of a text, and with no control token. What the vocabulary cannot spell is left out."""
        if data in self._ids:
            return (self._ids[data],)
        return self._encode_short(data) if len(data) <= self._longest else self._encode(data)

    def encode_open(self, data: bytes) -> tuple[int, ...]:
        """For a text that will go on. Where white space is cut depends on what follows it, which is mostly a word."""
        if len(data) > 1 and data[-1] in b"\n\t" and (tokens := self.encode(data + b"x")):
            if self.pieces[tokens[-1]] == b"x":
                return tokens[:-1]
            return tokens[:-1] + self.encode(self.pieces[tokens[-1]][:-1])
        return self.encode(data)

    def spellable(self, text: str) -> str:
        """Without the characters that it has no tokens for. llama.cpp's SentencePiece would abort on those."""
        unknown = (sign for sign in set(text) if not self._lacking.isdisjoint(sign.encode()))
        return text.translate({ord(sign): None for sign in unknown if sign.encode() not in self._ids})

    def splits(self, token: int, data: bytes) -> bool:
        """Whether the tokenizer would end this token where it does, if `data` came next."""
        piece = self.pieces[token]
        if not piece or data[0] not in self.followers(piece):
            return True
        return self.encode_open(piece + data)[:1] == (self._ids[piece],)

    def longest_prefix(self, data: bytes) -> int | None:
        ends = range(min(len(data), self._longest), 0, -1)
        return next((self._ids[data[:end]] for end in ends if data[:end] in self._ids), None)

    def _followers(self, data: bytes) -> bytes:
        """The bytes that come after `data` in the tokens that begin with it."""
        found, index = bytearray(), bisect.bisect_right(self._sorted, data)
        while index < len(self._sorted) and self._sorted[index].startswith(data):
            found.append(byte := self._sorted[index][len(data)])
            if byte == 255:
                break
            index = bisect.bisect_left(self._sorted, data + bytes([byte + 1]), index)
        return bytes(found)

    def _encode(self, data: bytes) -> tuple[int, ...]:
        tokens: list[int] = []
        for index, part in enumerate(BROKEN.split(data.decode(errors="surrogateescape"))):
            raw = part.encode(errors="surrogateescape")
            is_usual = raw and index % 2 == 0 and self._lacking.isdisjoint(raw)
            tokens += (is_usual and self._by_tokenizer(raw)) or self._by_longest_match(raw)
        return tuple(tokens)

    def _by_tokenizer(self, data: bytes) -> list[int] | None:
        """None if its tokens do not spell the text, as when it is normalised."""
        tokens, length = self.vocabulary.encode_text((self._anchor + data).decode()), 0
        for first in reversed(range(len(tokens))):
            if (length := length + len(self.pieces[tokens[first]])) >= len(data):
                return tokens[first:] if b"".join(self.pieces[token] for token in tokens[first:]) == data else None
        return None

    def _by_longest_match(self, data: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(data):
            if (token := self.longest_prefix(data[start : start + self._longest])) is None:
                start += 1
            else:
                tokens.append(token)
                start += len(self.pieces[token])
        return tokens
