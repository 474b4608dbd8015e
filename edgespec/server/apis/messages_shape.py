"""Replies in the shape of Anthropic's Messages, whole and streamed."""

import base64
import json
from collections.abc import Sequence

from edgespec import Reply, Sampling
from edgespec.server.apis.shape import Block, BlockShape, Json, cached_tokens, new_id
from edgespec.server.errors import ApiError
from edgespec.server.service import Service

SIGNED = "edgespec-thinking-1:"  # begins a signature that holds thoughts


def signature_of(thoughts: str) -> str:
    """Thoughts that a reply omits travel in its signature, so that the next turn has them. They are not secret."""
    return SIGNED + base64.b64encode(thoughts.encode()).decode()


def thoughts_in(signature: object) -> str:
    """Empty for another server's signature."""
    if not isinstance(signature, str) or not signature.startswith(SIGNED):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(SIGNED), validate=True).decode()
    except ValueError as error:
        message = "The signature of a thinking block is damaged. Send it as the reply had it."
        raise ApiError(400, message, "messages") from error


class MessagesShape(BlockShape):
    def __init__(
        self, service: Service, sampling: Sampling, only_reads: bool, omits_thinking: bool, more: Json
    ) -> None:
        """`more` are further fields of the finished message."""
        super().__init__(only_reads)
        self._head = {"id": f"msg_{new_id()}", "type": "message", "role": "assistant", "model": service.name}
        self._max_tokens, self._omits_thinking, self._more = sampling.max_tokens, omits_thinking, more
        self._context_size = service.engine.context_size

    def response(self, reply: Reply) -> Json:
        content = list(map(self._content, self.blocks))
        return self._head | {"content": content, **self._ending(reply), "usage": self._usage(reply), **self._more}

    def opening(self, choices: int, first: Reply) -> list[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        empty["usage"] = usage_of(first.prompt_tokens, 0, 0)
        return [{"type": "message_start", "message": self._head | empty}]

    def ping(self) -> list[Json]:
        return [{"type": "ping"}]

    def begun(self, block: Block) -> list[Json]:
        return [self._event("start", content_block=self._content(block))]

    def continued(self, block: Block, text: str) -> list[Json]:
        if block.kind == "reasoning" and self._omits_thinking:
            return []
        names = {"call": ("input_json", "partial_json"), "reasoning": ("thinking", "thinking")}
        kind, field = names.get(block.kind, ("text", "text"))
        return [self._event("delta", delta={"type": f"{kind}_delta", field: text})]

    def ended(self, block: Block) -> list[Json]:
        if block.kind != "reasoning":
            return [self._event("stop")]
        signature = {"type": "signature_delta", "signature": self._content(block)["signature"]}
        return [self._event("delta", delta=signature), self._event("stop")]

    def closing(self, replies: Sequence[Reply]) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._ending(replies[0]), "usage": self._usage(replies[0])}
        return [delta | self._more, {"type": "message_stop"}]

    @staticmethod
    def refusal(error: ApiError) -> Json:
        return error.anthropic_body()

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            arguments = json.loads(block.text or "{}")
            return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if self._omits_thinking and block.text:
            return {"type": "thinking", "thinking": "", "signature": signature_of(block.text)}
        return {"type": "thinking", "thinking": block.text, "signature": ""}

    def _ending(self, reply: Reply) -> Json:
        if self.only_reads:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if reply.finish_reason == "length":
            is_full = reply.prompt_tokens + len(reply.tokens) >= self._context_size
            is_by_context = is_full and len(reply.tokens) != self._max_tokens
            reason = "model_context_window_exceeded" if is_by_context else "max_tokens"
        elif reply.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if reply.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": reply.stop_string}

    def _usage(self, reply: Reply) -> Json:
        return usage_of(reply.prompt_tokens, cached_tokens(reply), self.output_tokens(reply))

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self.blocks) - 1, **fields}


def usage_of(prompt_tokens: int, cached: int, output_tokens: int) -> Json:
    inputs = {"input_tokens": prompt_tokens - cached, "cache_read_input_tokens": cached}
    return inputs | {"cache_creation_input_tokens": 0, "output_tokens": output_tokens}
