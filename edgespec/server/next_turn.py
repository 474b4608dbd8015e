"""Foresees the request with which a client will go on after a reply."""

from dataclasses import replace

from edgespec import Message, Reply
from edgespec.chat.prompt import Prompt
from edgespec.engine.core import EngineCore
from edgespec.engine.engine_request import EngineRequest
from edgespec.engine.next_turn import NextTurn


def next_turn_after(request: EngineRequest, reply: Reply, engine: EngineCore) -> NextTurn | None:
    """None for a raw prompt, for a message that was continued, and for a client that keeps out of the cache."""
    prompt = request.prompt
    if not (prompt.messages and request.reuses_cache) or prompt.messages[-1].role == "assistant":
        return None
    answer = reply.message if sends_reasoning_back(prompt) else replace(reply.message, reasoning_content="")
    history = [*prompt.messages, answer]

    def prompt_with(text: str) -> Prompt:
        results = [Message("tool", text, tool_call_id=call.id) for call in answer.tool_calls]
        return engine.prepare([*history, *(results or [Message("user", text)])], prompt.options)

    return NextTurn(
        prompt_with, lambda: prompt.tokens, request.speculation, reply=reply.tokens, cache_salt=request.cache_salt
    )


def sends_reasoning_back(prompt: Prompt) -> bool:
    """As far as its earlier turns show. If it does after all, the reply as it was written is still in the cache."""
    closing = prompt.form.marks.closing if prompt.form else ""
    answers = (message for message in prompt.messages or () if message.role == "assistant")
    return any(answer.reasoning_content or (closing and closing in answer.content) for answer in answers)
