"""Ollama's /api/generate: one question, a raw prompt, or the gap in a file."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from edgespec import ChatOptions, Message, Sampling
from edgespec.chat import ollama_template
from edgespec.chat.go_template import UntranslatableError
from edgespec.chat.image_parts import parse_image
from edgespec.chat.jinja import Jinja
from edgespec.chat.options import NO_OPTIONS
from edgespec.chat.prompt import Prompt
from edgespec.engine.prompt_encoder import Promptable
from edgespec.server.apis.fields import with_whole_numbers
from edgespec.server.apis.infill import around_gap
from edgespec.server.errors import ApiError
from edgespec.server.ollama import context
from edgespec.server.ollama.body import OllamaBody
from edgespec.server.ollama.shapes import GenerateShape
from edgespec.server.service import Service

# A request's template is a program from a stranger, so it may only place its texts.
ACTION = re.compile(r"\{\{-?\s*(?:(?:if\s+|else\s+if\s+)?\.(?:System|Prompt|Response)|else|end)\s*-?\}\}")
MOST_ACTIONS, LONGEST_TEMPLATE = 32, 16_384
# What each way of making a prompt has no place for.
EXCLUDED = {
    "raw": ("system", "template", "context", "suffix", "images"),
    "suffix": ("template", "context", "images"),
    "template": ("images",),
}


class GenerateBody(OllamaBody):
    shape_type = GenerateShape
    may_hold_images = ("images",)

    text: str | None = Field(None, alias="prompt")
    system: str | None = None
    images: list[Any] | None = None
    suffix: str | None = None
    template: str | None = None
    context: list[Any] | None = None
    raw: bool | None = None

    @property
    def is_empty(self) -> bool:
        return not self.text

    def prompt(self, service: Service) -> Promptable:
        for way, other in ((way, other) for way, others in EXCLUDED.items() for other in others):
            if getattr(self, way) and getattr(self, other):
                raise ApiError(400, f"{way} and {other} cannot be given together. Leave one of them out.", other)
        if self.tools:
            raise ApiError(400, "tools is not supported here. Use /api/chat.", "tools")
        if self.raw:
            return self.text or ""
        if self.suffix:
            if self.system:
                service.engine.notify("A request has a system prompt beside a suffix. As in Ollama, it is not read.")
            return Prompt(tuple(around_gap(service, self.text, self.suffix)))
        system = [Message("system", self.system)] if self.system else []
        images = tuple(parse_image(image, f"images[{index}]") for index, image in enumerate(self.images or ()))
        messages = service.begun([*system, Message("user", self.text or "", images=images)])
        if self._is_chat(service):
            return messages
        if self.template:
            return filled(self.template, messages)
        return "\n\n".join(message.content for message in messages)  # for a model that only continues texts

    def chat_options(self, service: Service) -> ChatOptions:
        return super().chat_options(service) if self._is_chat(service) else NO_OPTIONS

    def prepare(self, given: Promptable, options: ChatOptions, service: Service) -> Prompt:
        if not self.context:
            return super().prepare(given, options, service)
        earlier = service.engine.tokenize(with_whole_numbers(self.context), "context")
        return context.continued(earlier, given, options, service.engine, may_cut=self.truncate is not False)

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> GenerateShape:
        return GenerateShape(self.model or service.name, prompts[0].text_tokens if prompts and not self.raw else None)

    def _is_chat(self, service: Service) -> bool:
        """With an image, a model that lacks a template says so."""
        return not (self.raw or self.suffix or self.template) and bool(service.engine.chat_template or self.images)


def filled(template: str, messages: Sequence[Message]) -> str:
    """It is in Go's language."""
    rest, actions = ACTION.subn("", template[:LONGEST_TEMPLATE])
    if "{{" in rest or actions > MOST_ACTIONS or len(template) > LONGEST_TEMPLATE:
        limits = f"{LONGEST_TEMPLATE:,} characters, and {MOST_ACTIONS} of .System, .Prompt, .Response, if, else and end"
        raise ApiError(400, f"template may have {limits}. For more, fill it in yourself, and set raw.", "template")
    try:
        jinja = Jinja(ollama_template.to_jinja(template), "", "")
    except UntranslatableError as error:
        raise ApiError(400, f"template cannot be used: {error}. Mend it, or leave it out.", "template") from error
    return jinja.fill([{"role": message.role, "content": message.content} for message in messages], {})
