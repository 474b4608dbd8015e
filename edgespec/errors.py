"""Failures that a user can mend. Each message names the problem, the value and the remedy."""


class EdgespecError(Exception):
    """Something asked of edgespec cannot be done."""


class SettingsError(EdgespecError, ValueError):
    """A setting is out of range, or contradicts another."""


class PromptTooLongError(EdgespecError):
    """A prompt leaves no room for a reply in the context."""

    sizes: tuple[int, int] | None = None  # its tokens or a lower bound, and the context's


class SetupError(EdgespecError):
    """The machine, the installation or the model's file is at fault, and not the request."""
