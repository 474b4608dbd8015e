"""Turns whatever a caller gives as a prompt into tokens that fit the context."""

import functools
import numbers
from collections.abc import Mapping, Sequence

from edgespec.chat.messages import Message, is_text, parse_messages
from edgespec.chat.template import ChatTemplate, Rendered
from edgespec.engine.request import PromptTokens
from edgespec.errors import EdgespecError, PromptTooLongError, SettingsError, SetupError
from edgespec.llama.model_file import ModelFile
from edgespec.settings import check_range

Messages = Sequence[Message | Mapping[str, object]]
Prompt = str | Sequence[int] | Messages


def with_messages(tokens: list[int], messages: Sequence[Message] | None) -> list[int]:
    prompt = PromptTokens(tokens)
    prompt.messages = messages
    return prompt if messages else tokens


def chat_template_of(file: ModelFile, own_source: str | None) -> ChatTemplate:
    if not (source := own_source or file.chat_template):
        raise SetupError(f"{file.path} has no chat template. Give one with --chat-template-file, or use --raw.")
    return file.vocabulary.template(source)


class PromptEncoder:
    """Any thread may use it."""

    def __init__(self, file: ModelFile, own_template: str | None, context_size: int) -> None:
        self._file, self._vocabulary = file, file.vocabulary
        self._own_template, self._context_size = own_template, context_size

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return chat_template_of(self._file, self._own_template)

    def encode(self, prompt: Prompt) -> list[int]:
        """A conversation goes through the chat template. A string is taken as it is, control tokens included."""
        if isinstance(prompt, str):
            if not is_text(prompt):
                raise EdgespecError("The prompt holds a lone surrogate, which is not text. Remove it.")
            return self._tokens_of(Rendered(prompt, None))
        if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
            raise SettingsError(f"A prompt is a text, or a list of messages or token ids, not {type(prompt).__name__}.")
        if not prompt or isinstance(prompt[0], numbers.Integral):
            self._check_length(len(prompt))
            return with_messages(self.token_ids(prompt), prompt.messages if isinstance(prompt, PromptTokens) else None)
        if len(prompt) >= self._context_size:  # spares the template
            raise self._too_long(f"The conversation has {len(prompt):,} messages")
        messages = parse_messages(list(prompt))
        self._check_characters(sum(len(message.content) for message in messages), "conversation")
        return with_messages(self._tokens_of(self.template.render(messages)), messages)

    def encode_prediction(self, text: str) -> list[int]:
        self._check_characters(len(text), "prediction")
        return self._vocabulary.encode_text(text)[: self._context_size]

    def token_ids(self, tokens: Sequence[object]) -> list[int]:
        ids = [int(token) for token in tokens if isinstance(token, numbers.Integral)]
        if len(ids) < len(tokens):
            raise SettingsError("A list of token ids must hold whole numbers, and nothing else.")
        for token in (min(ids, default=0), max(ids, default=0)):
            check_range("A token id", token, 0, self._vocabulary.size - 1)
        return ids

    def _tokens_of(self, rendered: Rendered) -> list[int]:
        self._check_characters(len(rendered.text), "prompt")
        tokens = self._vocabulary.encode(rendered)
        self._check_length(len(tokens))
        return tokens

    def _check_length(self, tokens: int) -> None:
        if not tokens:
            raise EdgespecError("The prompt is empty. Give some text.")
        if tokens >= self._context_size:
            raise self._too_long(f"The prompt has {tokens:,} tokens")

    def _check_characters(self, length: int, what: str) -> None:
        """Spares the template and the tokenizer a text that is too long whatever its tokens."""
        if length > self._context_size * self._vocabulary.longest_entry:
            raise self._too_long(f"The {what} has {length:,} characters")

    def _too_long(self, problem: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"{problem}, which leaves no room for a reply in a context of {self._context_size:,} tokens. "
            "Shorten it, or raise --ctx-size."
        )
