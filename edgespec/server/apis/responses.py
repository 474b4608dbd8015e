"""OpenAI's Responses: the request that makes one, and the routes for those that are stored."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from edgespec import ChatOptions, Message, Sampling
from edgespec.chat.prompt import Prompt
from edgespec.sampling.grammar import enforceable
from edgespec.server.apis.chat_body import ConversationBody, Verbosity
from edgespec.server.apis.fields import Fields
from edgespec.server.apis.responses_input import conversation_of, items_of
from edgespec.server.apis.responses_shape import ResponsesShape
from edgespec.server.apis.shape import Json, Shape
from edgespec.server.errors import ApiError
from edgespec.server.service import Service
from edgespec.server.stored_responses import Stored, StoredResponses

PAGE, LONGEST_PAGE = 20, 100  # items in a list


class Reasoning(Fields):
    harmless = ("summary", "generate_summary")  # the reasoning is given whole

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class TextFormat(Fields):
    harmless = ("name", "description")

    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Fields):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class CacheOptions(Fields):
    harmless = ("mode", "ttl", "comparison_response_id")

    prewarm: bool | None = None


class ResponsesBody(ConversationBody):
    shape_type = ResponsesShape
    may_hold_images = ("input",)

    input: Any = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: dict[str, Any] | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    include: list[Any] | None = None
    generate: bool | None = None
    prompt_cache_options: CacheOptions | None = None
    _items: Sequence[Json] = ()  # without the instructions, which a later request gives again

    @property
    def only_reads(self) -> bool:
        return self.generate is False or bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def prompts(self, service: Service) -> list[list[Message]]:
        if "message.output_text.logprobs" in (self.include or ()):
            raise ApiError(400, "include asks for log-probabilities. Use /v1/chat/completions for those.", "include")
        self._check_repeated()
        items = items_of([] if self.input is None else self.input, self.previous_response_id, service.responses)
        self._items, messages = [item for item, _ in items], conversation_of(items)
        for item, place in items:
            if item["type"] == "additional_tools":
                self.offered.add(item.get("tools"), f"{place}.tools")
        users = [index for index, message in enumerate(messages) if message.role == "user"]
        if self.only_reads and not users:  # some templates refuse a conversation without one
            messages.append(Message("user", ""))
        if not messages:
            raise ApiError(400, "input must be a text or a list of items, and not empty.", "input")
        if users and self.reasoning and self.reasoning.context == "current_turn":
            messages[: users[-1]] = [replace(message, reasoning_content="") for message in messages[: users[-1]]]
        system = [Message("system", self.instructions)] if self.instructions else []
        return [service.begun([*system, *messages])]

    def own_options(self, defaults: ChatOptions) -> dict[str, Any]:
        return {"reasoning_effort": self.reasoning and self.reasoning.effort, "continue_final_message": False}

    def own_variables(self) -> dict[str, Any]:
        return {"verbosity": self.text and self.text.verbosity}

    def schemas(self) -> dict[str, dict[str, Any] | None]:
        if not (format := self.text and self.text.format) or format.type == "text":
            return super().schemas()
        if format.type == "json_schema" and format.definition is None:
            raise ApiError(400, "text.format has the type json_schema, and needs a schema.", "text")
        if format.definition and format.strict:
            enforceable(format.definition, "schema in `text.format`", is_strict=True)
        return super().schemas() | {"text": format.definition or {"type": "object"}}

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> Shape:
        given = self.model_dump(include={"reasoning", "text"}, by_alias=True, exclude_unset=True)
        echoed = {
            "model": service.name,
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "max_output_tokens": self.max_output_tokens,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "store": self.store is not False,
            "metadata": self.metadata or {},
            "reasoning": given.get("reasoning"),
            "text": {"format": {"type": "text"}} | (given.get("text") or {}),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
        }
        store = None if self.store is False else service.responses
        return ResponsesShape(echoed, self.offered.origins, self._items, store, self.only_reads)

    def _check_repeated(self) -> None:
        """What a response repeats must be fit for JSON."""
        for name, value in self.model_dump(include={"input", "tools", "tool_choice", "metadata", "text"}).items():
            try:
                json.dumps(value, allow_nan=False)
            except ValueError as error:
                raise ApiError(400, f"{name} holds NaN or an infinity. Give finite numbers.", name) from error


def stored(store: StoredResponses, id: str) -> Stored:
    if not (found := store.get(id)):
        message = "No stored response has this id. Only the latest are kept, and none outlasts the server."
        raise ApiError(404, message, "response_id", "response_not_found")
    return found


def retrieve(store: StoredResponses, id: str, query: Mapping[str, str]) -> Json:
    found = stored(store, id)
    if query.get("stream", "false") != "false":
        raise ApiError(400, "A stored response cannot be streamed again. Leave out stream.", "stream")
    response: Json = json.loads(found.response)
    return response


def delete(store: StoredResponses, id: str, query: Mapping[str, str]) -> Json:
    stored(store, id)
    store.delete(id)
    return {"id": id, "object": "response", "deleted": True}


def input_items(store: StoredResponses, id: str, query: Mapping[str, str]) -> Json:
    items, limit, order = stored(store, id).input_items(), query.get("limit", str(PAGE)), query.get("order", "desc")
    if limit not in map(str, range(1, LONGEST_PAGE + 1)) or order not in ("asc", "desc"):
        raise ApiError(400, f"limit must be from 1 to {LONGEST_PAGE}, and order must be asc or desc.")
    items = items if order == "asc" else items[::-1]
    if after := query.get("after"):
        if after not in (ids := [item["id"] for item in items]):
            raise ApiError(400, "after must be the id of one of this response's input items.", "after")
        items = items[ids.index(after) + 1 :]
    page = list(map(with_parts, items[: int(limit)]))
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    return {"object": "list", "data": page, "has_more": len(items) > len(page)} | ends


def with_parts(item: Json) -> Json:
    if item["type"] != "message" or not isinstance(text := item["content"], str):
        return item
    part = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
    return {"status": "completed"} | item | {"content": [{**part, "text": text}]}
