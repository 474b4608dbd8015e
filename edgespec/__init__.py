"""Run GGUF language models fast on a CPU, with speculation that does not change their output.

The names in __all__ are the whole public interface; see docs/library.md.
"""

from typing import TYPE_CHECKING

from edgespec.chat.options import ChatOptions
from edgespec.errors import EdgespecError, PromptTooLongError, SettingsError
from edgespec.image import Image
from edgespec.message import Message, ToolCall
from edgespec.replies import Chunk, Logprob, Reply, Score, Stats
from edgespec.settings import Loading, Sampling, Speculation

if TYPE_CHECKING:
    from edgespec.chat.prompt import Prompt
    from edgespec.engine.api import Engine, load
    from edgespec.engine.awaiting import AsyncStream
    from edgespec.engine.embedding.api import Embedder, Reranker
    from edgespec.engine.stream import Stream

__all__ = [
    "AsyncStream",
    "ChatOptions",
    "Chunk",
    "EdgespecError",
    "Embedder",
    "Engine",
    "Image",
    "Loading",
    "Logprob",
    "Message",
    "Prompt",
    "PromptTooLongError",
    "Reply",
    "Reranker",
    "Sampling",
    "Score",
    "SettingsError",
    "Speculation",
    "Stats",
    "Stream",
    "ToolCall",
    "load",
]


def __getattr__(name: str) -> object:
    """llama.cpp is loaded only when it is needed, so that `edgespec --help` does not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'edgespec' has no attribute {name!r}")

    if name in ("Embedder", "Reranker"):
        from edgespec.engine.embedding import api as embedding

        return getattr(embedding, name)

    from edgespec.engine import api

    return getattr(api, name)
