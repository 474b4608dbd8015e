"""One message of a conversation."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object. In a Chunk, the next piece of it


@dataclass(frozen=True)
class Message:
    """Its fields are named as in OpenAI's Chat Completions."""

    role: str  # system, user, assistant or tool
    content: str
    _: KW_ONLY
    reasoning_content: str = ""  # of an assistant
    tool_calls: tuple[ToolCall, ...] = ()  # likewise
    tool_call_id: str | None = None  # of the call that a tool's message answers
    name: str | None = None  # of the speaker, or of the tool
