"""What llama-server reports beside a reply: how fast it was, and how far its prompt has been read."""

from edgespec import Reply
from edgespec.server.apis.shape import Json, Reading, cached_tokens


def timings(reply: Reply) -> Json:
    stats = reply.stats
    return {
        "cache_n": cached_tokens(reply),
        "draft_n": stats.drafted,
        "draft_n_accepted": stats.accepted,
        **timing("prompt", stats.prompt_tokens_read, stats.prompt_seconds, stats.prompt_tokens_per_second),
        **timing("predicted", len(reply.tokens), stats.seconds, stats.tokens_per_second),
    }


def timing(name: str, tokens: int, seconds: float, rate: float) -> Json:
    figures = {"n": tokens, "ms": 1000 * seconds, "per_second": rate, "per_token_ms": 1000 / rate if rate else 0}
    return {f"{name}_{key}": figure for key, figure in figures.items()}


def prompt_progress(reading: Reading, reply: Reply) -> Json:
    """What was in the cache counts as processed."""
    cached = reply.prompt_tokens - reading.total
    milliseconds = round(1000 * reading.seconds)
    return {"total": reply.prompt_tokens, "cache": cached, "processed": cached + reading.done, "time_ms": milliseconds}
