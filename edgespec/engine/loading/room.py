"""The memory that a model may take."""

from edgespec.machine import memory


class Room:
    """All that the machine has free. A server with several models gives each a room of another kind."""

    share = 1.0  # of what a model's least needs leave, that it may take for a longer context and more requests

    def available(self) -> int:
        """In bytes."""
        return memory.available()

    def reserve(self, size: int) -> None:
        """Before any weights load. It returns once that many bytes, which are the most that it will need, are free."""


WHOLE_MACHINE = Room()
