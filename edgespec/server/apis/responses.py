"""OpenAI's Responses."""

import itertools
import time
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from edgespec import ChatOptions, EdgespecError, Message, Reply, Sampling, ToolCall
from edgespec.chat.history import joined
from edgespec.chat.messages import ROLES, parse_arguments, parse_content, parse_text, with_results_matched
from edgespec.chat.prompt import Prompt
from edgespec.sampling.grammar import enforceable
from edgespec.server.apis.body import Fields, Limit
from edgespec.server.apis.chat_body import ConversationBody
from edgespec.server.apis.shape import Block, BlockShape, Json, Shape, cached_tokens, new_id
from edgespec.server.errors import ApiError
from edgespec.server.service import Service

TEXT_PARTS = ("input_text", "output_text", "text")
# For each kind of block: the prefix of its id, and the name of its text in events.
NAMES = {
    "text": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "call": ("fc", "function_call_arguments"),
}


class Reasoning(Fields):
    effort: str | None = None


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Fields):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(ConversationBody):
    input: Any
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Limit | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    include: list[Any] | None = None
    _conversation: Sequence[Message] = ()  # without the instructions, which a later request gives again

    def prompts(self, service: Service) -> list[list[Message]]:
        if "message.output_text.logprobs" in (self.include or ()):
            raise ApiError(400, "include asks for log-probabilities. Use /v1/chat/completions for those.", "include")
        earlier = service.conversations.get(self.previous_response_id) if self.previous_response_id else ()
        if earlier is None:
            message = "previous_response_id names no response that this server still has. Send the whole conversation."
            raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
        if not isinstance(self.input, list | str) or not (self.input or earlier):
            raise ApiError(400, "input must be a text or a list of items, and not empty.", "input")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        found = [(message, "previous_response_id") for message in earlier]
        parsed = ((message_of(item, f"input[{i}]"), f"input[{i}].call_id") for i, item in enumerate(items))
        # An assistant's reasoning, text and calls come as several items.
        for is_assistant, group in itertools.groupby(parsed, lambda one: one[0].role == "assistant"):
            row = list(group)
            found += [(joined([message for message, _ in row]), "input")] if is_assistant else row
        self._conversation = with_results_matched([message for message, _ in found], [place for _, place in found])
        system = [Message("system", self.instructions)] if self.instructions else []
        return [service.begun([*system, *self._conversation])]

    def own_options(self, defaults: ChatOptions) -> dict[str, Any]:
        return {"reasoning_effort": self.reasoning and self.reasoning.effort, "continue_final_message": False}

    def schemas(self) -> dict[str, dict[str, Any] | None]:
        if not (format := self.text and self.text.format) or format.type == "text":
            return super().schemas()
        if format.type == "json_schema" and format.definition is None:
            raise ApiError(400, "text.format has the type json_schema, and needs a schema.", "text")
        if format.definition and format.strict:
            enforceable(format.definition, "schema in `text.format`", is_strict=True)
        return super().schemas() | {"text": format.definition or {"type": "object"}}

    def shape(self, service: Service, sampling: Sampling, prompts: Sequence[Prompt]) -> Shape:
        return ResponsesShape(self, service, sampling, self._conversation)


def message_of(item: object, place: str) -> Message:
    if not isinstance(item, dict):
        raise EdgespecError(f"`{place}` must be an object.")

    def text(key: str) -> str:
        return parse_text(item.get(key) or None, f"{place}.{key}")

    match kind := item.get("type") or "message":
        case "message":
            if (role := text("role")) not in ROLES or role == "tool":
                raise EdgespecError(f"`{place}.role` is {role!r}. Use user, assistant, system or developer.")
            return Message(ROLES[role], parse_content(item.get("content"), f"{place}.content", TEXT_PARTS))
        case "function_call":
            call = ToolCall(text("call_id"), text("name"), parse_arguments(item.get("arguments"), f"{place}.arguments"))
            return Message("assistant", "", tool_calls=(call,))
        case "function_call_output":
            output = parse_content(item.get("output"), f"{place}.output", TEXT_PARTS)
            return Message("tool", output, tool_call_id=text("call_id"))
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            thoughts = parse_content(item.get(key) or "", f"{place}.{key}", ("reasoning_text", "summary_text", "text"))
            return Message("assistant", "", reasoning_content=thoughts)
    raise EdgespecError(f"`{place}.type` is {kind!r}. Use message, reasoning, function_call or function_call_output.")


