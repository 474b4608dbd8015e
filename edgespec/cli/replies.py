"""Shows a reply: streamed with a line of statistics, or as JSON."""

import sys
from collections.abc import Generator
from contextlib import closing

from edgespec.cli import terminal
from edgespec.engine import Reply


def as_json(reply: Reply) -> dict[str, object]:
    return {
        "text": reply.text,
        "tokens": reply.tokens,
        "prompt_tokens": reply.prompt_tokens,
        "finish_reason": reply.finish_reason,
        "stats": {
            "tokens_per_second": reply.tokens_per_second,
            "prompt_tokens_per_second": reply.prompt_tokens_per_second,
            "rounds": reply.counts.rounds,
            "drafted": reply.counts.drafted,
            "accepted": reply.counts.accepted,
            "kernels": reply.kernels,
            "batch_invariant": reply.batch_invariant,
        },
    }


def summary(reply: Reply) -> str:
    counts = reply.counts
    parts = [f"{len(reply.tokens)} token{'s' * (len(reply.tokens) != 1)}", f"{reply.tokens_per_second:.1f} tokens/s"]
    if counts.drafted:
        parts.append(f"{counts.accepted / counts.drafted:.0%} of {counts.drafted} drafted accepted")
    parts.append(f"{len(reply.tokens) / max(counts.rounds, 1):.2f} tokens/pass")
    parts.append(f"{reply.kernels} kernels{'' if reply.batch_invariant else ' (not batch-invariant)'}")
    if reply.finish_reason != "stop":
        parts.append("limit reached" if reply.finish_reason else "interrupted")
    return f"[{', '.join(parts)}]"


def show(reply: Reply, chunks: Generator[str, None, None]) -> None:
    try:
        with closing(chunks):
            for chunk in chunks:
                terminal.write(chunk)
    finally:
        if not reply.text.endswith("\n") and (reply.finish_reason or sys.stdout.isatty()):
            terminal.write("\n")
    terminal.tell(summary(reply))
