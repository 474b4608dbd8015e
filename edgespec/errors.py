"""Failures that a user can mend. Each message names the problem, the value and the remedy.

A message or a notice names a setting as the library does, such as `Loading.context_size`, and never by a flag.
"""

import re

# Any other field has the flag of its own name.
FLAGS = {"context_size": "ctx-size", "chat_template": "chat-template-file", "methods": "spec", "generate": "raw"}


def with_flags(message: str) -> str:
    """For the command line and the server, whose models are loaded with flags."""
    setting = r"`(?:Loading|Speculation|Engine)\.(\w+)`"
    return re.sub(setting, lambda match: f"--{FLAGS.get(match[1], match[1].replace('_', '-'))}", message)


class EdgespecError(Exception):
    """Something asked of edgespec cannot be done."""

    index: int | None = None  # of the prompt that it is about, if the library was given a list


class SettingsError(EdgespecError, ValueError):
    """A setting is out of range, or contradicts another."""


class PromptTooLongError(EdgespecError):
    """A prompt leaves no room for a reply in the context."""

    sizes: tuple[int, int] | None = None  # its tokens or a lower bound, and the context's


class SetupError(EdgespecError):
    """The machine, the installation or the model's file is at fault, and not the request."""
