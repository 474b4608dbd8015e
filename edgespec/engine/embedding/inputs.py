"""From a text, or a query and a document, to the tokens that the model reads. A text never yields a control token."""

import bisect
import numbers
import re
from collections.abc import Callable, Sequence

import numpy as np

from edgespec.cancellation import check_cancelled
from edgespec.chat.escaping import any_of
from edgespec.errors import PromptTooLongError, SettingsError
from edgespec.llama.encoder import Encoded, Encoder
from edgespec.llama.files.header import Header

CHARACTERS_OF_A_TOKEN = 8  # more than most texts have
UNSETTLED = 128  # tokens at the end of a part of a text, which the rest of it may change
PLACES = re.compile(r"\{(query|document)\}")  # in a reranker's template


class Inputs:
    """Its errors call an input by the `name` that they are given."""

    def __init__(self, file: Header, encoder: Encoder, limit: int) -> None:
        self._tokenize, self._marks, self._vocabulary = encoder.tokenize, encoder.marks, encoder.vocabulary
        self._limit, self._most = limit, file.trained_context
        template = file.metadata("tokenizer.chat_template.rerank")
        # Plain parts and control tokens, in turns.
        self._template = any_of(list(self._vocabulary.controls)).split(template) if template else None

    def text(self, text: str, name: str, truncate: bool) -> Encoded:
        start, _, end = self._marks
        part, tokens = self._beginning(text)
        if (size := len(start) + len(tokens) + len(end)) > self._limit and not truncate:
            raise self._too_long(name, size, is_whole=part == text)
        return encoded(start + tokens[: max(0, self._limit - len(start) - len(end))] + end, name)

    def ids(self, ids: Sequence[object], name: str, truncate: bool) -> Encoded:
        """They get no marks. If they are cut, they keep the one at their end."""
        if len(ids) > self._limit and not truncate:
            raise self._too_long(name, len(ids), is_whole=True)
        tokens, size, end = [], self._vocabulary.size, self._marks.end
        for token in ids:
            if not isinstance(token, numbers.Integral) or isinstance(token, bool) or not 0 <= int(token) < size:
                raise SettingsError(f"{name} holds {token!r:.40}, and this model's token ids are 0 to {size - 1:,}.")
            tokens.append(int(token))
        if len(tokens) > self._limit:
            tokens = tokens[: self._limit - len(end)] + end if tokens[-1:] == end else tokens[: self._limit]
        return encoded(tokens, name)

    def pairs(self, query: str, truncate: bool, most: int | None = None) -> Callable[[str, str], Encoded]:
        """Gives what pairs the query with a document and its name. Each document is first cut to `most` tokens."""
        asked, first = self._beginning(query)

        def pair(document: str, name: str) -> Encoded:
            part, second = self._beginning(document)
            if most is not None and len(second) > most:
                document = part = self._cut_document(part, most) if self._template else part
                second = second[:most]
            whole = self._filled(asked, part) if self._template else self._joined(first, second)
            if len(whole.tokens) <= self._limit:
                return whole
            if not truncate:
                raise self._too_long(f"{name} with the query", len(whole.tokens), (asked, part) == (query, document))
            cut = self._cut_filled(asked, part) if self._template else self._cut_joined(first, second)
            if len(cut.tokens) > self._limit:
                raise SettingsError(f"A `context_size` of {self._limit} leaves no room for a query. Raise it.")
            return cut

        return pair

    def _beginning(self, text: str) -> tuple[str, list[int]]:
        """All of a text, or a part that is too long already, and its tokens. So a huge one costs little."""
        size = CHARACTERS_OF_A_TOKEN * (self._limit + UNSETTLED)
        while True:
            check_cancelled()
            tokens = self._tokenize(text[:size])
            if size >= len(text):
                return text, tokens
            if len(tokens) > self._limit + UNSETTLED:
                return text[:size], tokens[:-UNSETTLED]
            size *= 4

    def _joined(self, first: list[int], second: list[int]) -> Encoded:
        opening = self._marks.start + first + self._marks.between
        return encoded(opening + second + self._marks.end, "The pair")._replace(second=len(opening))

    def _cut_joined(self, first: list[int], second: list[int]) -> Encoded:
        """The longer one loses tokens first, as in Transformers."""
        room = max(0, self._limit - sum(map(len, self._marks)))
        half = (room + (len(first) > len(second))) // 2
        kept = min(len(first), max(half, room - len(second)))
        return self._joined(first[:kept], second[: room - kept])

    def _filled(self, query: str, document: str) -> Encoded:
        """A token may span a text and the template around it, so they are tokenised together."""
        tokens, texts = [], {"query": query, "document": document}
        for index, part in enumerate(self._template or ()):
            if index % 2:
                tokens.append(self._vocabulary.controls[part])
            else:
                tokens += self._tokenize(PLACES.sub(lambda place: texts[place[1]], part))
        return encoded(tokens, "The pair")

    def _cut_filled(self, query: str, document: str) -> Encoded:
        def cut(size: int) -> Encoded:
            return self._filled(query[:size], document[:size])

        return cut(longest(max(len(query), len(document)), lambda size: len(cut(size).tokens) <= self._limit))

    def _cut_document(self, document: str, most: int) -> str:
        return document[: longest(len(document), lambda size: len(self._tokenize(document[:size])) <= most)]

    def _too_long(self, name: str, size: int, is_whole: bool) -> PromptTooLongError:
        more = f" A `context_size` of up to {self._most:,} lets the model read more." * (size <= self._most)
        error = PromptTooLongError(
            f"{name} has {'' if is_whole else 'at least '}{size:,} tokens, and the limit is {self._limit:,}. "
            f"Split it, or set `truncate` to cut it.{more}"
        )
        error.sizes = size, self._limit
        return error


def longest(most: int, fits: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(1, most + 1), True, key=lambda size: not fits(size))


def encoded(tokens: list[int], name: str) -> Encoded:
    if not tokens:
        raise SettingsError(f"{name} is empty, which leaves this model nothing to read. Leave it out.")
    return Encoded(np.array(tokens, np.int32))