def part_of(block: Block) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": NAMES[block.kind][1], "text": block.text, **more}


def item_of(block: Block, is_ended: bool = True) -> Json:
    status = "in_progress" if not is_ended else "completed" if block.is_whole else "incomplete"
    item, content = {"id": f"{NAMES[block.kind][0]}_{block.id}", "status": status}, [part_of(block)] * is_ended
    if block.kind == "call":
        return item | {
            "type": "function_call",
            "call_id": block.call.id,
            "name": block.call.name,
            "arguments": block.text,
        }
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": content}
    return item | {"type": "message", "role": "assistant", "content": content}


class ResponsesShape(BlockShape):
    def __init__(self, body: ResponsesBody, service: Service, sampling: Sampling, earlier: Sequence[Message]) -> None:
        super().__init__()
        self._service, self._earlier, self._is_stored = service, earlier, body.store is not False
        self._numbers = itertools.count()
        echoed = "instructions", "previous_response_id", "max_output_tokens"
        self._head: Json = {
            **{"id": f"resp_{new_id()}", "object": "response", "created_at": int(time.time()), "model": service.name},
            **{name: getattr(body, name) for name in echoed},
            **{"tools": body.tools or [], "tool_choice": body.tool_choice or "auto", "store": self._is_stored},
            **{"parallel_tool_calls": body.parallel_tool_calls is not False, "metadata": {}},
            **{"temperature": sampling.temperature, "top_p": sampling.top_p},
            **{"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None},
        }

    def response(self, reply: Reply) -> Json:
        if self._is_stored:
            self._service.conversations.keep(self._head["id"], [*self._earlier, reply.message])
        is_cut = reply.finish_reason == "length"
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [item_of(block) for block in self.blocks if block.is_whole],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": cached_tokens(reply), "cache_write_tokens": 0},
                "output_tokens": len(reply.tokens),
                "output_tokens_details": {"reasoning_tokens": reply.stats.reasoning_tokens},
                "total_tokens": reply.prompt_tokens + len(reply.tokens),
            },
        }

    def opening(self, choices: int, first: Reply) -> list[Json]:
        return [self._event(kind, {"response": self._head}) for kind in ("created", "in_progress")]

    def begun(self, block: Block) -> list[Json]:
        events = [self._of(block, "output_item.added", item=item_of(block, is_ended=False))]
        return events if block.kind == "call" else [*events, self._of(block, "content_part.added", part=part_of(block))]

    def continued(self, block: Block, text: str) -> list[Json]:
        return [self._of(block, f"{NAMES[block.kind][1]}.delta", delta=text, logprobs=[])]

    def ended(self, block: Block) -> list[Json]:
        done, events = f"{NAMES[block.kind][1]}.done", []
        if block.kind != "call":
            events.append(self._of(block, done, text=block.text, logprobs=[]))
            events.append(self._of(block, "content_part.done", part=part_of(block)))
        elif block.is_whole:
            events.append(self._of(block, done, name=block.call.name, arguments=block.text))
        return [*events, self._of(block, "output_item.done", item=item_of(block))]

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        response = self.response(replies[0])
        return [self._event(response["status"], {"response": response})]

    def failure(self, error: ApiError) -> list[Json]:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        return [self._event("failed", {"response": self._head | {"status": "failed", "error": cause}})]

    def _of(self, block: Block, kind: str, **fields: object) -> Json:
        place = {"item_id": f"{NAMES[block.kind][0]}_{block.id}", "output_index": len(self.blocks) - 1}
        return self._event(kind, place | {"content_index": 0} | fields)

    def _event(self, kind: str, fields: Json) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
