"""Turns whatever a caller gives as a prompt into a Prompt that fits the context."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace

from edgespec.chat import tools
from edgespec.chat.messages import is_text, length_of, parse_messages, parse_text
from edgespec.chat.options import NO_OPTIONS, ChatOptions
from edgespec.chat.prompt import Prompt
from edgespec.chat.template import ChatTemplate, Rendered
from edgespec.engine.caching import places
from edgespec.engine.loading.sight import Sight
from edgespec.errors import EdgespecError, PromptTooLongError, SettingsError, SetupError
from edgespec.image import Image
from edgespec.llama.files.model_file import ModelFile
from edgespec.llama.vision.layout import ImageLayout, Laid, TooManyCellsError
from edgespec.message import Message
from edgespec.model import shared_length
from edgespec.settings import check_range, check_type
from edgespec.store import ollama
from edgespec.tiles import FIELD, PlacedImage

Messages = Sequence[Message | Mapping[str, object]]
Promptable = str | Sequence[int] | Messages | Prompt
MAX_CHARACTERS = 1 << 24  # of a conversation that is only rendered or counted, and need not fit the context


def chat_template_of(file: ModelFile, own_source: str | None) -> ChatTemplate:
    if not (source := own_source or file.chat_template):
        problem = f"{file.path} has no chat template. Give one with `Loading.chat_template`, or use `Engine.generate`."
        raise SetupError(ollama.why_no_template(file.path) or problem)
    if not (template := file.vocabulary.template(source)).shows_messages:
        template.render([Message("user", "Hello")])  # it may have a reason to give
        whose = "`Loading.chat_template`" if own_source else f"The chat template of {file.path}"
        raise SetupError(
            f"{whose} leaves the messages out. Give `Loading.chat_template` a Jinja template that has them."
        )
    return template


def characters_in(messages: Sequence[Message], options: ChatOptions) -> int:
    return sum(map(length_of, messages)) + tools.length_of(options.listed_tools)


class PromptEncoder:
    """Any thread may use it."""

    def __init__(
        self,
        file: ModelFile,
        own_template: str | None,
        context_size: int,
        has_state: bool,
        has_window: bool,
        sight: Sight = lambda: "It has no projector.",
    ) -> None:
        """A recurrent state and a sliding window cannot be cut back, so prompts say where they need checkpoints."""
        self._file, self.vocabulary = file, file.vocabulary
        self._has_state, self._has_window, self._sight = has_state, has_window, sight
        self._own_template, self._context_size = own_template, context_size

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return chat_template_of(self._file, self._own_template)

    @functools.cached_property
    def _tool_template(self) -> ChatTemplate:
        source = None if self._own_template else self._file.tool_template
        return self.vocabulary.template(source) if source else self.template

    def encode(self, given: Promptable, options: ChatOptions = NO_OPTIONS) -> Prompt:
        """A conversation goes through the chat template. A string is taken as it is, control tokens included."""
        if isinstance(given, Prompt):
            if options not in (NO_OPTIONS, given.options):
                raise SettingsError("`options` differ from those that the prompt was made with. Give the messages.")
            return self._with_places(self._with_own_images(given))
        if isinstance(given, bytes) or not isinstance(given, Sequence):
            raise SettingsError(f"A prompt is a text, or a list of messages or token ids, not {type(given).__name__}.")
        if given and not isinstance(given, str) and not isinstance(given[0], numbers.Integral):
            return self._encode_conversation(given, options)
        if options != NO_OPTIONS:
            raise SettingsError("`options` are for the chat template, which a text or token ids skip. Give messages.")
        if not isinstance(given, str):
            return self._with_places(Prompt(self._fitting(given)))
        if not is_text(given):
            raise EdgespecError("The prompt holds a lone surrogate, which is not text. Remove it.")
        return self._with_places(Prompt(tuple(self._tokens_of(Rendered(given, None)).tokens)))

    def encode_continued(self, context: Promptable, text: object, options: ChatOptions) -> tuple[Prompt, int]:
        """Two texts are tokenised as one, and a token that spans both counts as the second's."""
        before = self.encode(context, options)
        if isinstance(context, str) and isinstance(text, str):
            whole = self.encode(context + text)
            return whole, max(1, shared_length(list(before.tokens), list(whole.tokens)))
        check_type("text", text, str | list | tuple, "a text or a list of token ids")
        if isinstance(text, str):
            self._check_characters(len(text), "text")
            text = self.vocabulary.encode_following(parse_text(text, "text"))
        assert isinstance(text, Sequence)
        return self.encode(Prompt((*before.tokens, *text), media=before.media)), len(before.tokens)

    def as_new_turn(self, prompt: Prompt) -> Prompt:
        """For a conversation whose last message has turned out to be finished."""
        return self.encode(prompt.messages or (), replace(prompt.options, continue_final_message=False))

    def render(self, messages: Sequence[Message], options: ChatOptions) -> Rendered:
        """Also a conversation that would not fit."""
        if (length := characters_in(messages, options)) > MAX_CHARACTERS:
            raise EdgespecError(
                f"The conversation has {length:,} characters, and the limit is {MAX_CHARACTERS:,}. Send less."
            )
        return self._template_for(options).render(messages, options)

    def count(self, messages: Sequence[Message], options: ChatOptions) -> int:
        """Its tokens, likewise."""
        return len(self._laid_out(self.render(messages, options)).tokens)

    def encode_mixed(self, given: object, place: str, parse_controls: bool) -> list[int]:
        """A text, or a list of texts and token ids. It gets no start token, and need not fit the context."""
        tokens: list[object] = []
        for part in given if isinstance(given, list) else [parse_text(given, place)]:
            is_id = type(part) is int
            tokens += [part] if is_id else self.vocabulary.encode_text(parse_text(part, place), parse_controls)
        return self.token_ids(tokens)

    def encode_prediction(self, text: str) -> list[int]:
        """Cut to the context's length. Little more than that is tokenised."""
        length = 8 * self._context_size
        while len(tokens := self.vocabulary.encode_text(text[:length])) <= self._context_size and length < len(text):
            length *= 2
        return tokens[: self._context_size]

    def token_ids(self, tokens: Sequence[object]) -> list[int]:
        ids = [int(token) for token in tokens if isinstance(token, numbers.Integral)]
        if len(ids) < len(tokens):
            raise SettingsError("A list of token ids must hold whole numbers, and nothing else.")
        if min(ids, default=0) < -FIELD:
            raise SettingsError("These token ids stand for an image, which a list cannot hold. Use `prepare` instead.")
        for token in (min(ids, default=0), max(ids, default=0)):
            check_range("A token id", token, 0, self.vocabulary.size - 1)
        return ids

    def _encode_conversation(self, items: Sequence[object], options: ChatOptions) -> Prompt:
        if len(items) >= self._context_size:  # spares the template
            raise self._too_long(f"The conversation has {len(items):,} messages", len(items))
        self._check_characters(characters_in(messages := parse_messages(list(items)), options), "conversation")
        rendered = self._template_for(options).render(messages, options)
        tokens, media = self._tokens_of(rendered)
        samples = self.vocabulary.encode_following(rendered.form.sample_calls) if rendered.form else []
        prompt = Prompt(
            tuple(tokens),
            media=media,
            messages=tuple(messages),
            options=options,
            form=rendered.form,
            checkpoints=self._places_in(messages, options, Laid(tokens, media)),
            sample_calls=tuple(samples),
        )
        return self._with_places(prompt)

    def _template_for(self, options: ChatOptions) -> ChatTemplate:
        return self._tool_template if options.tools else self.template

    def _places_in(self, messages: list[Message], options: ChatOptions, laid: Laid) -> tuple[int, ...]:
        if not (self._has_state or self._has_window):
            return ()
        template, tokens = self._template_for(options), laid.tokens
        end = len(tokens) - len(self.vocabulary.encode_following(template.generation_prompt))
        if not self._has_state:
            return (end,)
        found = places.in_conversation(
            messages, tokens, end, lambda other: self._laid_out(template.render(other, options)).tokens
        )
        return (*found, *(placed.end for placed in laid.media[-1:]))  # for another question about it

    def _with_places(self, prompt: Prompt) -> Prompt:
        """Those that its tokens show, unless it has better ones."""
        if not self._has_state:
            return prompt
        ends = places.message_ends(prompt.tokens, set(self.vocabulary.ends))
        checkpoints = prompt.checkpoints or places.in_tokens(len(prompt.tokens), ends)
        return replace(prompt, checkpoints=checkpoints, message_ends=ends)

    def _tokens_of(self, rendered: Rendered) -> Laid:
        self._check_characters(len(rendered.text), "prompt")
        laid = self._laid_out(rendered, self._context_size)
        self._check_length(len(laid.tokens), laid.media)
        return laid

    def _laid_out(self, rendered: Rendered, most_cells: float = math.inf) -> Laid:
        first, *others = rendered.around_images()
        texts = [self.vocabulary.encode(first), *map(self.vocabulary.encode_stretch, others)]
        return self._with_images(texts, rendered.images, most_cells) if others else Laid(texts[0])

    def _with_images(self, texts: Sequence[Sequence[int]], images: Sequence[Image], most_cells: float) -> Laid:
        if not isinstance(self._sight, ImageLayout):
            raise EdgespecError(f"{self._file.path.name} cannot see images. {self._sight()}")
        try:
            laid = self._sight.lay_out(texts, images, most_cells)
        except TooManyCellsError as error:
            raise self._too_long(f"The prompt's first images take {error.cells:,} tokens", error.cells) from None
        if laid.tokens[-1] < 0:
            raise EdgespecError("The prompt ends with an image, and a reply can only follow text. Add some.")
        return laid

    def _with_own_images(self, prompt: Prompt) -> Prompt:
        """It may come from another engine, whose projector gave them other tokens."""
        if not prompt.media:
            return replace(prompt, tokens=self._fitting(prompt.tokens))
        texts, images = list(map(self.token_ids, prompt.stretches)), [placed.image for placed in prompt.media]
        tokens, media = self._with_images(texts, images, self._context_size)
        self._check_length(len(tokens), media)
        return replace(prompt, tokens=tuple(tokens), media=media)

    def _fitting(self, tokens: Sequence[object]) -> tuple[int, ...]:
        check_type("tokens", tokens, Sized, "a list of token ids")
        self._check_length(len(tokens))
        return tuple(self.token_ids(tokens))

    def _check_length(self, tokens: int, media: Sequence[PlacedImage] = ()) -> None:
        if not tokens:
            raise EdgespecError("The prompt is empty. Give some text.")
        if tokens >= self._context_size:
            of_images = f" ({sum(placed.end - placed.start for placed in media):,} of them for images)" * bool(media)
            raise self._too_long(f"The prompt has {tokens:,} tokens{of_images}", tokens)

    def _check_characters(self, length: int, what: str) -> None:
        """Spares the template and the tokenizer a text that is too long whatever its tokens."""
        if length > self._context_size * self.vocabulary.longest_entry:
            raise self._too_long(f"The {what} has {length:,} characters", length // self.vocabulary.longest_entry)

    def _too_long(self, problem: str, tokens: int) -> PromptTooLongError:
        error = PromptTooLongError(
            f"{problem}, which leaves no room for a reply in a context of {self._context_size:,} tokens. "
            "Shorten it, or raise `Loading.context_size`."
        )
        error.sizes = tokens, self._context_size
        return error
