"""A text completion that tells of its prompt too: with `echo` as OpenAI has it, or `prompt_logprobs` as vLLM has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from edgespec import Chunk, Logprob, Reply
from edgespec.server.apis.openai_shapes import LEAST_LOGPROB, CompletionShape, characters_in, text_of
from edgespec.server.apis.shape import Json


class Echo(NamedTuple):
    text: str
    first: Logprob  # of the prompt's tokens. It has no probability


class EchoShape(CompletionShape):
    def __init__(
        self, model: str, n: int, logprobs: int | None, with_usage: bool, echoes: Sequence[Echo], ranked: int | None
    ) -> None:
        """`echoes` has one for each prompt, or none. `logprobs` and `ranked` count the alternatives of each list."""
        super().__init__(model, n, logprobs is not None, with_usage)
        self._alternatives, self._echoes, self._ranked = logprobs, echoes, ranked
        self._begun: set[int] = set()

    def whole(self, replies: Sequence[Reply]) -> Json:
        openings = [self._opening(index, reply) for index, reply in enumerate(replies)]
        response = super().whole(replies)
        for opening, choice in zip(openings, response["choices"], strict=True):
            lists = {key: opening["logprobs"][key] + rest for key, rest in (choice["logprobs"] or {}).items()}
            choice.update(opening | choice, text=opening["text"] + choice["text"], logprobs=lists or None)
        return response

    def pieces(self, index: int, chunks: Sequence[Chunk], reply: Reply, has_ended: bool) -> list[Json]:
        events = [] if index in self._begun else [self._event([self._opening(index, reply)])]
        self._begun.add(index)
        ending = [Chunk("", "", reply.end_logprob)] if has_ended and self._echoes else []
        return events + super().pieces(index, [*chunks, *ending], reply, has_ended)

    def _entries(self, source: Reply | Chunk) -> Sequence[Logprob]:
        """Evaluations ask for one token after the prompt, and drop the last entry. So an end token must have one."""
        end = source.end_logprob if isinstance(source, Reply) and self._echoes else None
        return [*super()._entries(source), *([end] if end else [])]

    def _opening(self, index: int, reply: Reply) -> Json:
        """What a choice has before its own tokens."""
        choice = self._choice(index, {"text": ""}, (), None)
        if self._echoes:
            text, first = self._echoes[index // self._n]
            entries = [first, *(replace(one, top=one.top[: self._alternatives]) for one in reply.prompt_logprobs)]
            choice = self._choice(index, {"text": text}, entries, None)
            if lists := choice["logprobs"]:
                lists["token_logprobs"][0] = lists["top_logprobs"][0] = None
                lists["text_offset"] = offsets_in(text, entries)
            self._offsets[index] = len(text)
        if self._ranked is not None:
            choice["prompt_logprobs"] = [None, *(by_id(one, self._ranked) for one in reply.prompt_logprobs)]
        return choice


def offsets_in(text: str, entries: Sequence[Logprob]) -> list[int]:
    """The tokenizer may have added a start token. SentencePiece adds a space after that and each control token."""
    offsets, start = [], len(text)
    for entry in reversed(entries):
        start -= characters_in(entry)
        if start >= 0 and entry.piece.startswith(b" ") and not (text[start].isspace() or text[start] == "▁"):
            start += 1
        offsets.append(max(0, start))
    return offsets[::-1]


def by_id(entry: Logprob, alternatives: int) -> Json:
    return {
        str(one.token): {"logprob": max(one.logprob, LEAST_LOGPROB), "rank": one.rank, "decoded_token": text_of(one)}
        for one in (entry, *entry.top[:alternatives])
    }
