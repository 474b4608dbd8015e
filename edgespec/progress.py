"""How long jobs report on themselves."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # the stage, how much of it is done, and its size


def no_progress(stage: str, done: int, total: int) -> None:
    pass
