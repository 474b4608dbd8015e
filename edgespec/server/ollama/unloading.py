"""In Ollama's API, a request with nothing to answer and a keep_alive of 0 unloads its model."""

from collections.abc import Mapping
from typing import Any

from edgespec.server.ollama.shapes import ChatShape, GenerateShape


def response(route: str, body: Mapping[str, Any]) -> dict[str, Any] | None:
    """None for a request that has something to answer."""
    if route == "/api/chat" and not body.get("messages"):
        return ChatShape(body.get("model", "")).without_reply("unload")
    if route == "/api/generate" and not body.get("prompt"):
        return GenerateShape(body.get("model", "")).without_reply("unload")
    return None
