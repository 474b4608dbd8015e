"""Between text and tokens."""

import ctypes
import functools
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import llama_cpp

from edgespec.cancellation import check_cancelled
from edgespec.chat import reasoning
from edgespec.chat.escaping import any_of
from edgespec.chat.template import ChatTemplate, Rendered
from edgespec.llama import runtime
from edgespec.sampling.dry import Breakers, find_breakers

if TYPE_CHECKING:
    from llguidance import LLTokenizer

CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
SPECIAL_TOKENS_AT_ONCE = 256
SENTINEL = "\x02"  # which no token joins to what follows it
WHITESPACE = " \t\n\v\f\r"  # what llama.cpp strips beside a token that asks for it


class Vocabulary:
    """Valid as long as the model that it came from."""

    def __init__(self, vocab: int, entries: list[bytes]) -> None:
        self._vocab = vocab
        self.entries = entries  # each token as the file spells it
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        self.bos: int = llama_cpp.llama_vocab_bos(vocab)  # -1 if there is none
        self.eos: int = llama_cpp.llama_vocab_eos(vocab)
        eot: int = llama_cpp.llama_vocab_eot(vocab)
        self.end_of_turn = eot if eot >= 0 else self.eos
        self._pieces: dict[int, bytes] = {}  # both are asked for in every round, and calls into llama.cpp are slow
        self._is_end: dict[int, bool] = {}
        self.breakers = functools.lru_cache(8)(self._find_breakers)

    @functools.cached_property
    def longest_entry(self) -> int:
        return max(map(len, self.entries))

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        tokens = (token for token in range(self.size) if self._attributes(token) & CONTROL)
        return {text: token for token in tokens if (text := self.spelling(token))}

    @functools.cached_property
    def _user_defined(self) -> dict[str, int]:
        """llama.cpp finds these in any text, before it tokenises what lies between them."""
        tokens = (t for t in range(self.size) if self._attributes(t) & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)
        return {text: token for token in tokens if (text := self.spelling(token)) and text not in self.controls}

    @functools.cached_property
    def ends(self) -> list[int]:
        return list(filter(self.is_end, range(self.size)))

    @functools.cached_property
    def suppressed(self) -> list[int]:
        """That the model's makers never let it write."""
        count, result = ctypes.c_int32(), ctypes.POINTER(llama_cpp.llama_token)
        listed = runtime.function("llama_vocab_get_suppress_tokens", result, ctypes.c_void_p, ctypes.c_void_p)
        tokens = listed(self._vocab, ctypes.byref(count))
        return [token for token in tokens[: count.value] if 0 <= token < self.size] if count.value else []

    @functools.cached_property
    def infill_marks(self) -> dict[str, int]:
        """Those of pre, suf, mid, rep and sep that it has."""
        names = "pre", "suf", "mid", "rep", "sep"
        return {n: token for n in names if (token := getattr(llama_cpp, f"llama_vocab_fim_{n}")(self._vocab)) >= 0}

    @property
    def start(self) -> list[int]:
        """What the model wants before any text."""
        return [self.bos] if llama_cpp.llama_vocab_get_add_bos(self._vocab) and self.bos >= 0 else []

    @functools.cached_property
    def special_in_grammars(self) -> dict[str, int]:
        known = self._user_defined | self.controls
        return {text: token for text, token in known.items() if self.for_grammars.is_special_token(token)}

    @functools.cached_property
    def for_grammars(self) -> "LLTokenizer":
        from llguidance.llamacpp import lltokenizer_from_vocab  # an extra

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # it calls one of llama.cpp's functions by an old name
            return lltokenizer_from_vocab(self._vocab, eos_token=sorted(self.ends, key=lambda token: token != self.eos))

    def spelling(self, token: int) -> str:
        return self.entries[token].decode(errors="replace") if token >= 0 else ""

    def template(self, source: str) -> ChatTemplate:
        bos, eos, *ends = map(self.spelling, (self.bos, self.eos, *self.ends))
        return ChatTemplate(source, bos, eos, self.controls, self._user_defined, ends)

    def controls_in(self, texts: Iterable[str]) -> dict[int, bytes]:
        """The spellings of the control tokens that these name."""
        joined = "\0".join(texts)
        return {token: text.encode() for text, token in self.controls.items() if text in joined} if joined else {}

    def is_end(self, token: int) -> bool:
        if token not in self._is_end:
            self._is_end[token] = bool(llama_cpp.llama_vocab_is_eog(self._vocab, token))
        return self._is_end[token]

    def piece(self, token: int) -> bytes:
        """What a token adds to the text: nothing for most control tokens, and maybe only part of a character."""
        if token not in self._pieces:
            visible = self.spelling(token) in reasoning.VISIBLE_TOKENS
            size = -llama_cpp.llama_token_to_piece(self._vocab, token, None, 0, 0, visible)
            buffer = ctypes.create_string_buffer(size)
            llama_cpp.llama_token_to_piece(self._vocab, token, buffer, size, 0, visible)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    def written(self, token: int) -> bytes:
        """As `piece`, but a control token is spelled out."""
        return self.entries[token] if self._attributes(token) & CONTROL else self.piece(token)

    def pieces(self) -> list[bytes]:
        """Of all tokens, much sooner than one by one."""
        buffer, to_piece = ctypes.create_string_buffer(size := 4 * self.longest_entry), llama_cpp.llama_token_to_piece
        pieces = [buffer[: to_piece(self._vocab, token, buffer, size, 0, False)] for token in range(self.size)]
        return [piece or self.piece(token) for token, piece in enumerate(pieces)]  # type: ignore[misc]

    def encode(self, prompt: Rendered) -> list[int]:
        """A whole prompt's tokens, with exactly one start token if the model or the prompt asks for one."""
        tokens = self.encode_stretch(prompt)
        return tokens if tokens[:1] == [self.bos] else self.start + tokens

    def encode_stretch(self, prompt: Rendered) -> list[int]:
        """As `encode`, but it adds no start token."""
        if prompt.parts is None:
            return self._tokenize(prompt.text, parse_controls=True)
        return self._encode_parts(prompt.parts, prompt.hidden)

    def encode_text(self, text: str, parse_controls: bool = False) -> list[int]:
        """Without a start token."""
        return self._tokenize(text, parse_controls)

    def encode_following(self, text: str) -> list[int]:
        """As the model would write it in a reply: with control tokens, and with no space put before any word."""
        parts = self._specials_in(text, self.controls | self._user_defined).split(text)
        specials = [[self._special(spelling)] for spelling in parts[1::2]]
        joined = zip(map(self._encode_further, parts[::2]), [*specials, []], strict=True)
        return [token for plain, special in joined for token in plain + special]

    def _find_breakers(self, texts: tuple[str, ...]) -> Breakers:
        pieces = self.pieces()
        for spelling, token in self.controls.items():
            pieces[token] = spelling.encode()
        return find_breakers(texts, pieces, self.encode_text)

    def _encode_further(self, text: str) -> list[int]:
        """SentencePiece puts a space before every text, so this one follows another."""
        spaced = self.encode_text(text)
        if b"".join(map(self.piece, spaced)) == text.encode():
            return spaced
        lead, tokens = self.encode_text(SENTINEL), self.encode_text(SENTINEL + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else spaced

    def _encode_plain(self, text: str, marks: Iterable[str]) -> list[int]:
        """llama.cpp would find the user-defined ones among these marks, so the text is cut inside each."""
        found = self._specials_in(text, (mark for mark in marks if mark in self._user_defined and mark[1:]))
        cuts = [0, *(match.start() + 1 for match in found.finditer(text)), len(text)]
        first, *rest = (text[start:end] for start, end in itertools.pairwise(cuts))
        return self.encode_text(first) + [token for part in rest for token in self._encode_further(part)]

    def _specials_in(self, text: str, spellings: Iterable[str]) -> re.Pattern[str]:
        return any_of([spelling for spelling in spellings if spelling in text])

    def _special(self, spelling: str) -> int:
        return self.controls[spelling] if spelling in self.controls else self._user_defined[spelling]

    def _encode_parts(self, parts: list[str], hidden: frozenset[str]) -> list[int]:
        controls = list(map(self._special, parts[1::2]))
        tokens = []
        for index, text in enumerate(parts[::2]):
            before, after = controls[index - 1 : index] if index else [], controls[index : index + 1]
            if before and self._attributes(before[0]) & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP:
                text = text.lstrip(WHITESPACE)
            if after and self._attributes(after[0]) & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP:
                text = text.rstrip(WHITESPACE)
            tokens += self._encode_plain(text, hidden) + after
        return tokens

    def _attributes(self, token: int) -> int:
        return int(llama_cpp.llama_vocab_get_attr(self._vocab, token))

    def _tokenize(self, text: str, parse_controls: bool) -> list[int]:
        return [token for part in self._cut_up(text, parse_controls) for token in self._call(part, parse_controls)]

    def _cut_up(self, text: str, parse_controls: bool) -> Iterator[str]:
        """llama.cpp takes time by the square of a text's special tokens, so it gets a few hundred of them at a time."""
        special = {}
        if len(text) > 16 * SPECIAL_TOKENS_AT_ONCE:
            special = self._user_defined | self.controls if parse_controls else self._user_defined
        present = sorted((spelling for spelling in special if spelling in text), key=len, reverse=True)
        matches, start = re.finditer("|".join(map(re.escape, present)) or r"\A(?!)", text), 0
        for match in itertools.islice(matches, SPECIAL_TOKENS_AT_ONCE, None, SPECIAL_TOKENS_AT_ONCE):
            strips = self._attributes(special[match[0]]) & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP
            yield text[start : match.start()].rstrip(WHITESPACE if strips else "")
            start = match.start()
        yield text[start:]

    def _call(self, text: str, parse_controls: bool) -> list[int]:
        check_cancelled()
        data = text.encode(errors="replace")
        count = len(data) + 16  # a guess; llama.cpp answers with the size it needs if that is more
        while True:
            tokens = (llama_cpp.llama_token * abs(count))()
            count = llama_cpp.llama_tokenize(self._vocab, data, len(data), tokens, len(tokens), False, parse_controls)
            if count >= 0:
                return list(tokens[:count])
