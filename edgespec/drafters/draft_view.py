"""Which part of a long text a draft model sees: the start, where attention tends to rest, and a window at the end.

    the text        start | dropped | window
    the draft sees  start           | window | guesses

The window grows with the text. To move it, the draft must read all of it again, because its positions change.
"""

from collections.abc import Sequence

LONGEST = 2048  # tokens that a draft sees, at most. With more, its KV cache would outweigh a small model's weights
MARGIN = 96  # tokens of its context that are left for guesses
LARGEST_CONTEXT = LONGEST + MARGIN
BLOCKS = 32  # in the longest view. The start is one block, and whole blocks are dropped
LEAST_BLOCKS = 3  # of a view that drops any


class DraftView:
    """Until somebody chooses how much is dropped, that depends on the text's length alone."""

    def __init__(self, context_size: int) -> None:
        self.longest = min(LONGEST, context_size - min(MARGIN, context_size // 4))
        self._block = max(1, self.longest // BLOCKS)
        self._chosen: int | None = None
        self._chosen_at = 0  # the text's length then

    def choices(self, length: int) -> range:
        """The numbers of tokens that may be dropped. None for a short text, or within a block of the last choice."""
        if self._is_valid(length) and length < self._chosen_at + self._block:
            return range(0)
        least = self._block * -(-max(0, length - self.longest) // self._block)
        choices = range(least, length - LEAST_BLOCKS * self._block + 1, self._block)
        return choices if len(choices) > 1 else range(0)

    def choose(self, dropped: int, length: int) -> None:
        self._chosen, self._chosen_at = dropped, length

    def dropped(self, length: int) -> int:
        if self._chosen is not None and self._is_valid(length):
            return self._chosen
        half = max(1, self.longest // 2)
        return half * -(-max(0, length - self.longest) // half)

    def of(self, text: list[int], dropped: int) -> list[int]:
        return text[: self._block] + text[self._block + dropped :]

    def places(self, places: Sequence[int], dropped: int) -> list[int]:
        """Lengths of the whole text, as lengths of the view."""
        return [max(min(place, self._block), place - dropped) for place in places]

    def _is_valid(self, length: int) -> bool:
        return self._chosen is not None and self._chosen_at <= length <= self._chosen + self.longest
