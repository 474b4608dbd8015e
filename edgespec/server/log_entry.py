"""What the log says of one request. It never has any of the request's text."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgespec import Reply

HUNG_UP = 499  # as nginx logs it


@dataclass
class Entry:
    method: str
    path: str
    model: str = ""
    status: int = HUNG_UP
    seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0
    tokens_per_second: float = 0.0
    failure: int = 0  # the status that counts instead, if the response had begun or the client left
    is_logged_elsewhere: bool = False

    def count(self, replies: Sequence[Reply]) -> None:
        self.prompt_tokens = sum(reply.prompt_tokens for reply in replies)
        self.cached_tokens = sum(r.prompt_tokens - r.stats.prompt_tokens_read for r in replies if r.stats.rounds)
        self.tokens = sum(len(reply.tokens) for reply in replies)
        self.tokens_per_second = max((reply.stats.tokens_per_second for reply in replies), default=0.0)

    def line(self) -> str:
        words = [
            str(self.failure or self.status),
            f"{self.method} {self.path}",
            self.model or "-",
            f"{self.seconds:.2f} s",
        ]
        if self.prompt_tokens:
            words.append(f"{self.prompt_tokens} in" + f" ({self.cached_tokens} cached)" * bool(self.cached_tokens))
        if self.tokens:
            words.append(f"{self.tokens} out" + f" at {self.tokens_per_second:.1f}/s" * bool(self.tokens_per_second))
        return "  ".join(words)
