"""Replies in the shape of OpenAI's Responses, whole and streamed."""

import itertools
import json
import time
from collections.abc import Mapping, Sequence

from edgespec import Reply
from edgespec.server.apis.offered_tools import Origin
from edgespec.server.apis.responses_input import is_cut_call
from edgespec.server.apis.shape import Block, BlockShape, Json, cached_tokens, new_id
from edgespec.server.errors import ApiError
from edgespec.server.stored_responses import StoredResponses

# For each kind of block: the prefix of its id, and the name of its text in events.
NAMES = {
    "text": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "call": ("fc", "function_call_arguments"),
}


def id_of(block: Block) -> str:
    return f"{NAMES[block.kind][0]}_{block.id}"


def part_of(block: Block) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": NAMES[block.kind][1], "text": block.text, **more}


def free_text_of(block: Block) -> str:
    """The input of a custom tool's call. One that was cut off has none."""
    return str(json.loads(block.text)["input"]) if block.text and block.is_whole else ""


class ResponsesShape(BlockShape):
    def __init__(
        self,
        echoed: Json,
        origins: Mapping[str, Origin],
        items: Sequence[Json],
        store: StoredResponses | None,
        only_reads: bool,
    ) -> None:
        """`echoed` are the fields that repeat the request, and `items` are its input."""
        super().__init__(only_reads)
        self._origins, self._input, self._store = origins, items, store
        self._numbers = itertools.count()
        self._head: Json = {"id": f"resp_{new_id()}", "object": "response", "created_at": int(time.time())} | echoed
        self._head |= {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}

    def response(self, reply: Reply) -> Json:
        is_cut, count = reply.finish_reason == "length" and not self.only_reads, self.output_tokens(reply)
        written = list(map(self._item, self.blocks))
        response = self._head | {
            "status": "incomplete" if is_cut else "completed",
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [item for item in written if not is_cut_call(item)],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": cached_tokens(reply), "cache_write_tokens": 0},
                "output_tokens": count,
                "output_tokens_details": {"reasoning_tokens": min(count, reply.stats.reasoning_tokens)},
                "total_tokens": reply.prompt_tokens + count,
            },
        }
        if self._store:
            self._store.keep(response, self._input, written)
        return response

    def opening(self, choices: int, first: Reply) -> list[Json]:
        return [self._event(kind, {"response": self._head}) for kind in ("created", "in_progress")]

    def ping(self) -> list[Json]:
        """Codex gives up after five minutes without an event. A later one would tell of an output that is empty."""
        return [] if self.blocks else [self._event("in_progress", {"response": self._head})]

    def begun(self, block: Block) -> list[Json]:
        events = [self._of(block, "output_item.added", item=self._item(block, is_ended=False))]
        return events if block.kind == "call" else [*events, self._of(block, "content_part.added", part=part_of(block))]

    def continued(self, block: Block, text: str) -> list[Json]:
        if self._origin(block).is_custom:
            return []  # its text is sent at its end, once it can be taken out of its JSON
        return [self._of(block, f"{NAMES[block.kind][1]}.delta", delta=text, logprobs=[])]

    def ended(self, block: Block) -> list[Json]:
        done, item, events = f"{NAMES[block.kind][1]}.done", self._item(block), []
        if block.kind != "call":
            events.append(self._of(block, done, text=block.text, logprobs=[]))
            events.append(self._of(block, "content_part.done", part=part_of(block)))
        elif block.is_whole and "input" in item:
            events.append(self._of(block, "custom_tool_call_input.delta", delta=item["input"]))
            events.append(self._of(block, "custom_tool_call_input.done", input=item["input"]))
        elif block.is_whole:
            events.append(self._of(block, done, name=item["name"], arguments=block.text))
        return [*events, self._of(block, "output_item.done", item=item)]

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        response = self.response(replies[0])
        return [self._event(response["status"], {"response": response})]

    def failure(self, error: ApiError) -> list[Json]:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        return [self._event("failed", {"response": self._head | {"status": "failed", "error": cause}})]

    @staticmethod
    def refusal(error: ApiError) -> Json:
        """OpenAI documents the first fields, and its own client looks for `error`."""
        fields = {"type": "error", "sequence_number": 0, "code": error.code, "param": error.param}
        return fields | {"message": error.message} | error.body()

    def _origin(self, block: Block) -> Origin:
        return self._origins.get(block.call.name, Origin(block.call.name))

    def _item(self, block: Block, is_ended: bool = True) -> Json:
        status = "in_progress" if not is_ended else "completed" if block.is_whole else "incomplete"
        item, content = {"id": id_of(block), "status": status}, [part_of(block)] * is_ended
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        name, namespace, is_custom = self._origin(block)
        item |= {"call_id": block.call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        if is_custom:
            return item | {"type": "custom_tool_call", "input": free_text_of(block)}
        return item | {"type": "function_call", "arguments": block.text}

    def _of(self, block: Block, kind: str, **fields: object) -> Json:
        place = {"item_id": id_of(block), "output_index": len(self.blocks) - 1, "content_index": 0}
        return self._event(kind, place | fields)

    def _event(self, kind: str, fields: Json) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
