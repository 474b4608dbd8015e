"""Measures the peak memory of `edgespec batch` on jobs of two sizes, and kills a job at random moments."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from edgespec.training import prompts

BAD_EVERY = 50  # lines


def write_requests(path: Path, count: int, max_tokens: int) -> None:
    """Varied prompts, each as a text to continue."""
    texts = prompts.built_in()
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            body = {"prompt": texts[number % len(texts)], "max_tokens": max_tokens, "temperature": 0}
            request = {"custom_id": f"line-{number}", "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(request) if number % BAD_EVERY else "{oops", file=file)


def start(args: argparse.Namespace, requests: Path, replies: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "edgespec", "batch", args.model, "--draft", "none", "--spec", args.spec]
    command += ["-i", str(requests), "-o", str(replies)]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def contents(replies: Path) -> Counter[str]:
    """Each line without its time stamps and random ids."""
    lines = map(json.loads, replies.read_bytes().splitlines())
    return Counter(repr((r["custom_id"], r["error"] or r["response"]["body"]["choices"])) for r in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--lines", type=int, nargs=2, default=[1000, 10_000])
    parser.add_argument("--max-tokens", type=int, default=4)
    parser.add_argument("--spec", default="auto", help="as for batch; off shows what the job itself keeps")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for count in args.lines:
            write_requests(requests := Path(scratch, f"requests-{count}"), count, args.max_tokens)
            started = time.perf_counter()
            _, status, usage = os.wait4(start(args, requests, Path(scratch, f"replies-{count}")).pid, 0)
            peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
            print(
                f"{count:,} lines: {peak:.1f} MB at most, {time.perf_counter() - started:.0f} s, status {status}",
                flush=True,
            )

        requests, expected = (Path(scratch, f"{name}-{args.lines[0]}") for name in ("requests", "replies"))
        replies, rng, kills = Path(scratch, "killed"), random.Random(0), 0
        while True:
            with start(args, requests, replies) as job:
                try:
                    job.wait(rng.uniform(0, 8))
                    break
                except subprocess.TimeoutExpired:
                    job.kill()
                    kills += 1
        lost, extra = contents(expected) - contents(replies), contents(replies) - contents(expected)
        print(f"Killed {kills} times: {lost.total()} lines are missing, and {extra.total()} are repeated or differ.")


if __name__ == "__main__":
    main()
