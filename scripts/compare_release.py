"""Measures a lone request's speed against another version of edgespec, which has an environment of its own.

Both use only the public library, and answer each prompt from empty caches, in turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgespec.chat.messages import as_json
from edgespec.cli import bench_runs, files

PROGRAM = """
import json, sys, edgespec
with edgespec.load(sys.argv[1], sys.argv[2]) as engine:
    for line in sys.stdin:
        engine.forget()
        reply = engine.chat(json.loads(line), edgespec.Sampling(temperature=0, max_tokens=128))
        speeds = reply.stats.tokens_per_second, reply.stats.prompt_tokens_per_second
        print(json.dumps([*speeds, reply.tokens]), flush=True)
"""


@contextmanager
def version(python: str, program: str, *arguments: object) -> Iterator[Callable[[Any], Any]]:
    """Runs a program that answers each line of JSON with another. It starts with no measured costs."""

    def answer(question: object) -> object:
        print(json.dumps(question), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    with tempfile.TemporaryDirectory() as home:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"EDGESPEC_HOME": home}}
        with subprocess.Popen([python, "-c", program, *map(str, arguments)], cwd=home, text=True, **options) as process:
            yield answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the other version's interpreter")
    parser.add_argument("model")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--prompts", type=Path, help="by default, the 14 of the headline")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    target, drafts = files.find_models(args.model, args.draft)
    models, pairs = [path.resolve() for path in (target, *drafts)], []
    for repeat in range(args.repeats):  # new processes, because where a model lies in memory affects its speed
        with version(sys.executable, PROGRAM, *models) as ours, version(args.python, PROGRAM, *models) as theirs:
            for turn, prompt in enumerate(bench_runs.read_prompts(args.prompts), repeat):
                messages = list(map(as_json, prompt.messages))
                answers = {run: run(messages) for run in (ours, theirs)[:: -1 if turn % 2 else 1]}
                pairs.append((answers[ours], answers[theirs]))
    for index, name in enumerate(("Decode", "Prefill")):
        ratios = [new[index] / old[index] for new, old in pairs]
        error, speed = (
            statistics.stdev(ratios) / len(ratios) ** 0.5,
            statistics.geometric_mean(new[index] for new, _ in pairs),
        )
        ratio = statistics.geometric_mean(ratios)
        print(f"{name}: {speed:.1f} tokens/s, {ratio:.3f}x the other's (standard error {error:.3f})")
    print(f"{sum(new[2] == old[2] for new, old in pairs)} of {len(pairs)} replies have the same tokens.")


if __name__ == "__main__":
    main()
