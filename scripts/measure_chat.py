"""Measures what a chat's user feels: the wait after Ctrl-C, and the share of a reply's time that drawing takes."""

import argparse
import io
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pexpect

import edgespec
from edgespec.cli import bench_runs, files
from edgespec.cli.markdown import Highlighter
from edgespec.cli.screen import Screen

READY = r"\x1b\[\?2004h(?=[^\n]*>>>)"  # the line editor turns on bracketed paste, and draws its prompt


def waits_after_ctrl_c(flags: list[str], line: str, sign: str, tries: int) -> list[float]:
    """Ctrl-C comes at a random moment after `sign` is shown."""
    waits, rng = [], random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "long.txt").write_text(" ".join(f"Line {number} is here." for number in range(450)))
        chat = pexpect.spawn(sys.executable, ["-m", "edgespec", "run", *flags], cwd=folder, encoding="utf-8")
        chat.expect(READY)
        for _ in range(tries):
            for command in ("/clear", *line.split("\n")[:-1]):
                chat.send(f"{command}\r")
                chat.expect(READY)
            chat.send(line.split("\n")[-1] + "\r")
            chat.expect(sign)
            time.sleep(rng.uniform(0, 1))
            started = time.perf_counter()
            chat.sendintr()
            chat.expect(READY)
            waits += [time.perf_counter() - started] if "interrupted" in chat.before else []
        chat.close(force=True)
    return waits


def drawing_shares(target: Path, draft: Path | None) -> dict[str, tuple[float, float]]:
    """For each prompt, the seconds of drawing and of the whole reply."""
    shares = {}
    with edgespec.load(target, draft) as engine:
        for prompt in bench_runs.read_prompts(None):
            screen, drawing = Screen(io.StringIO(), Highlighter()), 0.0
            stream = engine.stream(prompt.messages, edgespec.Sampling(temperature=0, max_tokens=128))
            for chunk in stream:
                started = time.perf_counter()
                screen.write(chunk.text, more_at_once=not chunk.ends_round)
                drawing += time.perf_counter() - started
            shares[prompt.id] = drawing, stream.reply.stats.seconds
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--tries", type=int, default=6)
    args = parser.parse_args()
    target, drafts = files.find_models(args.model, args.draft)
    moments = {
        "reading": ("/file long.txt\nSummarise.", "Reading"),
        "replying": ("Tell me a long story about a lighthouse.", r"\?2004l.*[a-z]{3} "),
    }
    for kernels in ("auto", "stock"):
        for name, (line, sign) in moments.items():
            flags = [str(target), "--draft", str(next(iter(drafts), "none")), "--kernels", kernels]
            waits = waits_after_ctrl_c(flags, line, sign, args.tries)
            summary = f"median {statistics.median(waits):.2f} s, most {max(waits):.2f} s of {len(waits)}"
            print(f"Ctrl-C while {name}, {kernels} kernels: {summary}")
    times = drawing_shares(target, next(iter(drafts), None))
    drawing, replying = map(sum, zip(*times.values(), strict=True))
    worst = max(times, key=lambda name: times[name][0] / times[name][1])
    print(f"Drawing: {drawing / replying:.1%} of the time; most for {worst}, {times[worst][0] / times[worst][1]:.1%}")


if __name__ == "__main__":
    main()
